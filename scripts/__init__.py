"""Benchmarks, experiments and parser training scripts. Run each with python -m scripts.GROUP.NAME."""
