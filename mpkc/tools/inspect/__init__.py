"""Renders what `mpkc inspect` shows: as text, as a web page, and for Graphviz."""
