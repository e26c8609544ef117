"""The operator Graph and the TGraph of tasks and events."""
