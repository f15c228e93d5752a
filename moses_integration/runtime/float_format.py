"""Formatting arrays of numbers as C's ``%g`` does, and parsing them, in compiled loops.

>>> format_numbers(np.array([[1 / 3, 2.0], [0.00001234, -1234567]])).to_strings()
['0.333333 2', '1.234e-05 -1.23457e+06']
>>> parse_numbers(StringArray.from_strings(["0.25", "-1e3", "one"])).tolist()
[0.25, -1000.0, nan]

Each function that writes or reads a part of a number takes a byte `offset`, and returns the offset after that part.
"""

import math

import numpy as np

from moses_integration.runtime.hashing import GOLDEN_RATIO
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.string_array import SPACE, StringArray

_ZERO, _NINE, _POINT, _MINUS, _PLUS, _LOWERCASE_E, _UPPERCASE_E = b"09.-+eE"
_TEN = np.uint64(10)
_MAX_EXPONENT = 308
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(_MAX_EXPONENT + 1)])
_LOG10_OF_2 = 0.30102999566398
_MIN_MAGNITUDE = 1e-290  # a number outside this range is written as 0
_MAX_MAGNITUDE = 1e290
_MIN_FIXED_EXPONENT = -4  # %g uses scientific notation below this exponent, and from the precision upwards
_MAX_NON_DIGIT_BYTES = len(" -.e-308")
_CACHE_BITS = 12


def format_numbers(values: np.ndarray, digits: int = 6) -> StringArray:
    """Format each row of a matrix as space-separated numbers.

    Args:
        values: Finite numbers, [rows, columns].
        digits: The number of significant digits, at most 9.

    Returns:
        One string for each row.
    """
    return StringArray.from_offsets(*_format_rows(np.ascontiguousarray(values, np.float64), digits))


def parse_numbers(tokens: StringArray) -> np.ndarray:
    """Return the value of each of `tokens` as float64, or NaN for a token that is not a number."""
    return _parse_tokens(tokens.data, tokens.starts, tokens.ends)


@inline_kernel
def _scale_by_power_of_ten(value: float, exponent: int) -> float:
    power = _POWERS_OF_TEN[min(abs(exponent), _MAX_EXPONENT)]
    return value * power if exponent >= 0 else value / power


@inline_kernel
def _write_digits(out: np.ndarray, offset: int, value: int, digit_count: int, integer_digits: int) -> int:
    """Write `digit_count` digits of `value`, with a decimal point after the first `integer_digits` if more follow."""
    has_point = integer_digits < digit_count
    remaining = np.uint64(value)
    for k in range(digit_count - 1, -1, -1):
        out[offset + k + (k >= integer_digits)] = _ZERO + np.int64(remaining % _TEN)
        remaining //= _TEN
    if has_point:
        out[offset + integer_digits] = _POINT
    return offset + digit_count + has_point


@inline_kernel
def _round_to_digits(value: float, digits: int) -> tuple[np.int64, int]:
    """Return the significant digits of a positive `value` and its exponent: 0.0123 to 2 `digits` is (12, -2)."""
    exponent = math.floor((math.frexp(value)[1] - 1) * _LOG10_OF_2)  # exact, or too low by 1
    significand = np.int64(np.rint(_scale_by_power_of_ten(value, digits - 1 - exponent)))
    while significand >= _POWERS_OF_TEN[digits]:
        exponent += 1
        significand = np.int64(np.rint(_scale_by_power_of_ten(value, digits - 1 - exponent)))
    return significand, exponent


@inline_kernel
def _write_number(out: np.ndarray, offset: int, value: float, digits: int) -> int:
    """Write `value` with `digits` significant digits, without trailing zeros in the fraction."""
    if value < 0:
        out[offset] = _MINUS
        offset += 1
        value = -value
    if not _MIN_MAGNITUDE < value < _MAX_MAGNITUDE:
        out[offset] = _ZERO
        return offset + 1
    significand, exponent = _round_to_digits(value, digits)
    is_fixed = _MIN_FIXED_EXPONENT <= exponent < digits
    integer_digits = exponent + 1 if is_fixed else 1
    while digits > integer_digits and significand % 10 == 0:
        significand //= 10
        digits -= 1
    leading_zeros = max(0, 1 - integer_digits)
    offset = _write_digits(out, offset, significand, digits + leading_zeros, integer_digits + leading_zeros)
    if is_fixed:
        return offset
    out[offset] = _LOWERCASE_E
    out[offset + 1] = _MINUS if exponent < 0 else _PLUS
    exponent_digits = 3 if abs(exponent) > 99 else 2
    return _write_digits(out, offset + 2, abs(exponent), exponent_digits, exponent_digits)


@kernel
def _format_rows(values: np.ndarray, digits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes and the offsets of the formatted rows of `values`, float64 [rows, columns].

    Most values of a phrase table recur, so a direct-mapped cache stores where each was last written, for copying.
    """
    out = np.empty(values.size * (digits + _MAX_NON_DIGIT_BYTES), np.uint8)
    offsets = np.zeros(len(values) + 1, np.int64)
    bits = values.view(np.uint64)
    cached_values = np.full(1 << _CACHE_BITS, np.nan)
    cached_spans = np.empty((1 << _CACHE_BITS, 2), np.uint64)  # start and end in `out`
    offset = 0
    for row in range(len(values)):
        for column in range(values.shape[1]):
            if column:
                out[offset] = SPACE
                offset += 1
            slot = bits[row, column] * GOLDEN_RATIO >> np.uint64(64 - _CACHE_BITS)
            if cached_values[slot] == values[row, column]:
                for k in range(cached_spans[slot, 0], cached_spans[slot, 1]):
                    out[np.uint64(offset)] = out[k]
                    offset += 1
            else:
                cached_values[slot] = values[row, column]
                cached_spans[slot, 0] = offset
                offset = _write_number(out, offset, values[row, column], digits)
                cached_spans[slot, 1] = offset
        offsets[row + 1] = offset
    return out, offsets


@inline_kernel
def _read_sign(data: np.ndarray, offset: int, end: int) -> tuple[float, int]:
    """Read an optional sign as 1 or -1."""
    if offset < end and data[offset] in (_MINUS, _PLUS):
        return (-1.0 if data[offset] == _MINUS else 1.0), offset + 1
    return 1.0, offset


@inline_kernel
def _read_digits(data: np.ndarray, offset: int, end: int, value: float) -> tuple[float, int]:
    """Append the decimal digits at `offset` to `value`."""
    while offset < end and _ZERO <= data[offset] <= _NINE:
        value = value * 10 + (data[offset] - _ZERO)
        offset += 1
    return value, offset


@inline_kernel
def _read_number(data: np.ndarray, start: int, end: int) -> float:
    """Parse all of ``data[start:end]`` as a number, or return NaN."""
    sign, digits_start = _read_sign(data, start, end)
    significand, offset = _read_digits(data, digits_start, end, 0.0)
    has_digits = offset > digits_start
    exponent = 0
    if offset < end and data[offset] == _POINT:
        digits_start = offset + 1
        significand, offset = _read_digits(data, digits_start, end, significand)
        has_digits = has_digits or offset > digits_start
        exponent = digits_start - offset
    if has_digits and offset < end and data[offset] in (_LOWERCASE_E, _UPPERCASE_E):
        exponent_sign, digits_start = _read_sign(data, offset + 1, end)
        exponent_magnitude, offset = _read_digits(data, digits_start, end, 0.0)
        has_digits = offset > digits_start
        exponent += int(exponent_sign * min(exponent_magnitude, 999.0))  # the cap prevents integer overflow
    value = _scale_by_power_of_ten(significand, exponent)
    return sign * value if has_digits and offset == end and value < _POWERS_OF_TEN[_MAX_EXPONENT] else np.nan


@kernel
def _parse_tokens(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Parse each string of a `StringArray` as a number."""
    values = np.empty(len(starts))
    for row in range(len(starts)):
        values[row] = _read_number(data, starts[row], ends[row])
    return values
