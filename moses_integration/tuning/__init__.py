"""Tuning feature weights for BLEU."""
