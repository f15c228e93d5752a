"""Scripts that train the bundled parsers."""
