"""The errors that the Python API raises."""

from moses_integration.runtime.validation import ValidationError

__all__ = ["ValidationError"]
