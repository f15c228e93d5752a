import pytest

from moses_integration.runtime.validation import ValidationError, validate_choice, validate_range


def test_validate_range_names_parameter_and_value():
    validate_range("max_tokens", 1000, 1, 1000)
    with pytest.raises(ValidationError, match=r"^`max_tokens` must be between 1 and 1000, got 0$"):
        validate_range("max_tokens", 0, 1, 1000)


@pytest.mark.parametrize(("value", "suggestion"), [("x", "choose from lower, keep"), ("Lowr", "did you mean 'lower'?")])
def test_validate_choice_names_parameter_and_value(value, suggestion):
    with pytest.raises(ValidationError) as error:
        validate_choice("case", value, ["lower", "keep"])
    assert str(error.value) == f"unknown `case` {value!r}; {suggestion}"
