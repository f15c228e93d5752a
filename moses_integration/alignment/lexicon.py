"""Lexical translation probabilities: Moses' ``lex.f2e`` and ``lex.e2f`` (Koehn, Och and Marcu 2003).

>>> source, target = Corpus.from_sentences([["the"], ["the"]]), Corpus.from_sentences([["el"], ["a", "la"]])
>>> alignment = WordAlignment.from_points(np.array([0, 1]), np.array([(0, 0), (0, 1)]), n_sentences=2)
>>> print(Lexicon.estimate(source, target, alignment).to_bytes(FORWARD).decode(), end="")
a NULL 1.0000000
el the 0.5000000
la the 0.5000000
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.float_format import parse_numbers
from moses_integration.runtime.hashing import MISSING, build_bloom_filter, build_index, find_row, may_contain
from moses_integration.runtime.io import StrPath, read_bytes
from moses_integration.runtime.jit import inline_kernel, jitable
from moses_integration.runtime.string_array import StringArray, join_lines
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus, WordIds
from moses_integration.text.escapes import escape, unescape

NULL = -1
"""The id of the NULL word, to which unaligned words are aligned."""

LEXICON_SUFFIXES = ("f2e", "e2f")
FORWARD, BACKWARD = range(2)
"""The directions p(target | source) and p(source | target): indexes of probabilities and of `LEXICON_SUFFIXES`."""

_SHARD_SIZE = 50_000  # sentence pairs
_DECIMALS = 7
_ID_BITS = 32  # a word pair's key has the source id + 1 in its high half, and the target id + 1 in its low half
_LITERAL_NULL = "&#78;ULL"  # the token "NULL", which Moses would read as the NULL word


class LexiconTable(NamedTuple):
    """A lexicon in the word ids of a corpus, for compiled code.

    Attributes:
        hash_index: A hash index from the key of a word pair to its row of `probabilities`.
        bloom_filter: A Bloom filter of the same keys.
        probabilities: float64 [word pairs + 1, directions]. The last row is NaN, and `MISSING` selects it.
    """

    hash_index: np.ndarray
    bloom_filter: np.ndarray
    probabilities: np.ndarray


@inline_kernel
def find_lexicon_row(table: LexiconTable, source_id: int, target_id: int) -> int:
    """Return the row of the word pair (`source_id`, `target_id`) in the probabilities of `table`, or `MISSING`."""
    return find_row(table.hash_index, np.uint64(_pack_keys(source_id, target_id)))


@jitable
def find_lexicon_rows(table: LexiconTable, source_ids: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
    """Look up every combination of a source and a target word. This is optimised for mostly missing pairs.

    Args:
        table: The lexicon.
        source_ids: The source words.
        target_ids: The target words.

    Returns:
        int64 [source words, target words], the result of `find_lexicon_row` for each pair.
    """
    keys = np.empty(len(source_ids) * len(target_ids), np.uint64)
    for i in range(len(source_ids)):
        for j in range(len(target_ids)):
            keys[np.uint64(i * len(target_ids) + j)] = _pack_keys(source_ids[i], target_ids[j])
    # Each step is a separate loop, so that the CPU overlaps its memory accesses.
    is_candidate = np.empty(len(keys), np.bool_)
    for k in range(len(keys)):
        is_candidate[k] = may_contain(table.bloom_filter, keys[k])
    candidates = np.empty(len(keys), np.uint64)
    candidate_count = 0
    for k in range(len(keys)):  # an index is overwritten unless it is a candidate, which avoids a branch
        candidates[np.uint64(candidate_count)] = k
        candidate_count += is_candidate[k]
    rows = np.full(len(keys), MISSING)
    for k in range(candidate_count):
        rows[candidates[k]] = find_row(table.hash_index, keys[candidates[k]])
    return rows.reshape(len(source_ids), len(target_ids))


@inline_kernel
def _pack_keys(source_ids: Any, target_ids: Any) -> Any:
    """Return the int64 key of two word ids, or the keys of two arrays of them."""
    return (np.int64(source_ids) + 1) << _ID_BITS | (np.int64(target_ids) + 1)


def _unpack_keys(keys: np.ndarray) -> np.ndarray:
    """Return the word ids of `keys`, [keys, (source, target)]."""
    return np.column_stack([keys >> _ID_BITS, keys & ((1 << _ID_BITS) - 1)]) - 1


def _count_word_pairs(source: Corpus, target: Corpus, alignment: WordAlignment) -> np.ndarray:
    """Return the distinct aligned word pairs and their counts, int64 [(key, count), word pairs]."""
    source_positions, target_positions = alignment.get_corpus_positions(source, target)
    keys = [
        _pack_keys(source.ids[source_positions], target.ids[target_positions]),
        _pack_keys(np.delete(source.ids, source_positions), NULL),
        _pack_keys(NULL, np.delete(target.ids, target_positions)),
    ]
    return np.array(np.unique(np.concatenate(keys), return_counts=True))


@dataclass(frozen=True)
class Lexicon:
    """The lexical translation tables of both directions.

    Attributes:
        source_words: The source vocabulary.
        target_words: The target vocabulary.
        pairs: [word pairs, (source, target)], indexes into the vocabularies, or `NULL`.
        probabilities: [word pairs, directions]. NaN means that the pair is not in that direction's file.
    """

    source_words: Sequence[str]
    target_words: Sequence[str]
    pairs: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def estimate(
        cls, source: Corpus, target: Corpus, alignment: WordAlignment, sentence_weights: np.ndarray | None = None
    ) -> Lexicon:
        """Estimate the probabilities by relative frequency.

        Args:
            source: The source side of the corpus.
            target: The target side.
            alignment: Their word alignment. An unaligned word counts as aligned to `NULL`.
            sentence_weights: The factor of each sentence pair's counts, or None for 1. Each run of equal weights is
                counted separately.

        Returns:
            The lexicon, rounded to the 7 decimals of the files.
        """
        weights = np.ones(len(alignment)) if sentence_weights is None else sentence_weights
        starts = np.union1d(np.arange(0, len(alignment), _SHARD_SIZE), np.flatnonzero(np.diff(weights)) + 1)
        shards = [
            _count_word_pairs(source[start:end], target[start:end], alignment[start:end])
            for start, end in pairwise([*starts.tolist(), len(alignment)])
        ]
        keys, shard_counts = np.hstack([np.empty((2, 0), np.int64), *shards])
        distinct_keys, rows = np.unique(keys, return_inverse=True)
        counts = np.bincount(rows, shard_counts * np.repeat(weights[starts], [shard.shape[1] for shard in shards]))
        pairs = _unpack_keys(distinct_keys)
        probabilities = np.empty((len(pairs), 2))
        for direction, given_side in ((FORWARD, 0), (BACKWARD, 1)):
            given_ids = pairs[:, given_side] - NULL
            probabilities[:, direction] = counts / np.bincount(given_ids, counts)[given_ids]
        if sentence_weights is not None:  # a small weight must not be rounded to a probability of 0
            probabilities = np.maximum(probabilities, 10.0**-_DECIMALS)
        return cls(source.words, target.words, pairs, _round_probabilities(probabilities))

    @classmethod
    def read(cls, prefix: StrPath) -> Lexicon:
        """Read the files of both directions.

        Args:
            prefix: The path of the files without ``.f2e`` and ``.e2f``.

        Returns:
            The lexicon.

        Raises:
            ValidationError: A file is empty, or has a malformed line.
        """
        source_vocabulary = WordIds()
        target_vocabulary = WordIds()
        for vocabulary in (source_vocabulary, target_vocabulary):
            vocabulary.encode([""])  # NULL gets the first id
        files = find_lexicon_files(prefix)
        forward = _read_entries(files[FORWARD], target_vocabulary, given_vocabulary=source_vocabulary)
        backward = _read_entries(files[BACKWARD], source_vocabulary, given_vocabulary=target_vocabulary)
        forward_keys = _pack_keys(forward.given_ids, forward.generated_ids)
        backward_keys = _pack_keys(backward.generated_ids, backward.given_ids)
        distinct_keys, rows = np.unique(np.append(forward_keys, backward_keys), return_inverse=True)
        probabilities = np.full((len(distinct_keys), 2), np.nan)
        probabilities[rows[: len(forward_keys)], FORWARD] = forward.probabilities
        probabilities[rows[len(forward_keys) :], BACKWARD] = backward.probabilities
        return cls(list(source_vocabulary)[1:], list(target_vocabulary)[1:], _unpack_keys(distinct_keys), probabilities)

    def to_bytes(self, direction: int) -> bytes:
        """Return the content of the file for `direction`, which is `FORWARD` or `BACKWARD`."""
        is_present = ~np.isnan(self.probabilities[:, direction])
        word_columns = [
            StringArray.from_strings([*map(_format_word, vocabulary), "NULL"])[ids]
            for vocabulary, ids in zip((self.source_words, self.target_words), self.pairs[is_present].T, strict=True)
        ]
        values, indexes = np.unique(self.probabilities[is_present, direction], return_inverse=True)
        probability_column = StringArray.from_strings(f"{value:.{_DECIMALS}f}" for value in values.tolist())[indexes]
        return join_lines(word_columns[1 - direction], b" ", word_columns[direction], b" ", probability_column)

    def count_entries_by_word(self) -> list[dict[str, int]]:
        """Return the number of entries of each source word, and of each target word, as a proxy for its frequency."""
        return [
            Corpus(vocabulary, ids[ids != NULL], np.zeros(1, np.int64)).count_words()
            for vocabulary, ids in zip((self.source_words, self.target_words), self.pairs.T, strict=True)
        ]

    def build_table(self, source: Corpus, target: Corpus) -> LexiconTable:
        """Index the entries whose words are in the vocabularies of `source` and `target`, by those word ids."""
        missing_id = NULL - 1
        corpus_ids = []
        for corpus, vocabulary, ids in zip(
            (source, target), (self.source_words, self.target_words), self.pairs.T, strict=True
        ):
            ids_by_word = {word: k for k, word in enumerate(corpus.words)}
            corpus_ids.append(np.array([*(ids_by_word.get(word, missing_id) for word in vocabulary), NULL])[ids])
        is_in_corpus = (corpus_ids[0] != missing_id) & (corpus_ids[1] != missing_id)
        keys = _pack_keys(corpus_ids[0][is_in_corpus], corpus_ids[1][is_in_corpus]).view(np.uint64)
        return LexiconTable(
            build_index(keys), build_bloom_filter(keys), np.vstack([self.probabilities[is_in_corpus], [np.nan, np.nan]])
        )


def find_lexicon_files(prefix: StrPath | None) -> list[str]:
    """Return the paths of the two lexicon files with `prefix`, which may be compressed, or no paths for None."""
    names = [f"{prefix}.{suffix}" for suffix in LEXICON_SUFFIXES if prefix]
    return [
        next((name + extension for extension in ("", ".gz", ".xz") if Path(name + extension).exists()), name)
        for name in names
    ]


def _format_word(word: str) -> str:
    return _LITERAL_NULL if word == "NULL" else escape(word)


def _parse_word(token: str) -> str:
    """Invert `_format_word`. The NULL word becomes the empty string."""
    return "" if token == "NULL" else "NULL" if token == _LITERAL_NULL else unescape(token)


def _round_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Round as the files do. `np.round` is not exact, so each distinct value goes through Python's `round`."""
    values, indexes = np.unique(probabilities, return_inverse=True)
    rounded = np.array([round(value, _DECIMALS) for value in values.tolist()])
    return rounded[indexes].reshape(probabilities.shape)


class _LexiconEntries(NamedTuple):
    """The lines of one lexicon file: two word ids, and p(generated | given)."""

    generated_ids: np.ndarray
    given_ids: np.ndarray
    probabilities: np.ndarray


def _read_entries(path: str, generated_vocabulary: WordIds, given_vocabulary: WordIds) -> _LexiconEntries:
    """Read one lexicon file, and add its words to the two vocabularies, in which NULL has the id 0."""
    tokens, offsets = StringArray.from_lines(read_bytes(path)).split_tokens()
    token_counts = np.diff(offsets)
    is_entry = token_counts == 3
    starts = offsets[:-1][is_entry]
    probabilities = parse_numbers(tokens[starts + 2])
    is_invalid = token_counts > 0
    is_invalid[is_entry] = ~((probabilities >= 0) & (probabilities <= 1))
    if is_invalid.any():
        raise ValidationError(f"{path}, line {is_invalid.argmax() + 1}: expected two words and a probability")
    if not len(probabilities):
        raise ValidationError(f"{path} is empty")
    generated_ids = generated_vocabulary.encode_tokens(tokens[starts], _parse_word) + NULL
    given_ids = given_vocabulary.encode_tokens(tokens[starts + 1], _parse_word) + NULL
    return _LexiconEntries(generated_ids, given_ids, probabilities)
