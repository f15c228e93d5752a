"""One module per step of an experiment. Its `build_stages` defines the stages, and pipeline.py orders them."""
