"""Word alignment: the file format, the aligner, symmetrisation and lexical translation tables."""
