"""The `extract` command: the phrase pairs of a treebank's aligned nodes, in Moses' format or as a term list."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.hashing import factorize_keys, hash_pairs, hash_spans
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.string_array import join_columns
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from treephrase.defaults import PAIR_FORMATS, PairFormat, Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import (
    escape_spreadsheet_cell,
    is_stream,
    validate_outputs_are_not_inputs,
    write_blocks,
    write_lines,
)
from treephrase.text.pipeline import detokenize
from treephrase.treebank.compatibility import restore_surface_form
from treephrase.treebank.formats import ParallelTreebank, read_treebank
from treephrase.treebank.tree_pairs import NodePairLabels, read_labeled_treebank

_HEADER = (
    *("source", "target", "source_label", "target_label", "count", "p(target|source)", "p(source|target)"),
    *("pair", "source_example", "target_example"),
)
_DELIMITERS: dict[PairFormat, str] = {"tsv": "\t", "csv": ","}
_PREFERRED_EXAMPLE_LENGTH = 12  # in source words
_ROWS_PER_BLOCK = 10_000
_MAX_CACHED_SENTENCES = 1 << 17


class _DetokenizedText:
    """One side's sentences and phrases in surface form. A treebank records no language, so English rules apply."""

    def __init__(self, leaves: Corpus) -> None:
        self._tokens = leaves.map_words(restore_surface_form)
        self._detokenize_cached = lru_cache(_MAX_CACHED_SENTENCES)(self._detokenize_sentence)

    def get_sentence(self, index: int) -> str:
        return self._detokenize_cached(index)[0]

    def get_phrase(self, sentence_index: int, start: int, end: int) -> str:
        """Return a substring of the sentence, since only the context shows whether a quotation mark opens or closes."""
        text, offsets = self._detokenize_cached(sentence_index)
        return text[offsets[start] : offsets[end]].strip()

    def _detokenize_sentence(self, index: int) -> tuple[str, list[int]]:
        """Return the text, and the character offsets of its token boundaries, [tokens + 1]."""
        tokens = self._tokens.get_sentence(index)
        text = detokenize(tokens, "en")
        offsets = [0]
        for token in tokens:
            start = text.find(token, offsets[-1], offsets[-1] + len(token) + 1)
            offsets.append(start + len(token) if start >= 0 else offsets[-1])
        return text, offsets


class _TermList:
    """A bilingual term list, sorted by descending count and then by the product of the two translation probabilities.

    Phrase pairs that differ only in letter case are one term. A pair needs a letter on each side to be a term.

    Args:
        treebank: The treebank.
        labels: The labels of its node pairs.
        is_selected: bool [node pairs], those to count. The probabilities are estimated from all node pairs.
        min_count: The minimum count of a term.
    """

    def __init__(
        self, treebank: ParallelTreebank, labels: NodePairLabels, is_selected: np.ndarray, min_count: int
    ) -> None:
        self._treebank = treebank
        self._labels = labels
        node_pairs = treebank.node_pairs
        lowercase_hashes = [
            _hash_phrases(node_pairs, side, treebank.leaves[side].map_words(str.lower)) for side in Side
        ]
        term_ids, _ = factorize_keys(hash_pairs(*lowercase_hashes))
        joint_counts = np.bincount(term_ids)[term_ids]
        forward, backward = (joint_counts / _count_keys(hashes) for hashes in lowercase_hashes)  # p(e|f), p(f|e)

        for side in Side:
            is_selected = is_selected & _has_letter(node_pairs, side, treebank.leaves[side])
        indexes = np.flatnonzero(is_selected)
        counts = np.bincount(term_ids[indexes])
        indexes = indexes[counts[term_ids[indexes]] >= min_count]
        examples = indexes[self._select_examples(term_ids[indexes], indexes)]
        order = np.lexsort((examples, -forward[examples] * backward[examples], -counts[term_ids[examples]]))
        self._example_indexes = examples[order]
        self._counts = counts[term_ids[self._example_indexes]]
        self._probabilities = np.column_stack([forward[self._example_indexes], backward[self._example_indexes]])

    def __len__(self) -> int:
        return len(self._example_indexes)

    def _select_examples(self, term_ids: np.ndarray, indexes: np.ndarray) -> np.ndarray:
        """Select one of the node pairs `indexes` to represent each term, and return their positions in `indexes`.

        The criteria, in order: the most frequent cased form, where sentence-initial instances only break ties; the most
        frequent pair of labels; a sentence length close to `_PREFERRED_EXAMPLE_LENGTH`.
        """
        node_pairs = self._treebank.node_pairs[indexes]
        leaves = self._treebank.leaves
        form_ids, _ = factorize_keys(hash_pairs(*(_hash_phrases(node_pairs, side, leaves[side]) for side in Side)))
        is_non_initial = (node_pairs.spans[:, 0] > 0) & (node_pairs.spans[:, 2] > 0)
        non_initial_counts = np.bincount(form_ids, is_non_initial)[form_ids]
        label_pairs = self._labels.ids[indexes].view(np.uint64)[:, 0]
        label_counts = _count_keys(hash_pairs(form_ids.astype(np.uint64), label_pairs))
        length_penalties = np.abs(leaves[Side.SOURCE].lengths - _PREFERRED_EXAMPLE_LENGTH)[node_pairs.sentences]
        order = np.lexsort(
            (length_penalties, -label_counts, -np.bincount(form_ids)[form_ids], -non_initial_counts, term_ids)
        )
        return order[np.diff(term_ids[order], prepend=-1) > 0]

    def iter_blocks(self, delimiter: str) -> Iterator[bytes]:
        """Yield the header and then blocks of rows, in UTF-8, with `delimiter` between the cells."""
        texts = list(map(_DetokenizedText, self._treebank.leaves))
        yield delimiter.join(_HEADER).encode() + b"\n"
        for block in make_slices(len(self), _ROWS_PER_BLOCK):
            stream = io.StringIO()
            csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(self._iter_rows(block, *texts))
            yield stream.getvalue().encode()

    def _iter_rows(self, block: slice, source: _DetokenizedText, target: _DetokenizedText) -> Iterator[list[object]]:
        indexes = self._example_indexes[block]
        node_pairs = self._treebank.node_pairs[indexes]
        columns = node_pairs.sentences, node_pairs.spans, self._labels.ids[indexes], self._counts[block]
        rows = zip(*(column.tolist() for column in (*columns, self._probabilities[block])), strict=True)
        for sentence_index, spans, label_ids, count, probabilities in rows:
            phrases = source.get_phrase(sentence_index, *spans[:2]), target.get_phrase(sentence_index, *spans[2:])
            yield [
                *map(escape_spreadsheet_cell, (*phrases, *(self._labels.names[label_id] for label_id in label_ids))),
                count,
                *(f"{probability:.4g}" for probability in probabilities),
                sentence_index + 1,
                *(escape_spreadsheet_cell(text.get_sentence(sentence_index)) for text in (source, target)),
            ]


def _hash_phrases(node_pairs: PhraseInstances, side: Side, leaves: Corpus) -> np.ndarray:
    starts = node_pairs.get_start_offsets(side, leaves)
    return hash_spans(leaves.hash_tokens(), starts, starts + node_pairs.get_lengths(side))


def _count_keys(keys: np.ndarray) -> np.ndarray:
    """Return, for each element of `keys`, the number of elements that equal it."""
    key_ids, _ = factorize_keys(keys)
    return np.bincount(key_ids)[key_ids]


def _has_letter(node_pairs: PhraseInstances, side: Side, leaves: Corpus) -> np.ndarray:
    """Return bool [node pairs]: whether the phrase on `side` contains a letter."""
    word_has_letter = np.array([any(map(str.isalpha, restore_surface_form(word))) for word in leaves.words], bool)
    prefix_sums = np.append(0, np.cumsum(word_has_letter[leaves.ids]))
    starts = node_pairs.get_start_offsets(side, leaves)
    return prefix_sums[starts + node_pairs.get_lengths(side)] > prefix_sums[starts]


def extract(
    treebank: StrPath,
    output: StrPath,
    *,
    labels: str | Sequence[str] = (),
    min_count: int = 1,
    min_length: int = 1,
    max_length: int | None = None,
    strict: bool = False,
    format: PairFormat | None = None,
) -> int:
    """Write each aligned phrase pair of a treebank once.

    Args:
        treebank: The treebank file.
        output: The file to write.
        labels: Count only node pairs in which one node has one of these labels.
        min_count: Write only pairs that are aligned at least this often.
        min_length: The minimum number of words on each side.
        max_length: The maximum number of words on each side.
        strict: Whether to raise `min_length` to 2.
        format: ``moses`` for ``source ||| target ||| count``, or ``tsv`` or ``csv`` for a ranked term list. The
            default is ``tsv`` or ``csv`` if `output` has that suffix, and otherwise ``moses``.

    Returns:
        The number of pairs written.

    Raises:
        ValidationError: A parameter is out of range, or a label does not occur in the treebank.
    """
    suffixes = Path(str(output).lower()).suffixes
    format = format or next((name for name in _DELIMITERS if f".{name}" in suffixes), "moses")
    validate_choice("format", format, PAIR_FORMATS)
    length_limit = MAX_ALIGNED_TOKENS if max_length is None else max_length
    for name, value in (("max_length", length_limit), ("min_count", min_count)):
        if value < 1:
            raise ValidationError(f"`{name}` must be at least 1, got {value}")
    if not 1 <= min_length <= length_limit:
        raise ValidationError(f"`min_length` must be between 1 and {length_limit}, got {min_length}")
    lengths = range(max(min_length, 2 if strict else 1), length_limit + 1)
    validate_outputs_are_not_inputs([treebank], [output])
    if format == "moses" and not labels:
        content = read_treebank(treebank)
        return _write_phrase_pairs(output, content, _has_length_in(content, lengths), min_count)

    content, node_labels = read_labeled_treebank(treebank, [labels] if isinstance(labels, str) else labels)
    is_selected = node_labels.is_selected & _has_length_in(content, lengths)
    if format == "moses":
        return _write_phrase_pairs(output, content, is_selected, min_count)

    terms = _TermList(content, node_labels, is_selected, min_count)
    byte_order_mark = b"" if is_stream(output) else codecs.BOM_UTF8  # without it, Excel does not detect UTF-8
    write_blocks(output, chain([byte_order_mark], terms.iter_blocks(_DELIMITERS[format])))
    return len(terms)


def _has_length_in(treebank: ParallelTreebank, lengths: range) -> np.ndarray:
    """Return bool [node pairs]: whether the lengths of both phrases are in `lengths`."""
    node_pairs = treebank.node_pairs
    min_lengths = np.minimum(node_pairs.get_lengths(Side.SOURCE), node_pairs.get_lengths(Side.TARGET))
    return (min_lengths >= lengths.start) & (node_pairs.get_max_lengths() < lengths.stop)


def _write_phrase_pairs(output: StrPath, treebank: ParallelTreebank, is_selected: np.ndarray, min_count: int) -> int:
    """Write sorted lines of ``source ||| target ||| count``, and return their number."""
    node_pairs = treebank.node_pairs[is_selected]
    source, target = (
        node_pairs.format_phrases(side, leaves, leaves.format_vocabulary())
        for side, leaves in zip(Side, treebank.leaves, strict=True)
    )
    counts = Counter(join_columns(source, b" ||| ", target, b" ||| ").to_strings())
    pairs = sorted(pair for pair, count in counts.items() if count >= min_count)
    write_lines(output, (f"{pair}{counts[pair]}" for pair in pairs))
    return len(pairs)
