"""The work behind `mpkc bench`, `tune`, `verify`, `inspect` and `doctor`."""
