"""Preparing a corpus, and training or augmenting a Moses model."""
