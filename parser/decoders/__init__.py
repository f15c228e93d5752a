"""Transition-based and attention decoders of the parser network."""
