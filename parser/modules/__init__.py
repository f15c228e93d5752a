"""Vocabulary, batching and encoder modules of the parser network."""
