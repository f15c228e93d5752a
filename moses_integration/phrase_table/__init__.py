"""Phrase extraction, counting and scoring, and Moses' table formats."""
