"""Scripts that reproduce the experiments and analyses of the documentation."""
