"""One file for each pass. pipeline.py lists them in order."""
