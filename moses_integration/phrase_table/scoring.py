"""Scoring phrase pairs from their counts, and formatting phrase table entries (Koehn, Och and Marcu 2003).

Here the first phrase source has a pair once and the second twice. Summed, c(e) is 4, c(f) is 10 and c(f,e) is 3:

>>> source, target, alignment = (StringArray.from_strings([text]) for text in ("vote", "voto", "0-0"))
>>> counts = np.array([[[2.0, 6.0, 1.0], [2.0, 4.0, 2.0]]])
>>> lexical_weights = np.array([[0.5, 0.25]])
>>> pairs = PhrasePairs(source, target, alignment, counts, lexical_weights, extra_scores=np.empty((1, 0)))
>>> def estimate_probabilities(mixture):
...     return compute_relative_frequencies(mix_counts(pairs.counts, mixture))
>>> scorer = PhraseScorer(PhraseScoring(), weights=(1.0, 1.0), shares=(0.5, 0.5))
>>> (lines,), _ = scorer.format_tables(pairs, estimate_probabilities, FieldLayout())
>>> lines.to_strings()
['vote ||| voto ||| 0.75 0.5 0.3 0.25 ||| 0-0 ||| 4 10 3 ||| |||']

As in Moses, c(f,e) may be smoothed by Good-Turing or Kneser-Ney discounting (Foster, Kuhn and Johnson 2006). Both use
the whole table's *count of counts*, in which n[k] is the number of pairs with the count k. If few pairs recur,
singletons are discounted heavily:

>>> counts = np.array([1.0] * 8 + [2.0, 20.0])
>>> smooth_good_turing(counts, compute_count_of_counts(counts))[-3:].round(2).tolist()
[0.27, 0.54, 20.0]
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from moses_integration.phrase_table.phrase_pairs import (
    BASE,
    N_COUNTS,
    PAIR_COUNT,
    PhrasePairs,
    TableStatistics,
    compute_max_lengths,
    split_base_counts,
)
from moses_integration.phrase_table.settings import PhraseScoring, SourcePruning
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.string_array import StringArray, join_columns, join_lines

Mixture = tuple[float, ...]
"""The factor of each phrase source's counts in one estimated table."""

Estimator = Callable[[Mixture], np.ndarray]
"""Returns p(f|e) and p(e|f) of each pair of a block, [pairs, 2], in the table of one mixture."""

FIELD_SEPARATOR = b" ||| "

_GOOD_TURING_LIMIT = 8  # higher counts are not discounted
_LAST_BIN = _GOOD_TURING_LIMIT + 2  # the limit's discount needs the next bin, and this one has all higher counts
_MIN_DISCOUNT_FACTOR = 0.01
_PSEUDO_COUNT = 0.1
_N_DISCOUNTS = 3  # Kneser-Ney has discounts for counts of 1, 2, and 3 or more
_MIN_DISCOUNTED_COUNT = 0.01


@dataclass(frozen=True)
class FieldLayout:
    """The optional fields of a phrase table entry. The defaults are those of current Moses.

    Attributes:
        has_alignment: Whether the phrase-internal alignment follows the scores.
        n_counts: How many of c(e), c(f) and c(f,e) follow the alignment: 0, 2 or 3.
        suffix: The separators of the empty fields at the end of a new entry.
    """

    has_alignment: bool = True
    n_counts: int = N_COUNTS
    suffix: bytes = b" ||| |||"


class TableText(NamedTuple):
    """A block of text to append to each table file.

    Attributes:
        phrase_tables: The next lines of each phrase table.
        reordering_tables: The next lines of each reordering table.
        provenance_table: The next lines of the list of added pairs; see `format_provenance_table`.
    """

    phrase_tables: Sequence[bytes] = ()
    reordering_tables: Sequence[bytes] = ()
    provenance_table: bytes = b""


class _Estimates(NamedTuple):
    """The probabilities, [pairs, (p(f|e), p(e|f))], and counts, [pairs, (c(e), c(f), c(f,e))], in one table."""

    probabilities: np.ndarray
    counts: np.ndarray


def mix_counts(counts: np.ndarray, mixture: Mixture) -> np.ndarray:
    """Sum the weighted counts of all phrase sources.

    Args:
        counts: [pairs, provenance, ...].
        mixture: The factor of each provenance.

    Returns:
        float64 [pairs, ...].
    """
    terms = [counts[:, provenance] * float(factor) for provenance, factor in enumerate(mixture) if factor]
    return reduce(np.add, terms) if terms else np.zeros_like(counts[:, BASE], np.float64)


def compute_relative_frequencies(counts: np.ndarray, numerators: np.ndarray | None = None) -> np.ndarray:
    """Estimate phrase translation probabilities, in single precision as in Moses.

    Args:
        counts: [pairs, (c(e), c(f), c(f,e))].
        numerators: Smoothed counts to use instead of c(f,e).

    Returns:
        float32 [pairs, (p(f|e), p(e|f))]. A probability is 0 if its denominator is.
    """
    joint_counts = (counts[:, PAIR_COUNT] if numerators is None else numerators).astype(np.float32)[:, None]
    totals = counts[:, :PAIR_COUNT].astype(np.float32)
    return np.divide(joint_counts, totals, out=np.zeros_like(totals), where=totals > 0)


@dataclass(frozen=True)
class PhraseScorer:
    """Combines the counts of any number of weighted phrase sources.

    Attributes:
        scoring: The method of combination, smoothing and pruning.
        weights: The factor of each source's counts.
        shares: The weight of each source's probabilities in an interpolation.
        prunings: The pruning of each source, or none if no source has one.
    """

    scoring: PhraseScoring
    weights: tuple[float, ...]
    shares: tuple[float, ...]
    prunings: tuple[SourcePruning | None, ...] = ()

    @cached_property
    def mixtures(self) -> list[Mixture]:
        """The mixture of each table whose probabilities are estimated, to be written or combined."""
        if self.scoring.combination == "counts":
            return [self.weights]
        per_source = list(map(tuple, np.diag(self.weights).tolist()))
        return [per_source[BASE], (0.0, *self.weights[1:])] if self.scoring.combination == "two-tables" else per_source

    def combine_counts(self, counts: np.ndarray) -> np.ndarray:
        """Combine counts into one weighted count: the sum, or in a fill-up that of the first source with the pair.

        Args:
            counts: Counts of pairs or of their orientations, [pairs, provenance, ...].

        Returns:
            float64 [pairs, ...].
        """
        if self.scoring.combination != "fill-up":
            return mix_counts(counts, self.weights)
        combined, *fallbacks = (mix_counts(counts, mixture) for mixture in self.mixtures)
        for fallback in fallbacks:
            is_present = combined.any(axis=tuple(range(1, combined.ndim)), keepdims=True)
            combined = np.where(is_present, combined, fallback)
        return combined

    def select_entries(self, pair_counts: np.ndarray, get_lengths: Callable[[], np.ndarray]) -> list[np.ndarray]:
        """Decide which pairs each written table has after pruning.

        Args:
            pair_counts: c(f,e), [pairs, provenance].
            get_lengths: Returns the number of words on each pair's longer side. It is called only if needed.

        Returns:
            A mask, bool [pairs], for each table.
        """
        scoring = self.scoring
        if scoring.combination == "two-tables":
            tables = [mix_counts(pair_counts, mixture) for mixture in self.mixtures]
        else:
            tables = [self.combine_counts(pair_counts)]
        is_short = scoring.keep_length > 0 and get_lengths() <= scoring.keep_length
        is_contributed = self.select_contributed_pairs(pair_counts, get_lengths)
        return [(counts > 0) & ((counts >= scoring.min_count) | is_short) & is_contributed for counts in tables]

    def select_contributed_pairs(self, pair_counts: np.ndarray, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        """Apply `prunings`.

        Args:
            pair_counts: c(f,e), [pairs, provenance].
            get_lengths: Returns the number of words on each pair's longer side. It is called only if needed.

        Returns:
            bool [pairs], false for a pair that is pruned from every source that has it.
        """
        if not any(self.prunings):
            return np.ones(len(pair_counts), bool)
        lengths = get_lengths()
        masks = [
            (counts > 0) & (pruning is None or (counts >= pruning.min_count) | (lengths <= pruning.keep_length))
            for counts, pruning in zip(pair_counts.T, self.prunings, strict=True)
        ]
        return np.any(masks, axis=0)

    def compute_statistics(self, pair_counts: np.ndarray, lengths: np.ndarray) -> TableStatistics:
        """Compute the statistics of some distinct pairs.

        Args:
            pair_counts: c(f,e), [pairs, provenance].
            lengths: The number of words on each pair's longer side.

        Returns:
            The statistics.
        """
        entry_count = sum(int(np.count_nonzero(mask)) for mask in self.select_entries(pair_counts, lambda: lengths))
        return TableStatistics.from_counts(pair_counts, lengths, entry_count)

    def format_tables(
        self, pairs: PhrasePairs, estimator: Estimator, layout: FieldLayout
    ) -> tuple[list[StringArray], np.ndarray]:
        """Score pairs and format their entries.

        Args:
            pairs: The pairs, in table order.
            estimator: Returns their probabilities for each of `mixtures`.
            layout: The optional fields to write.

        Returns:
            The lines of each table, and a mask of the pairs that any table has.
        """
        pair_counts = pairs.counts[:, :, PAIR_COUNT]
        extra_scores = [pairs.extra_scores]
        if self.scoring.provenance:  # the decoder takes logarithms, which makes these 1 and 0
            base, added = split_base_counts(pair_counts)
            extra_scores += [np.where(base == 0, np.e, 1.0), np.where(base * added > 0, np.e, 1.0)]
        masks = self.select_entries(pair_counts, lambda: compute_max_lengths(pairs.source, pairs.target))
        tables = [
            _format_entries(pairs, estimates, extra_scores, is_kept, layout)
            for estimates, is_kept in zip(self._combine_estimates(pairs, estimator), masks, strict=True)
        ]
        return tables, np.any(masks, axis=0)

    def _combine_estimates(self, pairs: PhrasePairs, estimator: Estimator) -> list[_Estimates]:
        """Return the probabilities and counts of each table that is written."""
        tables = [_Estimates(estimator(mixture), mix_counts(pairs.counts, mixture)) for mixture in self.mixtures]
        if self.scoring.combination == "fill-up":
            return [reduce(_combine_by_fill_up, tables)]
        if self.scoring.combination == "interpolate":
            return [_combine_by_interpolation(tables, self.shares)]
        return tables


def _format_entries(
    pairs: PhrasePairs, estimates: _Estimates, extra_scores: list[np.ndarray], is_kept: np.ndarray, layout: FieldLayout
) -> StringArray:
    """Format the phrase table entries of the `pairs` for which `is_kept` is True."""
    kept = slice(None) if is_kept.all() else is_kept  # a slice avoids a copy
    inverse, direct = estimates.probabilities.T
    inverse_lexical, direct_lexical = pairs.lexical_weights.T
    scores = np.column_stack([inverse, inverse_lexical, direct, direct_lexical, *extra_scores])
    columns: list[StringArray | bytes] = [
        FIELD_SEPARATOR,
        pairs.target[kept],
        FIELD_SEPARATOR,
        format_numbers(scores[kept]),
    ]
    if layout.has_alignment:
        columns += [FIELD_SEPARATOR, pairs.alignment[kept]]
    if layout.n_counts:
        columns += [FIELD_SEPARATOR, format_numbers(estimates.counts[kept, : layout.n_counts])]
    columns.append(layout.suffix if pairs.trailing_fields is None else pairs.trailing_fields[kept])
    return join_columns(pairs.source[kept], *columns)


def _combine_by_fill_up(base: _Estimates, added: _Estimates) -> _Estimates:
    """Take each entry from `base` if that has the pair, and else from `added` (Bisazza, Ruiz and Federico 2011)."""
    in_base = base.counts[:, [PAIR_COUNT]] > 0
    probabilities = np.where(in_base, base.probabilities, added.probabilities)
    return _Estimates(probabilities, np.where(in_base, base.counts, added.counts))


def _combine_by_interpolation(tables: Sequence[_Estimates], shares: Sequence[float]) -> _Estimates:
    """Return the weighted mean over the tables that have the conditioning phrase, so that it still sums to one."""
    weights = [share * (table.counts[:, :PAIR_COUNT] > 0) for table, share in zip(tables, shares, strict=True)]
    total_weight = reduce(np.add, weights)
    weighted_sum = reduce(np.add, (weight * table.probabilities for weight, table in zip(weights, tables, strict=True)))
    counts = reduce(np.add, (table.counts for table in tables))
    return _Estimates(weighted_sum / np.where(total_weight > 0, total_weight, 1), counts)


def format_provenance_table(pairs: PhrasePairs) -> bytes:
    """Format a line for each added one of `pairs`, ending in ``shared`` if the base has it too, or else ``new``."""
    base, added = split_base_counts(pairs.counts[:, :, PAIR_COUNT])
    indexes = np.flatnonzero(added)
    labels = StringArray.from_strings(["new", "shared"])[(base[indexes] > 0).astype(np.int64)]
    return join_lines(pairs.source[indexes], FIELD_SEPARATOR, pairs.target[indexes], FIELD_SEPARATOR, labels)


def compute_count_of_counts(counts: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Compute the histogram of pair counts that smoothing uses.

    Args:
        counts: c(f,e) of each pair.
        weights: The amount that each pair adds to its bin. The default is 1.

    Returns:
        The total of each bin. Counts are rounded up; bin 0 has the pairs that are not in the table, and the last bin
        also has all higher counts.
    """
    return np.bincount(_get_bins(counts), weights, minlength=_LAST_BIN + 1)


def _get_bins(counts: np.ndarray) -> np.ndarray:
    return np.minimum(np.ceil(counts), _LAST_BIN).astype(np.int64)


def smooth_good_turing(counts: np.ndarray, count_of_counts: np.ndarray) -> np.ndarray:
    """Replace each count k by (k + 1) n[k + 1] / n[k]. The discount factor is at most 1, and non-decreasing in k.

    Args:
        counts: c(f,e) of some pairs.
        count_of_counts: The whole table's histogram n, from `compute_count_of_counts`.

    Returns:
        The discounted counts.
    """
    factors = np.ones(len(count_of_counts))
    factors[0] = _MIN_DISCOUNT_FACTOR
    for k in range(1, _GOOD_TURING_LIMIT + 1):
        estimate = (k + 1) / k * (count_of_counts[k + 1] + _PSEUDO_COUNT) / (count_of_counts[k] + _PSEUDO_COUNT)
        factors[k] = max(factors[k - 1], min(1, estimate))
    return apply_discounts(counts, factors)


def apply_discounts(counts: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply each of `counts` by the one of `factors` for its bin in `compute_count_of_counts`."""
    return counts * factors[_get_bins(counts)]


def smooth_kneser_ney(
    counts: np.ndarray, source_ids: np.ndarray, distinct_sources: np.ndarray, count_of_counts: np.ndarray
) -> np.ndarray:
    """Subtract a discount from each count, and redistribute it by the number of translations of both phrases.

    Args:
        counts: c(f,e) of all pairs of some source phrases.
        source_ids: A non-negative integer that identifies each pair's source phrase.
        distinct_sources: The number of distinct source phrases of each pair's target phrase in the whole table.
        count_of_counts: The whole table's histogram, from `compute_count_of_counts`.

    Returns:
        The smoothed counts. A count of 0 stays 0.
    """
    is_present = counts > 0
    discounts = _estimate_kneser_ney_discounts(count_of_counts)[np.clip(counts.astype(np.int64), 1, _N_DISCOUNTS) - 1]
    discounts = np.where(discounts > counts, counts - _MIN_DISCOUNTED_COUNT, discounts)
    distinct_targets = np.bincount(source_ids, is_present)[source_ids]
    n_pairs = max(count_of_counts[1:].sum(), 1)
    backoff_mass = discounts * (distinct_targets * distinct_sources) / n_pairs
    return is_present * (counts - discounts + backoff_mass)


def _estimate_kneser_ney_discounts(n: np.ndarray) -> np.ndarray:
    """Return Chen and Goodman's discounts for the count of counts `n`.

    Unlike Moses' discounts, they are never negative or NaN, which would make the probabilities invalid.
    """
    y = n[1] / max(n[1] + 2 * n[2], 1)
    discounts = [k - (k + 1) * y * n[k + 1] / max(n[k], 1) for k in range(1, _N_DISCOUNTS + 1)]
    return np.array([np.clip(discount, 0, k - 0.1) for k, discount in enumerate(discounts, 1)])
