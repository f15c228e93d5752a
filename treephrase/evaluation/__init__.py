"""Translation metrics, significance tests and error analysis."""
