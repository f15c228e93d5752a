"""Phrase-based translation in Moses' formats: word alignment, phrase tables, language models, decoding and tuning."""
