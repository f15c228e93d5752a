"""A model's text pipeline: preprocessing of raw input, and post-processing of translations."""
