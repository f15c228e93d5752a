"""The experiment pipeline from corpus to results, whose stages are cached in the experiment's directory."""
