"""Holds what the recognisers of decoders, graphs of rows and general programs share."""
