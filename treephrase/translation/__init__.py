"""Translating and tuning with a model directory."""
