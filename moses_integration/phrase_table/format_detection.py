"""Detecting the format of an existing phrase table, and recovering the counts behind its scores.

Tables differ in their optional fields, their escaping and their smoothing, and entries that are added to one must
match it. A binarised table cannot be read, so this module also locates the text table from which one was built.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.config.paths import find_existing_file
from moses_integration.config.reader import BINARY_TABLES, LEXICAL_REORDERING, TEXT_TABLE, FeatureFunction, MosesConfig
from moses_integration.phrase_table.phrase_pairs import (
    N_COUNTS,
    N_STANDARD_SCORES,
    PAIR_COUNT,
    PROBABILITY_SCORES,
    SOURCE_COUNT,
)
from moses_integration.phrase_table.reader import (
    ALIGNMENT_FIELD,
    COUNTS_FIELD,
    SCORES_FIELD,
    EntryBlock,
    is_binarized,
    is_text_table,
    read_entries,
)
from moses_integration.phrase_table.scoring import FieldLayout, compute_count_of_counts
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.jit import map_in_threads
from moses_integration.runtime.string_array import StringArray, join_lines
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.escapes import escape, unescape

_DIRECT_PROBABILITY = PROBABILITY_SCORES[1]  # p(e|f)
_RELATIVE_TOLERANCE = 2e-3  # some tools write only four significant digits
_BINARY_SUFFIX = re.compile(r"\.(minphr|minlexr|bin|binary|compact|ondisk|probing)$", re.IGNORECASE)
_TEXT_SUFFIXES = ("", ".gz", ".bz2", ".xz")
_TEXT_TABLE_ARGUMENTS = {"num-features", "input-factor", "output-factor", "table-limit", "tuneable"}


@dataclass(frozen=True)
class TableFormat:
    """The format and the vocabulary of an existing phrase table.

    Attributes:
        path: The table file.
        layout: The optional fields that its entries have.
        escaped: Whether its words use all of Moses' escapes.
        word_counts: The frequency of each unescaped source word and target word over all entries.
        extra_scores: The scores of a new entry after the four standard ones: a column's value if it is constant, or 1.
        count_error: Why the probabilities cannot be re-estimated from counts, or None if they can.
        discount_factors: If the probabilities are smoothed relative frequencies, the mean factors for
            `apply_discounts`.
        max_source_length: The number of words in the longest source phrase.
    """

    path: StrPath
    layout: FieldLayout
    escaped: bool
    word_counts: tuple[Counter[str], Counter[str]]
    extra_scores: tuple[float, ...]
    count_error: str | None
    discount_factors: tuple[float, ...] | None
    max_source_length: int

    @property
    def n_scores(self) -> int:
        """The number of scores in each entry."""
        return N_STANDARD_SCORES + len(self.extra_scores)


class _BlockSummary(NamedTuple):
    """The properties of one block of entries.

    Attributes:
        token_counts: The frequency of each source token and each target token.
        max_source_length: The number of words in the longest source phrase.
        is_constant_score: Whether each extra score always equals that of the table's first entry, bool [extra scores].
        count_summary: How the probabilities relate to the counts.
    """

    token_counts: list[Counter[str]]
    max_source_length: int
    is_constant_score: np.ndarray
    count_summary: _CountSummary


class _CountSummary(NamedTuple):
    """How the probabilities of some entries relate to their counts.

    Attributes:
        error: Why the probabilities cannot be re-estimated from the counts, or None.
        is_smoothed: Whether any count is discounted.
        histograms: [2, bins]: the count of counts, and the sum of the entries' discount factors in each of its bins.
    """

    error: str | None
    is_smoothed: bool
    histograms: np.ndarray

    def merge_with(self, other: _CountSummary) -> _CountSummary:
        """Combine this summary with that of the next block, `other`, keeping the first error."""
        error = self.error or other.error
        return _CountSummary(error, self.is_smoothed or other.is_smoothed, self.histograms + other.histograms)

    @property
    def discount_factors(self) -> tuple[float, ...] | None:
        """The mean factor of each bin. An empty bin takes a lower bin's factor, and the last is not discounted."""
        if self.error or not self.is_smoothed:
            return None
        entry_counts, factor_sums = self.histograms
        factors = np.maximum.accumulate(factor_sums / np.maximum(entry_counts, 1))
        factors[-1] = 1
        return tuple(np.where(factors > 0, factors, factors[factors > 0][0]).tolist())


def detect_table_format(path: StrPath, threads: int = 1, first_block_only: bool = False) -> TableFormat:
    """Scan a phrase table. Its first entry determines the fields and the number of scores that all must have.

    Args:
        path: A text phrase table.
        threads: The number of threads.
        first_block_only: Whether to stop after the first block of entries.

    Returns:
        The table's format.

    Raises:
        ValidationError: The table is empty, malformed or of an unsupported type.
    """
    if not (first_block := next(read_entries(path), None)):
        raise ValidationError(f"{path} holds no phrase pairs")
    n_scores = first_block.count_field_tokens(SCORES_FIELD)
    if n_scores < N_STANDARD_SCORES:
        first_block.raise_error(0, "expected at least Moses' four scores")
    layout = _detect_layout(first_block)
    first_extra_scores = first_block[:1].parse_scores(n_scores)[0, N_STANDARD_SCORES:]

    def summarize_block(entries: EntryBlock) -> _BlockSummary:
        scores = entries.parse_scores(n_scores)
        source_tokens, offsets = entries.source.split_tokens()
        target_tokens, _ = entries.target.split_tokens()
        return _BlockSummary(
            token_counts=[_count_tokens(source_tokens), _count_tokens(target_tokens)],
            max_source_length=int(np.diff(offsets).max()),
            is_constant_score=(scores[:, N_STANDARD_SCORES:] == first_extra_scores).all(axis=0),
            count_summary=_summarize_counts(entries, scores, layout),
        )

    source_counts: Counter[str] = Counter()
    target_counts: Counter[str] = Counter()
    is_constant_score = np.ones(len(first_extra_scores), bool)
    count_summary = _CountSummary(None, False, np.zeros((2, 1)))
    max_source_length = 0
    for summary in map_in_threads(summarize_block, [first_block] if first_block_only else read_entries(path), threads):
        source_counts.update(summary.token_counts[0])
        target_counts.update(summary.token_counts[1])
        is_constant_score &= summary.is_constant_score
        count_summary = count_summary.merge_with(summary.count_summary)
        max_source_length = max(max_source_length, summary.max_source_length)
    return TableFormat(
        path=path,
        layout=layout,
        escaped=_is_escaped(" ".join([*source_counts, *target_counts])),
        word_counts=(_unescape_keys(source_counts), _unescape_keys(target_counts)),
        extra_scores=tuple(np.where(is_constant_score, first_extra_scores, 1.0).tolist()),
        count_error=count_summary.error,
        discount_factors=count_summary.discount_factors,
        max_source_length=max_source_length,
    )


def _detect_layout(entries: EntryBlock) -> FieldLayout:
    """Return the layout of a table that begins with `entries`."""
    n_counts = entries.count_field_tokens(COUNTS_FIELD)
    if n_counts not in (0, 2, 3):
        entries.raise_error(0, "expected two or three counts")
    has_alignment = bool(n_counts or entries.fields[ALIGNMENT_FIELD].lengths.any())
    layout = FieldLayout(has_alignment=has_alignment, n_counts=n_counts)
    n_trailing_fields = get_trailing_fields(entries[:1], layout).to_strings()[0].count("|||")
    return replace(layout, suffix=b" |||" * n_trailing_fields)


def _unescape_keys(token_counts: Counter[str]) -> Counter[str]:
    word_counts: Counter[str] = Counter()
    for token, count in token_counts.items():
        word_counts[unescape(token)] += count
    return word_counts


def uses_escapes(path: StrPath) -> bool:
    """Detect quickly whether a table uses Moses' escapes.

    Only the first block is read. That suffices for a sorted table, in which quotation marks come first.

    Args:
        path: A text phrase table.

    Returns:
        Whether its quotation marks are mostly escaped; True if it has none.
    """
    entries = next(read_entries(path), None)
    return entries is None or _is_escaped(join_lines(entries.source, b" ", entries.target).decode())


def _is_escaped(text: str) -> bool:
    """Return whether the quotation marks in `text` are mostly escaped. If it has none, assume Moses' default."""
    return len(re.findall("['\"]", text)) <= text.count(escape("'")) + text.count(escape('"'))


def _count_tokens(tokens: StringArray) -> Counter[str]:
    ids, vocabulary = tokens.factorize()
    return Counter(dict(zip(vocabulary, np.bincount(ids).tolist(), strict=True)))


def get_trailing_fields(entries: EntryBlock, layout: FieldLayout) -> StringArray:
    """Return the text of each of `entries` after the last field of `layout`, including the separator."""
    last_index = COUNTS_FIELD if layout.n_counts else ALIGNMENT_FIELD if layout.has_alignment else SCORES_FIELD
    return StringArray(entries.lines.data, entries.fields[last_index].ends, entries.lines.ends)


def recover_counts(entries: EntryBlock, scores: np.ndarray, layout: FieldLayout) -> np.ndarray:
    """Return the counts of some entries. If the table stores only c(e) and c(f), derive c(f,e) from p(e|f).

    Args:
        entries: A block of phrase table entries.
        scores: Their parsed scores, [entries, scores].
        layout: The table's layout.

    Returns:
        [entries, (c(e), c(f), c(f,e))]. For a table without counts, all are 1, which only marks the pair as present.

    Raises:
        ValidationError: An entry's counts are malformed.
    """
    if layout.n_counts == 0:
        return np.ones((len(entries), N_COUNTS))
    counts = entries.parse_counts(layout.n_counts)
    if layout.n_counts == 2:
        joint_counts = scores[:, _DIRECT_PROBABILITY] * counts[:, SOURCE_COUNT]
        counts = np.column_stack([counts, round_near_integers(joint_counts, _RELATIVE_TOLERANCE * joint_counts)])
    counts[:, PAIR_COUNT] = np.maximum(counts[:, PAIR_COUNT], np.finfo(np.float32).tiny)
    return counts


def round_near_integers(values: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Remove the rounding error from counts that were derived from printed probabilities.

    Args:
        values: The derived counts.
        tolerance: The maximum absolute error of each value.

    Returns:
        `values`, each replaced by the nearest integer if that is within `tolerance`.
    """
    integers = np.rint(values)
    return np.where(np.abs(values - integers) <= tolerance, integers, values)


def _summarize_counts(entries: EntryBlock, scores: np.ndarray, layout: FieldLayout) -> _CountSummary:
    """Determine whether the probabilities of `entries` can be re-estimated from their counts.

    Smoothed probabilities can if c(f,e) is stored, and both directions discount it by the same factor.
    """
    if not layout.n_counts:
        return _CountSummary("it stores no counts", False, np.zeros((2, 1)))
    counts = recover_counts(entries, scores, layout)
    joint_counts = counts[:, PAIR_COUNT]
    inverse_factors, factors = (scores[:, PROBABILITY_SCORES] * counts[:, :PAIR_COUNT] / joint_counts[:, None]).T
    is_inconsistent = (np.abs(inverse_factors - factors) > 2 * _RELATIVE_TOLERANCE * factors) | (factors == 0)
    if layout.n_counts == 2 and (counts[:, :PAIR_COUNT] % 1 == 0).all():
        is_inconsistent |= joint_counts % 1 != 0
    error = f"the scores on line {entries.line_numbers[is_inconsistent.argmax()]} do not follow from its counts"
    histograms = [compute_count_of_counts(joint_counts), compute_count_of_counts(joint_counts, np.minimum(factors, 1))]
    is_smoothed = bool((np.abs(factors - 1) > 2 * _RELATIVE_TOLERANCE).any())
    return _CountSummary(error if is_inconsistent.any() else None, is_smoothed, np.array(histograms))


def is_binary_table(feature: FeatureFunction) -> bool:
    """Return whether `feature` reads a binarised phrase table or reordering table."""
    if feature.feature_type != LEXICAL_REORDERING or "path" not in feature.arguments:
        return feature.feature_type in BINARY_TABLES
    file = find_existing_file(Path(feature.arguments["path"]))
    return bool(file and is_binarized(file))


def substitute_text_tables(config: MosesConfig) -> MosesConfig:
    """Return `config` with each binarised table replaced by its text table, if `find_text_table` locates one."""
    return replace(config, features=[_substitute_text_table(config, feature) for feature in config.features])


def find_text_table(
    path: Path, extra_directory: Path | None = None, fallback_prefix: str | None = "phrase-table"
) -> Path | None:
    """Locate the text table from which a binarised table was built.

    Args:
        path: The binarised table. A text table of the same name, with or without the binary suffix, is preferred.
        extra_directory: A directory to search after that of `path`.
        fallback_prefix: If no name matches, accept a directory's only text table whose name has this prefix.

    Returns:
        The text table, or None if there is none.
    """
    directories = [path.parent, *filter(None, [extra_directory])]
    names = [f"{name}{suffix}" for name in (path.name, _BINARY_SUFFIX.sub("", path.name)) for suffix in _TEXT_SUFFIXES]
    matches = [directory / name for name in names for directory in directories if is_text_table(directory / name)]
    for directory in directories if fallback_prefix and not matches else ():
        tables = list(filter(is_text_table, directory.glob(f"{fallback_prefix}*")))
        matches += tables if len(tables) == 1 else []
    return matches[0] if matches else None


def _substitute_text_table(config: MosesConfig, feature: FeatureFunction) -> FeatureFunction:
    """Return the text equivalent of a binarised `feature` of `config`, or else `feature` itself."""
    if not is_binary_table(feature):
        return feature
    is_only_table = len(config.tables if feature.is_table else config.get_features(LEXICAL_REORDERING)) == 1
    prefix = "phrase-table" if feature.is_table else "reordering-table"
    path = Path(feature.arguments.get("path", ""))
    if not (text_path := find_text_table(path, Path(config.name).parent, prefix if is_only_table else None)):
        return feature
    if feature.is_table:
        arguments = {key: value for key, value in feature.arguments.items() if key in _TEXT_TABLE_ARGUMENTS}
        feature = replace(feature, feature_type=TEXT_TABLE, arguments=arguments)
    return feature.with_arguments({"path": text_path.absolute()})
