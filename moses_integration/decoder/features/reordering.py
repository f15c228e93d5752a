"""The lexicalised reordering feature (Koehn et al. 2005), for word-based, phrase-based and hierarchical models.

Two consecutive phrases add the backward score of the second and the forward score of the first, each for the
orientation between them. Arrays hold these at the neighbor indices `PREVIOUS` and `NEXT`.

Hierarchical models (Galley and Manning 2008) use orientations to *blocks*. A block is a sequence of consecutive phrases
that together cover one source span. Each hypothesis has a stack of blocks. A new phrase is pushed on it, and merged
with the top block as long as the two are adjacent in the source:

>>> push_block = kernel(push_block)
>>> blocks = np.zeros(4, BLOCK)
>>> for top, (start, end) in enumerate([(2, 3), (0, 1), (1, 2)]):
...     push_block(blocks, top + 1, top, start, end)
>>> blocks[["start", "end"]].tolist()[1:]
[(2, 3), (0, 1), (0, 3)]
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from moses_integration.config.reader import FeatureFunction, MosesConfig
from moses_integration.config.reordering_types import (
    DISCONTINUOUS_LEFT,
    DISCONTINUOUS_RIGHT,
    MONOTONE,
    N_NEIGHBORS,
    N_ORIENTATIONS,
    NEXT,
    PREVIOUS,
    SWAP,
    ReorderingType,
)
from moses_integration.decoder.features.base import DecoderFeature, Derivations
from moses_integration.decoder.phrase_index import (
    ForcedPairs,
    PhraseIndex,
    PhrasePairBatch,
    compute_floored_log,
    hash_phrases,
)
from moses_integration.phrase_table.reader import read_entries
from moses_integration.runtime.hashing import MISSING, build_index, extend_hash, find_rows, hash_pairs
from moses_integration.runtime.jit import inline_kernel, kernel

BLOCK = np.dtype(
    [
        ("key", np.uint64),  # a hash of the stack that has this block on top
        ("below", np.int32),  # the index of the next block in the stack, which other stacks can share
        ("start", np.int16),
        ("end", np.int16),
    ],
    align=True,
)
_EMPTY_STACK = 0  # the index of an all-zero `BLOCK`
_NO_COLUMN = -1
_POSITION_BITS = 16


@inline_kernel
def get_orientation(last_start: int, last_end: int, start: int, end: int) -> int:
    """Return the orientation of a source span to the preceding phrase or block.

    Args:
        last_start: The start of the preceding span. The first phrase is preceded by the empty span ``0:0``.
        last_end: The exclusive end of the preceding span.
        start: The start of the span.
        end: The exclusive end of the span.
    """
    if start == last_end:
        return MONOTONE
    if end == last_start:
        return SWAP
    return DISCONTINUOUS_RIGHT if start > last_end else DISCONTINUOUS_LEFT


@inline_kernel
def predict_next_orientation(last_end: int, start: int, is_left_uncovered: bool, is_right_uncovered: bool) -> int:
    """Return Moses' approximation of the orientation of the next block, of which only the first phrase is known.

    The block is assumed to become adjacent to the last phrase, unless that phrase's neighboring token on the
    block's side is already covered.

    Args:
        last_end: The exclusive end of the last phrase's source span.
        start: The start of the next phrase's source span.
        is_left_uncovered: Whether the token immediately before the last phrase is uncovered.
        is_right_uncovered: Whether the token immediately after the last phrase is uncovered.
    """
    if start >= last_end:
        return MONOTONE if is_right_uncovered else DISCONTINUOUS_RIGHT
    return SWAP if is_left_uncovered else DISCONTINUOUS_LEFT


@inline_kernel
def push_block(blocks: np.ndarray, new_top: int, top: int, start: int, end: int) -> None:
    """Push a source span on a block stack, and merge it with adjacent blocks. The old stack remains valid.

    Args:
        blocks: `BLOCK` [blocks], the storage of all stacks.
        new_top: The index at which the top block of the new stack is written.
        top: The index of the top block of the old stack.
        start: The start of the span.
        end: The exclusive end of the span.
    """
    while top != _EMPTY_STACK and get_orientation(blocks[top]["start"], blocks[top]["end"], start, end) <= SWAP:
        start = min(start, blocks[top]["start"])
        end = max(end, blocks[top]["end"])
        top = blocks[top]["below"]
    block = blocks[new_top]
    block["key"] = extend_hash(blocks[top]["key"], start << _POSITION_BITS | end)
    block["below"] = top
    block["start"] = start
    block["end"] = end


class _ReorderingArrays(NamedTuple):
    """The cached log scores of a reordering table. As in Moses, a pair that the table lacks has zeros.

    The class name and the field names are file names in the array cache.

    Attributes:
        of_rows: float32 [entries, scores], the scores of each phrase table entry.
        extras_by_key: A hash index of the pairs that no phrase table has, for copied words and forced translations.
        of_extras: float32 [those pairs + 1, scores]. The last row is zero, and serves every other pair.
    """

    of_rows: np.ndarray
    extras_by_key: np.ndarray
    of_extras: np.ndarray


class LexicalReordering(DecoderFeature):
    """The log scores of one reordering table, summed by direction and orientation.

    Attributes:
        reordering_type: The parsed ``type`` argument.
    """

    ARGUMENTS = frozenset({"path", "input-factor", "output-factor", "type"})
    SCORE_COUNT = None
    IS_STATEFUL = True

    @override
    def __init__(self, config: MosesConfig, line: FeatureFunction, phrase_index: PhraseIndex) -> None:
        super().__init__(config, line, phrase_index)
        path = config.get_file(line)
        reordering_type = config.get_reordering_type(line)
        self.reordering_type = reordering_type
        self._scores = phrase_index.load_derived_arrays(
            _ReorderingArrays,
            lambda: _read_scores(path, reordering_type, phrase_index),
            path,
            format_name=reordering_type.name,
        )
        # The table's score column for each neighbor and orientation.
        self._columns = np.full((N_NEIGHBORS, N_ORIENTATIONS), _NO_COLUMN)
        for index, neighbor in enumerate(reordering_type.neighbors):
            self._columns[neighbor] = index * reordering_type.n_classes + np.array(reordering_type.classes)

    @classmethod
    @override
    def find_unsupported_setting(cls, config: MosesConfig, line: FeatureFunction) -> str | None:
        reordering_type = config.get_reordering_type(line)
        if reordering_type.n_weights != reordering_type.n_scores:
            return f"reordering of type {line.arguments['type']}"
        score_count = config.get_score_count(line)
        return None if score_count == reordering_type.n_scores else f"{reordering_type.name} with {score_count} scores"

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        values = self._scores.of_rows.take(pairs.entries, axis=0)
        if pairs.copied_words:
            word_hashes = pairs.copied_phrases.hash_tokens()
            values = np.vstack([values, self._get_extra_scores(word_hashes, word_hashes)])
        if pairs.forced:
            values = np.vstack([values, self._score_forced_pairs(pairs.phrase_index, pairs.forced)])
        return values

    def _get_extra_scores(self, source_hashes: np.ndarray, target_hashes: np.ndarray) -> np.ndarray:
        """Return the scores of pairs that no phrase table has, or 0 where the reordering table lacks them too."""
        keys = hash_pairs(source_hashes, target_hashes) if self.reordering_type.has_targets else source_hashes
        return self._scores.of_extras[find_rows(self._scores.extras_by_key, keys)]

    def _score_forced_pairs(self, phrase_index: PhraseIndex, forced: ForcedPairs) -> np.ndarray:
        """Return the scores of the forced pairs, or 0 for a pair that the reordering table lacks."""
        target_hashes = hash_phrases(forced.targets)
        values = self._get_extra_scores(forced.source_hashes, target_hashes)
        entries = phrase_index.find_entries(
            forced.source_hashes, target_hashes if self.reordering_type.has_targets else None
        )
        values[entries != MISSING] = self._scores.of_rows[entries[entries != MISSING]]
        return values

    def add_weighted_scores(self, totals: np.ndarray, pair_values: np.ndarray, weights: Sequence[float]) -> None:
        """Add each pair's weighted score for each neighbor and orientation to an array, in place.

        Args:
            totals: float32 [pairs, neighbors, orientations].
            pair_values: The result of `score_pairs`.
            weights: This feature's weights.
        """
        _add_weighted_scores(totals, pair_values, np.array(weights, np.float32), self._columns)

    @override
    def score_derivations(self, derivations: Derivations, pair_values: np.ndarray) -> np.ndarray:
        orientations = _compute_orientations(
            derivations.starts, derivations.ends, derivations.offsets, self.reordering_type.is_hierarchical
        )
        return _sum_orientation_scores(
            pair_values, self._columns, orientations, derivations.pair_indices, derivations.offsets
        )


@kernel
def _add_weighted_scores(totals: np.ndarray, scores: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> None:
    for pair in range(len(totals)):
        for neighbor in range(N_NEIGHBORS):
            for orientation in range(N_ORIENTATIONS):
                column = columns[neighbor, orientation]
                if column != _NO_COLUMN:
                    totals[pair, neighbor, orientation] += weights[column] * scores[pair, column]


@kernel
def _compute_orientations(
    starts: np.ndarray, ends: np.ndarray, offsets: np.ndarray, is_hierarchical: bool
) -> np.ndarray:
    """Return the orientation of each step to the preceding step, as int64 [steps, neighbors].

    Column `PREVIOUS` selects the step's own backward score, and column `NEXT` the preceding step's forward score.
    """
    orientations = np.empty((len(starts), N_NEIGHBORS), np.int64)
    max_tokens = ends.max() if len(ends) else 0
    blocks = np.zeros(max_tokens + 1, BLOCK)
    is_uncovered = np.empty(max_tokens + 1, np.bool_)
    for derivation in range(len(offsets) - 1):
        is_uncovered[:] = True
        last_start = last_end = 0
        top = _EMPTY_STACK
        for step in range(offsets[derivation], offsets[derivation + 1]):
            start = starts[step]
            end = ends[step]
            if is_hierarchical:
                orientations[step, PREVIOUS] = get_orientation(blocks[top]["start"], blocks[top]["end"], start, end)
                orientations[step, NEXT] = predict_next_orientation(
                    last_end, start, is_uncovered[last_start - 1], is_uncovered[last_end]
                )
                push_block(blocks, top + 1, top, start, end)
                top += 1
                is_uncovered[start:end] = False
            else:
                orientations[step, PREVIOUS] = orientations[step, NEXT] = get_orientation(
                    last_start, last_end, start, end
                )
            last_start = start
            last_end = end
    return orientations


@kernel
def _sum_orientation_scores(
    scores: np.ndarray, columns: np.ndarray, orientations: np.ndarray, pair_indices: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Sum the `scores` that `orientations` select over each derivation, as float64 [derivations, scores]."""
    values = np.zeros((len(offsets) - 1, scores.shape[1]))
    for derivation in range(len(values)):
        for step in range(offsets[derivation], offsets[derivation + 1]):
            backward_column = columns[PREVIOUS, orientations[step, PREVIOUS]]
            if backward_column != _NO_COLUMN:
                values[derivation, backward_column] += scores[pair_indices[step], backward_column]
            forward_column = columns[NEXT, orientations[step, NEXT]]
            if forward_column != _NO_COLUMN and step > offsets[derivation]:
                values[derivation, forward_column] += scores[pair_indices[step - 1], forward_column]
    return values


def _read_scores(path: Path, reordering_type: ReorderingType, phrase_index: PhraseIndex) -> _ReorderingArrays:
    """Read a reordering table, and arrange its scores in the order of the entries of `phrase_index`."""
    keys = phrase_index.compute_pair_hashes() if reordering_type.has_targets else phrase_index.compute_source_hashes()
    entries_by_key = build_index(keys)
    entry_scores = np.zeros((len(keys), reordering_type.n_scores), np.float32)
    extra_keys = [np.empty(0, np.uint64)]
    extra_scores = []
    for block in read_entries(path, phrase_index.source_filter, reordering_type.has_targets):
        block_keys = block.source.compute_hashes()
        if reordering_type.has_targets:
            block_keys = hash_pairs(block_keys, block.target.compute_hashes())
        scores = compute_floored_log(block.parse_scores(reordering_type.n_scores))
        entries = find_rows(entries_by_key, block_keys)
        is_in_table = entries != MISSING
        entry_scores[entries[is_in_table]] = scores[is_in_table]
        extra_keys.append(block_keys[~is_in_table])
        extra_scores.append(scores[~is_in_table])

    # A key repeats if a pair is in two phrase tables, or if the model conditions only on the source phrase.
    first_entries = find_rows(entries_by_key, keys)
    duplicates = np.flatnonzero(first_entries != np.arange(len(keys)))
    entry_scores[duplicates] = entry_scores[first_entries[duplicates]]
    extra_scores.append(np.zeros((1, reordering_type.n_scores), np.float32))
    return _ReorderingArrays(entry_scores, build_index(np.concatenate(extra_keys)), np.vstack(extra_scores))
