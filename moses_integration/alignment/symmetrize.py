"""Symmetrising two directional word alignments as Moses' symal does (Koehn, Och and Marcu 2003).

A heuristic's name lists its steps. It starts from the intersection. ``grow`` adds each point of the union that is
adjacent to a selected point, with ``diag`` also diagonally, and that covers an unaligned word. ``final`` adds any
other point that covers an unaligned word, and ``final-and`` only a point that covers two.

>>> def make_alignment(*points):
...     return WordAlignment.from_points(np.zeros(len(points), np.int64), np.array(points), n_sentences=1)
>>> forward, reverse = make_alignment((0, 0), (1, 1), (0, 3)), make_alignment((0, 0), (3, 2))
>>> for heuristic in ("intersection", "grow-diag", "grow-diag-final-and", "grow-diag-final"):
...     print(*symmetrize(forward, reverse, heuristic).format_lines().to_strings())
0-0
0-0 1-1
0-0 1-1 3-2
0-0 1-1 3-2 0-3
"""

from typing import NamedTuple

import numpy as np

from moses_integration.alignment.heuristics import HEURISTICS
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.validation import validate_choice

_FORWARD = 1  # the bit flags of a cell
_REVERSE = 2
_SELECTED = 4
_NEIGHBORS = np.array([(-1, 0), (0, -1), (1, 0), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)])
"""(target, source) offsets in symal's order: the four horizontal and vertical ones, then the diagonal ones."""

_NO_FINAL_STEP = 3  # a number of unaligned words that no point can cover


class _AlignmentArrays(NamedTuple):
    """The two arrays of a `WordAlignment`, for compiled code."""

    points: np.ndarray
    offsets: np.ndarray


class _AlignmentMatrix(NamedTuple):
    """The state of one sentence pair.

    Attributes:
        cells: uint8 [target, source] bit flags. An extra row and column of zeros are the neighbours beyond both edges.
        source_covered: bool [positions], whether a selected point covers the source word.
        target_covered: bool [positions], whether a selected point covers the target word.
    """

    cells: np.ndarray
    source_covered: np.ndarray
    target_covered: np.ndarray


def symmetrize(forward: WordAlignment, reverse: WordAlignment, heuristic: str) -> WordAlignment:
    """Combine the alignments of the two directions, both of which have (source, target) points.

    Args:
        forward: The alignment with at most one point for each target word.
        reverse: The alignment with at most one point for each source word.
        heuristic: One of `HEURISTICS`.

    Returns:
        The symmetrised alignment.

    Raises:
        ValidationError: `heuristic` is unknown.
    """
    validate_choice("heuristic", heuristic, HEURISTICS)
    if heuristic in ("tgttosrc", "srctotgt"):
        return forward if heuristic == "tgttosrc" else reverse
    union = forward.union(reverse)
    if heuristic == "union":
        return union
    steps = heuristic.split("-")
    neighbor_count = 8 if "diag" in steps else 4 if "grow" in steps else 0
    final_min_unaligned = 2 if "and" in steps else 1 if "final" in steps else _NO_FINAL_STEP
    size = int(union.points.max(initial=0)) + 1
    matrix = _AlignmentMatrix(np.zeros((size + 1, size + 1), np.uint8), np.zeros(size, bool), np.zeros(size, bool))
    arrays = (_AlignmentArrays(alignment.points, alignment.offsets) for alignment in (forward, reverse, union))
    is_selected, offsets = _select_points(*arrays, matrix, neighbor_count, final_min_unaligned)
    return WordAlignment(union.points[is_selected], offsets)


@kernel
def _select_points(
    forward: _AlignmentArrays,
    reverse: _AlignmentArrays,
    union: _AlignmentArrays,
    matrix: _AlignmentMatrix,
    neighbor_count: int,
    final_min_unaligned: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the selected points of `union`, and the sentence offsets of those points."""
    is_selected = np.zeros(len(union.points), np.bool_)
    selected_offsets = np.zeros_like(union.offsets)
    for sentence in range(len(union.offsets) - 1):
        start = union.offsets[sentence]
        candidates = union.points[start : union.offsets[sentence + 1]]
        _mark_points(matrix, forward, sentence, _FORWARD)
        _mark_points(matrix, reverse, sentence, _REVERSE)
        _add_points(matrix, candidates, _FORWARD | _REVERSE, 0)
        while _add_neighbors(matrix, candidates, neighbor_count):
            pass
        _add_points(matrix, candidates, _FORWARD, final_min_unaligned)
        _add_points(matrix, candidates, _REVERSE, final_min_unaligned)

        selected_count = 0
        for k in range(len(candidates)):  # read the result, and clear the matrix for the next sentence pair
            source = candidates[k, 0]
            target = candidates[k, 1]
            is_selected[start + k] = matrix.cells[target, source] & _SELECTED
            selected_count += is_selected[start + k]
            matrix.cells[target, source] = 0
            matrix.source_covered[source] = matrix.target_covered[target] = False
        selected_offsets[sentence + 1] = selected_offsets[sentence] + selected_count
    return is_selected, selected_offsets


@inline_kernel
def _mark_points(matrix: _AlignmentMatrix, alignment: _AlignmentArrays, sentence: int, flag: int) -> None:
    """Set `flag` in the cell of each point of one sentence pair."""
    for k in range(alignment.offsets[sentence], alignment.offsets[sentence + 1]):
        matrix.cells[alignment.points[k, 1], alignment.points[k, 0]] |= flag


@inline_kernel
def _add_point(matrix: _AlignmentMatrix, source: int, target: int, min_unaligned: int) -> bool:
    """Select a point if at least `min_unaligned` of its two words are unaligned, and return whether it was selected."""
    if (not matrix.source_covered[source]) + (not matrix.target_covered[target]) < min_unaligned:
        return False
    matrix.cells[target, source] |= _SELECTED
    matrix.source_covered[source] = matrix.target_covered[target] = True
    return True


@inline_kernel
def _add_points(matrix: _AlignmentMatrix, candidates: np.ndarray, flags: int, min_unaligned: int) -> None:
    """Call `_add_point` for each of `candidates` whose cell equals `flags`, in order."""
    for k in range(len(candidates)):
        source = candidates[k, 0]
        target = candidates[k, 1]
        if matrix.cells[target, source] == flags:
            _add_point(matrix, source, target, min_unaligned)


@inline_kernel
def _add_neighbors(matrix: _AlignmentMatrix, candidates: np.ndarray, neighbor_count: int) -> bool:
    """Run one pass of ``grow`` over the selected points, and return whether any point was added."""
    has_added = False
    for k in range(len(candidates)):
        if matrix.cells[candidates[k, 1], candidates[k, 0]] & _SELECTED:
            for neighbor in range(neighbor_count):
                target = candidates[k, 1] + _NEIGHBORS[neighbor, 0]
                source = candidates[k, 0] + _NEIGHBORS[neighbor, 1]
                if matrix.cells[target, source] and _add_point(matrix, source, target, 1):
                    has_added = True
    return has_added
