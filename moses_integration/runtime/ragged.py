"""Ragged arrays: rows of different lengths in one flat array, where row k is ``values[offsets[k]:offsets[k + 1]]``.

Offsets are int64 [rows + 1], and start with 0.

>>> values, offsets = np.array([10, 11, 30, 31, 32]), compute_offsets([2, 0, 3])
>>> offsets.tolist(), compute_row_indexes(offsets).tolist()
([0, 2, 2, 5], [0, 0, 2, 2, 2])
>>> [array.tolist() for array in take_rows(values, offsets, np.array([2, 0]))]
[[30, 31, 32, 10, 11], [0, 3, 5]]
"""

import numpy as np
from numpy.typing import ArrayLike


def compute_offsets(lengths: ArrayLike) -> np.ndarray:
    """Return the offsets of rows with the given `lengths`: each row's start, and the end of the last row."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def compute_row_indexes(offsets: np.ndarray) -> np.ndarray:
    """Return the row index of each element of a ragged array with the given `offsets`."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def take_rows(values: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Copy rows of a ragged array.

    Args:
        values: The elements of all rows.
        offsets: The row offsets in `values`.
        rows: The indexes of the rows to copy, in output order.

    Returns:
        The values and the offsets of the new ragged array.
    """
    lengths = offsets[rows + 1] - offsets[rows]
    new_offsets = compute_offsets(lengths)
    shifts = np.repeat(offsets[rows] - new_offsets[:-1], lengths)  # each element's old index minus its new index
    return values[shifts + np.arange(new_offsets[-1])], new_offsets


def slice_rows(values: np.ndarray, offsets: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """Select consecutive rows of a ragged array.

    Args:
        values: The elements of all rows.
        offsets: The row offsets in `values`.
        rows: The rows to select. The step is ignored.

    Returns:
        A view of `values`, and the row offsets in that view.
    """
    start, stop, _ = rows.indices(len(offsets) - 1)
    return values[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start]
