import math

import numpy as np

from moses_integration.runtime.float_format import format_numbers, parse_numbers
from moses_integration.runtime.string_array import StringArray


def test_format_and_parse_numbers_match_c():
    rng = np.random.default_rng(1)
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-45, 12, 5000)
    values = np.array([*values, 0, 1, 1e5, 1e6, 999999.5, 1e-4, 9.999996e-5, 2**-9, 1e-120, 1, 1])
    formatted = format_numbers(values[:, None])
    assert formatted.to_strings() == [f"{value:g}" for value in values]
    np.testing.assert_allclose(parse_numbers(formatted), [float(f"{value:g}") for value in values], rtol=1e-14)


def test_parse_numbers_returns_nan_for_invalid_tokens():
    tokens = StringArray.from_strings(["", "-", "1e", "1.2.3", "nan", "1e999", "0,5"])
    assert all(map(math.isnan, parse_numbers(tokens)))
