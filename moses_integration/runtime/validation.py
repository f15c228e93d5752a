"""The error for invalid user input, and validators of common parameter types."""

from collections.abc import Collection
from difflib import get_close_matches

_MIN_SIMILARITY = 0.7


class ValidationError(ValueError):
    """A parameter or an input file is invalid.

    The message names a parameter in backticks, as in "`test_size` must be positive". The command line replaces such a
    name with its option.
    """


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Check that a parameter has one of its allowed values.

    Args:
        name: The parameter's name, without backticks.
        value: The parameter's value.
        choices: The allowed values.

    Raises:
        ValidationError: `value` is not in `choices`.
    """
    if value not in choices:
        raise ValidationError(f"unknown `{name}` {value!r}; {suggest_choice(value, choices)}")


def suggest_choice(value: object, choices: Collection[str]) -> str:
    """Return a suggestion for an error message: the closest match to `value` in `choices`, or else all of them."""
    matches = get_close_matches(str(value).lower(), list(choices), 1, _MIN_SIMILARITY)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"


def validate_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Check that a numeric parameter is in a closed interval.

    Args:
        name: The parameter's name, without backticks.
        value: The parameter's value.
        minimum: The smallest allowed value.
        maximum: The largest allowed value.

    Raises:
        ValidationError: `value` is outside the interval, or NaN.
    """
    if not minimum <= value <= maximum:
        raise ValidationError(f"`{name}` must be between {minimum} and {maximum}, got {value}")
