"""Parsing metrics: labelled brackets and attachment scores."""
