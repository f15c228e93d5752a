"""Benchmarks of speed, memory and accuracy, against reference implementations where they exist."""
