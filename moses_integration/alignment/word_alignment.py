"""Word alignments and their file format: one line of ``source-target`` points for each sentence pair."""

from dataclasses import dataclass

import numpy as np

from moses_integration.runtime.io import StrPath, read_blocks, validate_parallel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes, slice_rows, take_rows
from moses_integration.runtime.string_array import StringArray, format_phrases, join_lines
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus

MAX_ALIGNED_TOKENS = 1_000
"""The maximum length of a sentence that can be word-aligned."""

_MAX_POINT_CHARACTERS = 11  # so that both positions fit int32


@dataclass(frozen=True)
class WordAlignment:
    """The word alignment of a parallel corpus.

    Attributes:
        points: int16 [points, (source, target)], the 0-based positions in each sentence. The points of a sentence
            pair are sorted by target position, and then by source position.
        offsets: int64 [sentences + 1]. Sentence pair k has the points ``offsets[k]:offsets[k + 1]``.
    """

    points: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_points(cls, sentence_indexes: np.ndarray, points: np.ndarray, n_sentences: int) -> WordAlignment:
        """Build an alignment from points in any order.

        Args:
            sentence_indexes: The sentence pair of each point.
            points: [points, (source, target)].
            n_sentences: The number of sentence pairs.

        Returns:
            The alignment, sorted and without duplicate points.
        """
        base = MAX_ALIGNED_TOKENS  # a point's sort key has the digits (sentence, target, source) in this base
        keys = np.sort((sentence_indexes.astype(np.int64) * base + points[:, 1]) * base + points[:, 0])
        keys = keys[np.diff(keys, prepend=-1) > 0]
        source_positions = keys % base
        target_positions = keys // base % base
        point_counts = np.bincount(keys // base**2, minlength=n_sentences)
        return cls(
            np.column_stack([source_positions, target_positions]).astype(np.int16), compute_offsets(point_counts)
        )

    @classmethod
    def create_empty(cls) -> WordAlignment:
        """Return the alignment of a corpus without sentences."""
        return cls(np.empty((0, 2), np.int16), compute_offsets([]))

    @classmethod
    def read(
        cls, path: StrPath, source_lengths: np.ndarray, target_lengths: np.ndarray, *, allow_empty: bool = False
    ) -> WordAlignment:
        """Read an alignment file, and validate it against the corpus.

        Args:
            path: The file.
            source_lengths: The length of each source sentence. A length of -1 skips the line, which gets no points.
            target_lengths: The same for the target sentences.
            allow_empty: Whether to accept a file without any point.

        Returns:
            The alignment.

        Raises:
            ValidationError: The line count differs from the corpus, a point is malformed or out of range, or the
                file has no points.
        """
        lengths = np.column_stack([source_lengths, target_lengths])
        shards = [cls.create_empty()]
        parse_error = None
        line_count = 0
        for first_line, block in read_blocks(path):
            lines = Corpus.from_columns([StringArray.from_lines(block)])
            line_count += len(lines)
            if line_count <= len(lengths) and not parse_error:
                try:
                    shards.append(parse_alignment_lines(lines, lengths[first_line - 1 : line_count], path, first_line))
                except ValueError as error:  # a missing line may be the cause, so the line count is validated first
                    parse_error = error
        validate_parallel(("the corpus", len(lengths)), (path, line_count))
        if parse_error:
            raise parse_error
        points = np.vstack([shard.points for shard in shards])
        if not len(points) and (lengths > 0).all(axis=1).any() and not allow_empty:
            raise ValidationError(f"{path} contains no alignment points")
        return cls(points, compute_offsets(np.concatenate([np.diff(shard.offsets) for shard in shards])))

    def __getitem__(self, rows: slice) -> WordAlignment:
        """Return the alignment of the consecutive sentence pairs `rows`."""
        return WordAlignment(*slice_rows(self.points, self.offsets, rows))

    def __len__(self) -> int:
        """Return the number of sentence pairs."""
        return len(self.offsets) - 1

    def select(self, rows: np.ndarray) -> WordAlignment:
        """Return the alignment of the sentence pairs with the indexes `rows`, in that order."""
        return WordAlignment(*take_rows(self.points, self.offsets, rows))

    def union(self, other: WordAlignment) -> WordAlignment:
        """Return the points that are in this alignment or in `other`, an alignment of the same corpus."""
        sentence_indexes = np.append(compute_row_indexes(self.offsets), compute_row_indexes(other.offsets))
        return WordAlignment.from_points(sentence_indexes, np.vstack([self.points, other.points]), len(self))

    def swap_sides(self) -> WordAlignment:
        """Return the alignment with source and target exchanged."""
        return WordAlignment.from_points(compute_row_indexes(self.offsets), self.points[:, ::-1], len(self))

    def get_corpus_positions(self, source: Corpus, target: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each point's token in the ids of `source`, and in the ids of `target`."""
        return self.get_side_positions(source, 0), self.get_side_positions(target, 1)

    def get_side_positions(self, corpus: Corpus, side: int) -> np.ndarray:
        """Return the index of each point's token in the ids of `corpus`, whose `side` is 0 (source) or 1 (target)."""
        return corpus.offsets[compute_row_indexes(self.offsets)] + self.points[:, side]

    def format_lines(self) -> StringArray:
        """Return the points of each sentence pair as a line such as ``0-0 2-1``."""
        # Each distinct point is formatted once, as a word of a vocabulary.
        size = int(self.points.max(initial=0)) + 1
        cells = self.points[:, 0].astype(np.int32) * size + self.points[:, 1]
        is_used = np.zeros(size * size, bool)
        is_used[cells] = True
        vocabulary = StringArray.from_strings(
            f"{cell // size}-{cell % size}" for cell in np.flatnonzero(is_used).tolist()
        )
        ids_by_cell = np.cumsum(is_used, dtype=np.int32) - 1
        return format_phrases(vocabulary, ids_by_cell[cells], self.offsets[:-1], self.offsets[1:])

    def to_bytes(self) -> bytes:
        """Return the content of the alignment file."""
        return join_lines(self.format_lines())


def parse_alignment_lines(lines: Corpus, lengths: np.ndarray, path: StrPath, first_line: int) -> WordAlignment:
    """Parse lines such as ``0-0 2-1``.

    Args:
        lines: The lines, each of whose tokens is a point.
        lengths: The sentence lengths, [lines, (source, target)]. A length of -1 skips the line.
        path: The file, for error messages.
        first_line: The line number of the first line, for error messages.

    Returns:
        The alignment.

    Raises:
        ValidationError: A point is malformed or out of range.
    """
    is_included = np.repeat((lengths >= 0).all(axis=1), lines.lengths)
    ids = lines.ids[is_included]
    sentence_indexes = compute_row_indexes(lines.offsets)[is_included]
    points = np.array([_parse_point(token) for token in lines.words], np.int32).reshape(-1, 2).take(ids, axis=0)
    limits = np.minimum(lengths, MAX_ALIGNED_TOKENS).astype(np.int32).take(sentence_indexes, axis=0)
    is_invalid = (points < 0) | (points >= limits)
    if not is_invalid.any():
        return WordAlignment.from_points(sentence_indexes, points, len(lines))
    index = is_invalid.any(axis=1).argmax()
    location = f"{path}, line {first_line + sentence_indexes[index]}: {lines.words[ids[index]][:40]!r}"
    if points[index, 0] < 0:
        raise ValidationError(f"{location} is not an alignment point; expected two positions, as in 0-1")
    is_swapped = (points[:, ::-1] < limits).all()
    suggestion = "the alignment fits the other direction" if is_swapped else "positions count from 0, source first"
    raise ValidationError(
        f"{location} is out of range for a sentence pair of {limits[index, 0]} and {limits[index, 1]} tokens; "
        f"{suggestion}"
    )


def _parse_point(token: str) -> tuple[int, int]:
    """Return the source and the target position, or (-1, -1) if `token` is malformed."""
    source, _, target = token.partition("-")
    if source.isdecimal() and target.isdecimal() and len(token) <= _MAX_POINT_CHARACTERS:
        return int(source), int(target)
    return -1, -1
