"""Constituency and dependency parsing: tree formats, metrics and a neural parser.

- `parser.trees` reads, writes and transforms trees, and `parser.metrics` scores them.
- `parser.network` combines the encoder of `parser.modules` with one of `parser.decoders`.
- `parser.inference` batches sentences and runs `parser.beam_search`.

Section numbers in docstrings, such as "section 3.4", refer to Suzuki et al. (2018).
"""
