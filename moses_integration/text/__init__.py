"""Text processing: corpora, escapes, language codes, tokenisation, casing and detokenisation."""
