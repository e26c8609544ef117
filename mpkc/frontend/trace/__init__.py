"""Defines the primitives that every importer lowers to, and the tracer that builds them."""
