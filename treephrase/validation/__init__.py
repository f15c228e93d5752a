"""Input validation: wrong languages, misaligned files and mismatched preprocessing."""
