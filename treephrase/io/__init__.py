"""Atomic writes, output directories, temporary directories and clusters."""
