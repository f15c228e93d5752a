"""Phrase-based decoding, with the built-in decoder or an external Moses installation."""
