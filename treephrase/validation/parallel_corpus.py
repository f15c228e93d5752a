"""Validation of parallel text: identical or misaligned sides, and dev or test sets that overlap other data.

Misalignment is detected from line lengths, after Gale and Church (1993). A sentence and its translation have about the
same length once one side is scaled to the other. The *cost* of pairing two lines is the absolute difference of their
log lengths: in Europarl and news it averages 0.12 for translations, and 0.5 for adjacent lines. Where one side has
lost or gained lines, the cost is lower at a non-zero *line offset*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moses_integration.runtime.io import StrPath
from treephrase.corpus.reader import ParallelText
from treephrase.defaults import Side
from treephrase.validation.text_statistics import (
    MIN_LINE_COUNT,
    LineSample,
    create_input_error,
    quote_line,
    sample_indices,
)
lazy from moses_integration.runtime.hashing import hash_pairs
lazy from moses_integration.text.corpus import EMPTY_TEXT_HASH

_LENGTH_SMOOTHING = 5  # characters added to each length, because the ratios of short lines vary most
_MAX_COST = 1.0
_MAX_OFFSET = 20
_MAX_WINDOWS = 100
_WINDOW_LINES = 40
_MIN_WINDOW_GAIN = 2.5  # the reduction of a window's total cost at an offset
_MAX_CANDIDATE_OFFSETS = 5
_MAX_COST_RATIO = 0.6  # of the cost at an offset to the cost at offset 0
_MIN_RANGE_GAIN = 10.0  # in total cost; the errors in automatically aligned corpora reach 9, over 20 lines
_MIN_RANGE_FRACTION = 0.01  # of the corpus, for an offset that ends before the corpus does
_MIN_CORRELATION_PAIRS = 200
_MIN_INTERQUARTILE_RANGE = 0.2  # of the log lengths, for their correlation to be meaningful
_MIN_LENGTH_CORRELATION = 0.2
_MIN_IDENTICAL_FRACTION = 0.9  # of the lines, for two sides to count as the same text
_MAX_OVERLAP_FRACTION = 0.8


@dataclass(frozen=True)
class LineOffset:
    """A range of misaligned lines.

    Attributes:
        start: The index of the range's first line, from 0.
        end: The index after its last line.
        offset: In this range, line i of the first side corresponds to line i + `offset` of the second.
    """

    start: int
    end: int
    offset: int


def find_line_offset(first: Sequence[str], second: Sequence[str]) -> LineOffset | None:
    """Find the first long range of lines whose lengths match clearly better at an offset.

    A sample of windows is tested first. All lines are read only if a window suggests an offset.

    Args:
        first: The lines of one side.
        second: The equally many lines of the other side.

    Returns:
        The range, or None if the sides appear to be aligned.
    """
    if len(first) < _WINDOW_LINES:
        return None
    length_ratio = _estimate_length_ratio(first, second)
    offsets = _find_candidate_offsets(first, second, length_ratio)
    if not offsets:
        return None
    lengths = _compute_log_lengths(first, length_ratio), _compute_log_lengths(second)
    ranges = [line_offset for offset in offsets if (line_offset := _find_best_range(*lengths, offset))]
    return min(ranges, key=lambda line_offset: line_offset.start, default=None)


def _compute_length_correlation(first: Sequence[str], second: Sequence[str]) -> float | None:
    """Return the rank correlation of the line lengths: about 0.95 for translations, and 0 for unrelated lines.

    The result is None if the lines are too few or too similar in length.
    """
    indices = sample_indices(len(first)).tolist()
    pairs = [(first[index], second[index]) for index in indices if first[index] and second[index]]
    if len(set(pairs)) < _MIN_CORRELATION_PAIRS:
        return None
    lengths = np.array([_compute_log_lengths(side) for side in zip(*pairs, strict=True)])
    if np.ptp(np.percentile(lengths, [25, 75], axis=1), axis=0).min() < _MIN_INTERQUARTILE_RANGE:
        return None
    ranks = [np.searchsorted(np.sort(side), side) for side in lengths]  # ranks are robust to outliers
    return float(np.min(np.corrcoef(ranks)))  # the matrix has 1 on its diagonal


def _estimate_length_ratio(first: Sequence[str], second: Sequence[str]) -> float:
    """Return the median number of characters of `second` per character of `first`."""
    indices = sample_indices(len(first)).tolist()
    ratios = [len(second[index]) / len(first[index]) for index in indices if first[index] and second[index]]
    return float(np.median(ratios)) if ratios else 1.0


def _compute_log_lengths(lines: Sequence[str], scale: float = 1.0) -> np.ndarray:
    return np.log(scale * np.fromiter(map(len, lines), np.float32, len(lines)) + _LENGTH_SMOOTHING)


def _compute_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cost of pairing lines with the log lengths `first` and `second`."""
    return np.minimum(np.abs(first - second), _MAX_COST)


def _find_candidate_offsets(first: Sequence[str], second: Sequence[str], length_ratio: float) -> list[int]:
    """Return the offsets at which a sampled window has a clearly lower cost, in the order of the windows."""
    n_lines = len(first)
    starts = sample_indices(n_lines - _WINDOW_LINES + 1, min(_MAX_WINDOWS, 2 * n_lines // _WINDOW_LINES))
    indices = starts[:, None] + np.arange(-_MAX_OFFSET, _WINDOW_LINES + _MAX_OFFSET)
    flat_indices = indices.clip(0, n_lines - 1).ravel().tolist()
    windows = _compute_log_lengths([first[index] for index in flat_indices], length_ratio).reshape(indices.shape)
    windows = windows[:, None, _MAX_OFFSET:-_MAX_OFFSET]  # [windows, 1, lines]
    padded_windows = _compute_log_lengths([second[index] for index in flat_indices]).reshape(indices.shape)
    shifted_windows = np.lib.stride_tricks.sliding_window_view(padded_windows, _WINDOW_LINES, axis=1)
    costs = _compute_costs(windows, shifted_windows).sum(axis=2)  # [windows, offsets]
    unshifted_costs = costs[:, _MAX_OFFSET]
    min_costs = costs.min(axis=1)
    is_candidate = (min_costs < _MAX_COST_RATIO * unshifted_costs) & (unshifted_costs - min_costs >= _MIN_WINDOW_GAIN)
    offsets = costs.argmin(axis=1)[is_candidate] - _MAX_OFFSET
    return list(dict.fromkeys(offsets.tolist()))[:_MAX_CANDIDATE_OFFSETS]


def _find_best_range(first: np.ndarray, second: np.ndarray, offset: int) -> LineOffset | None:
    """Return the range whose cost `offset` reduces most (a maximum subarray), if that is strong evidence.

    `first` and `second` are the log lengths of all lines.
    """
    unshifted_costs = _compute_costs(first, second)
    shifted_costs = _compute_costs(first, np.roll(second, -offset))
    cumulative_gains = np.concatenate([[0], np.cumsum(unshifted_costs - shifted_costs, dtype=np.float64)])
    end = int((cumulative_gains - np.minimum.accumulate(cumulative_gains)).argmax())
    start = int(cumulative_gains[: end + 1].argmin())
    is_long = end - start >= _WINDOW_LINES and cumulative_gains[end] - cumulative_gains[start] >= _MIN_RANGE_GAIN
    has_lower_cost = shifted_costs[start:end].sum() < _MAX_COST_RATIO * unshifted_costs[start:end].sum()
    reaches_corpus_end = len(first) - end < _WINDOW_LINES
    is_significant = reaches_corpus_end or end - start >= _MIN_RANGE_FRACTION * len(first)
    return LineOffset(start, end, offset) if is_long and has_lower_cost and is_significant else None


def validate_sides_differ(source: LineSample, target: LineSample, is_same_language: bool = False) -> None:
    """Reject a corpus with the same text on both sides.

    Args:
        source: A sample of the source side.
        target: A sample of the same lines of the target side.
        is_same_language: Whether to reject only fully identical samples, as two varieties may differ in few lines.

    Raises:
        ValidationError: The sides are identical, or nearly so.
    """
    identical_lines = [
        line_number for line_number, line in source.lines.items() if line == target.lines.get(line_number)
    ]
    if len(identical_lines) >= max(MIN_LINE_COUNT, (1 if is_same_language else _MIN_IDENTICAL_FRACTION) * len(source)):
        raise create_input_error(
            f"the source ({source.name}) and the target ({target.name}) are the same text "
            f"({source.format_evidence(identical_lines)}); give a text and its translation"
        )


def validate_no_line_offset(sides: Sequence[Sequence[str]], names: Sequence[StrPath]) -> None:
    """Reject two parallel texts of which one has lost or gained lines.

    Args:
        sides: The lines of both texts.
        names: Their files, for the error message.

    Raises:
        ValidationError: A range of lines is misaligned. The message gives its line numbers.
    """
    first, second = sides
    line_offset = find_line_offset(first, second)
    if not line_offset:
        return
    offset = line_offset.offset
    index = (line_offset.start + line_offset.end) // 2
    distance = f"{abs(offset)} {'line' if abs(offset) == 1 else 'lines'}"
    raise create_input_error(
        f"{names[0]} and {names[1]} are misaligned by {distance} from about line {line_offset.start + 1:,} to "
        f"line {line_offset.end:,}: by their lengths, line {index + 1:,} ({quote_line(first[index])}) matches line "
        f"{index + offset + 1:,} ({quote_line(second[(index + offset) % len(second)])}); "
        "look for a missing or extra line at the start of that range"
    )


def validate_length_correlation(text: ParallelText) -> None:
    """Reject sides whose line lengths are uncorrelated.

    Args:
        text: The corpus.

    Raises:
        ValidationError: The sides are unrelated, or one was sorted or shuffled.
    """
    correlation = _compute_length_correlation(*text.sides)
    if correlation is not None and correlation < _MIN_LENGTH_CORRELATION:
        raise create_input_error(
            f"{text.names[Side.SOURCE]} and {text.names[Side.TARGET]} are not sentence-aligned: the correlation of "
            f"their line lengths is {correlation:.2f}, and about 0.9 is expected; check whether one side was sorted "
            "or shuffled"
        )


def validate_no_overlap(held_out: ParallelText, role: str, other: ParallelText, other_role: str) -> None:
    """Reject a dev or test set if most of its pairs have a near duplicate in another set.

    Args:
        held_out: The dev or test set.
        role: What the error message calls `held_out`.
        other: The training data, or another dev or test set.
        other_role: What the error message calls `other`.

    Raises:
        ValidationError: The sets overlap.
    """
    non_empty_indices = np.flatnonzero(held_out.normalized_hashes[Side.SOURCE] != EMPTY_TEXT_HASH)
    hashes, first_indices = np.unique(hash_pairs(*held_out.normalized_hashes)[non_empty_indices], return_index=True)
    if len(hashes) < MIN_LINE_COUNT:
        return
    shared_indices = non_empty_indices[first_indices[np.isin(hashes, hash_pairs(*other.normalized_hashes))]]
    if len(shared_indices) >= _MAX_OVERLAP_FRACTION * len(hashes):
        example = quote_line(held_out.sides[Side.SOURCE][shared_indices.min()])
        raise create_input_error(
            f"{len(shared_indices):,} of the {len(hashes):,} distinct pairs of the {role} "
            f"({held_out.names[Side.SOURCE]}) are also in the {other_role} ({other.names[Side.SOURCE]}), such as "
            f"{example}; remove them, or scores will be too high"
        )
