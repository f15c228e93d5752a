"""Collection of translation options: for each source span, the best phrase pairs under the current weights.

Options come from phrase table entries, from copies of unknown words, and from forced translations, which can also
exclude entries. As in Moses, a token that is left without a one-token option can be copied at the cost of an unknown
word. So a sentence can be translated even if its forced spans overlap.

Entries are pruned in two steps. The *shortlist* of a source phrase is its best entries by the model's own features.
Any `OptionScorer` then scores the shortlist in context, and the table limit is applied to the result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from moses_integration.config.reader import Weights
from moses_integration.decoder.features.basic import PhraseTableFeature
from moses_integration.decoder.features.language_model import LanguageModelFeature
from moses_integration.decoder.model import LogLinearModel
from moses_integration.decoder.phrase_index import ForcedPairs, PhrasePairBatch, compute_floored_log, concatenate_ranges
from moses_integration.decoder.source import ForcedTranslation, OverlapPolicy, SourceBatch
from moses_integration.runtime.hashing import MISSING, hash_spans
from moses_integration.runtime.jit import kernel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus


class OptionSpans(NamedTuple):
    """The source spans of translation options.

    Attributes:
        sentences: int64 [options], the index of each option's sentence in its batch.
        starts: int64 [options], the start of the span in that sentence.
        ends: int64 [options], the exclusive end of the span.
    """

    sentences: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def collect_forced_options(batch: SourceBatch) -> tuple[OptionSpans, ForcedPairs]:
    """Return the options that the constraints of a batch add.

    Args:
        batch: The sentences, with their constraints.

    Returns:
        The span and the phrase pair of each forced translation and of each fallback copy.
    """
    options: list[tuple[int, ForcedTranslation, bool]] = []
    for sentence, constraints in enumerate(batch.constraints or ()):
        options += [(sentence, forced, False) for forced in constraints.translations]
        copies = _generate_copies(batch.get_sentence(sentence), constraints.translations)
        options += [(sentence, copy, True) for copy in copies]
    rows = np.array([(sentence, forced.start, forced.end) for sentence, forced, _ in options], np.int64).reshape(-1, 3)
    spans = OptionSpans(*rows.T)
    sentence_starts = batch.offsets[spans.sentences]
    return spans, ForcedPairs(
        source_hashes=hash_spans(batch.hash_tokens(), sentence_starts + spans.starts, sentence_starts + spans.ends),
        targets=Corpus.from_sentences(forced.target for _, forced, _ in options),
        log_probabilities=compute_floored_log(np.array([forced.probability for _, forced, _ in options])),
        is_copy=np.array([is_copy for _, _, is_copy in options], bool),
    )


def _generate_copies(tokens: Sequence[str], translations: Sequence[ForcedTranslation]) -> Iterator[ForcedTranslation]:
    """Yield a copy of each token whose one-token entries are excluded, and that has no one-token forced translation."""
    excluded = {
        position
        for forced in translations
        if forced.policy != OverlapPolicy.INCLUSIVE
        for position in range(forced.start, forced.end)
    }
    for position in sorted(excluded - {forced.start for forced in translations if forced.end == forced.start + 1}):
        yield ForcedTranslation(position, position + 1, [tokens[position]])


def compute_allowed_mask(
    batch: SourceBatch, spans: OptionSpans, pair_indices: np.ndarray, pairs: PhrasePairBatch
) -> np.ndarray:
    """Return which table entries and unknown word copies the forced translations of a batch permit.

    Args:
        batch: The sentences, with their constraints.
        spans: The span of each option, sorted by sentence.
        pair_indices: The index of each option's pair in `pairs`.
        pairs: The phrase pairs.

    Returns:
        bool [options].
    """
    is_allowed = np.ones(len(pair_indices), bool)
    is_copy = pairs.is_copy[pair_indices]
    sentence_offsets = np.searchsorted(spans.sentences, np.arange(len(batch) + 1))
    for sentence, constraints in enumerate(batch.constraints or ()):
        alternatives = defaultdict(list)
        for forced in constraints.translations:
            alternatives[forced.start, forced.end, forced.policy].append(list(forced.target))
        options = slice(sentence_offsets[sentence], sentence_offsets[sentence + 1])
        starts = spans.starts[options]
        ends = spans.ends[options]
        sentence_mask = is_allowed[options]  # a view, so updates reach `is_allowed`
        is_tested = np.zeros(len(starts), bool)  # against a forced translation of the policy CONSTRAINT
        unclaimed: dict[int, list[str | None]] = {}  # by option, its target without the translations of STRICT spans
        for (start, end, policy), targets in alternatives.items():
            if end == start + 1:  # a token with a forced translation is not an unknown word
                sentence_mask &= ~(is_copy[options] & (starts == start))
            if policy == OverlapPolicy.INCLUSIVE:
                continue
            needs_test = (starts < end) & (start < ends)
            if policy == OverlapPolicy.CONSTRAINT:
                needs_test &= ~is_tested
                is_tested |= needs_test
                targets = targets[:1]
            is_compatible = ~needs_test
            if policy != OverlapPolicy.EXCLUSIVE:
                for option in np.flatnonzero(needs_test & (starts <= start) & (ends >= end)).tolist():
                    phrase: list[str | None] = [*pairs.targets.get_sentence(pair_indices[options.start + option])]
                    if policy == OverlapPolicy.STRICT:
                        phrase = unclaimed.setdefault(option, phrase)
                    is_compatible[option] = _claim_target(phrase, targets)
            sentence_mask &= is_compatible
    return is_allowed


def _claim_target(phrase: list[str | None], targets: list[list[str]]) -> bool:
    """Replace the tokens of the longest of `targets` in `phrase` with None, and return whether there is one."""
    for target in sorted(targets, key=len, reverse=True):
        for start in range(len(phrase) + 1):
            if phrase[start : start + len(target)] == target:
                phrase[start : start + len(target)] = [None] * len(target)
                return True
    return False


@dataclass(frozen=True)
class TranslationOptions:
    """Translation options, sorted by sentence, start and end. An option is a phrase pair applied to a source span.

    Options with the same source phrase share their pairs.

    Attributes:
        sentences: [options], the index of each option's sentence in the text.
        starts: [options], the start of its span in that sentence.
        ends: [options], the exclusive end of its span.
        pair_indices: [options], the index of its pair in `phrase_pairs` and in `targets`.
        scores: [options], the weighted sum of the stateless features and the scorers.
        estimates: [options], `scores` plus the weighted language model scores of the target phrase without context.
        phrase_pairs: The distinct phrase pairs.
        pair_values: [pairs, values] for each feature of the model, by name.
        scorer_values: [options, values] for each `OptionScorer`, by name.
    """

    sentences: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    pair_indices: np.ndarray
    scores: np.ndarray
    estimates: np.ndarray
    phrase_pairs: PhrasePairBatch
    pair_values: Mapping[str, np.ndarray]
    scorer_values: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.pair_indices)

    @property
    def targets(self) -> Corpus:
        """The target phrase of each pair."""
        return self.phrase_pairs.targets

    @property
    def is_copy(self) -> np.ndarray:
        """Whether each option copies an unknown word."""
        return self.phrase_pairs.is_copy[self.pair_indices]

    @property
    def table_indices(self) -> np.ndarray:
        """The index of each option's phrase table, or -1 for a copy or a forced translation."""
        pairs = self.phrase_pairs
        entry_tables = np.searchsorted(pairs.phrase_index.table_offsets, pairs.entries, side="right") - 1
        return np.append(entry_tables, np.full(len(pairs) - len(pairs.entries), -1))[self.pair_indices]

    def get_feature_values(self, name: str) -> np.ndarray:
        """Return the values of the feature or scorer `name`, as [options, values]."""
        return self.scorer_values[name] if name in self.scorer_values else self.pair_values[name][self.pair_indices]

    def select_options(self, indices: np.ndarray) -> TranslationOptions:
        """Return the options at `indices`, with the same `phrase_pairs`."""
        return replace(
            self,
            sentences=self.sentences[indices],
            starts=self.starts[indices],
            ends=self.ends[indices],
            pair_indices=self.pair_indices[indices],
            scores=self.scores[indices],
            estimates=self.estimates[indices],
            scorer_values={name: values[indices] for name, values in self.scorer_values.items()},
        )


class OptionScorer(Protocol):
    """An additional feature that scores the translation options of one text, and can depend on their source context."""

    @property
    def name(self) -> str:
        """The name of its weights, and of its values in n-best lists."""

    @property
    def candidate_count(self) -> int:
        """The shortlist size for each span and table. The table limit is applied afterwards, by the full score."""

    @property
    def shortlist_weights(self) -> Weights:
        """Weights that override the model's when the shortlist is selected.

        Weights that were tuned together with a scorer can rank poorly without it.
        """

    def score_options(self, options: TranslationOptions) -> np.ndarray:
        """Return finite values for `options`, as float [options, values]. It must be thread-safe."""


class OptionCollector:
    """Collects translation options under one set of weights. It is thread-safe.

    A frequent source phrase has thousands of entries. Its shortlist is cached, so that they are ranked only once.

    Args:
        model: The feature functions.
        weights: The weights of all features of `model`, and of the scorers that `collect_options` will get.
        candidate_count: The shortlist size for each table whose table limit is lower than this.
        shortlist_weights: Weights that override `weights` when shortlists are selected.
    """

    def __init__(
        self,
        model: LogLinearModel,
        weights: Weights,
        candidate_count: int = 0,
        shortlist_weights: Weights | None = None,
    ) -> None:
        self._model = model
        self._weights = weights
        self._shortlist_weights = {**weights, **(shortlist_weights or {})}
        self._table_limits = np.array([table.table_limit for table in model.get_features(PhraseTableFeature)])
        self._shortlist_sizes = np.maximum(self._table_limits, candidate_count)
        self._shortlists: dict[int, np.ndarray] = {}
        self._stateless_features = [feature for feature in model.features if not feature.IS_STATEFUL]
        self._language_models = model.get_features(LanguageModelFeature)

    def collect_options(
        self, text: Corpus, first_sentence: int = 0, scorers: Sequence[OptionScorer] = ()
    ) -> TranslationOptions:
        """Collect, score and prune the translation options of a batch of sentences.

        Args:
            text: The sentences. A `SourceBatch` can have forced translations.
            first_sentence: The sentence index that the options of the first sentence get.
            scorers: Additional features.

        Returns:
            The options within each table's limit, the copies of unknown words, and the forced translations.

        Raises:
            ValueError: If a scorer returns values of the wrong shape, or values that are not finite.
        """
        phrase_index = self._model.phrase_index
        batch = SourceBatch.from_corpus(text)
        forced_spans, forced_pairs = collect_forced_options(batch) if batch.has_constraints else (None, None)
        matches = phrase_index.match_spans(text)
        is_copy = matches.groups == MISSING

        # Each match refers to a set of pairs. There is one set for each distinct group, then one for each unknown word.
        match_sets = np.empty(len(is_copy), np.int64)
        groups, match_sets[~is_copy] = np.unique(matches.groups[~is_copy], return_inverse=True)
        copied_ids, match_sets[is_copy] = np.unique(text.ids[matches.starts[is_copy]], return_inverse=True)
        match_sets[is_copy] += len(groups)
        entries, entry_counts = self._select_shortlists(groups)
        copied_words = [text.words[word_id] for word_id in copied_ids.tolist()]
        pairs = PhrasePairBatch(phrase_index, entries, copied_words, forced_pairs)
        ones = np.ones(len(copied_ids), np.int64)
        set_sizes = np.append(entry_counts, ones)
        set_limits = np.append(self._table_limits[phrase_index.get_table_indices(groups)], ones)

        pair_values = {feature.name: feature.score_pairs(pairs) for feature in self._model.features}
        scores, estimates = self._compute_pair_scores(pair_values, self._weights, len(pairs))
        sizes = set_sizes[match_sets]
        pair_indices = concatenate_ranges(compute_offsets(set_sizes)[match_sets], sizes)
        sentences = compute_row_indexes(text.offsets)[matches.starts]
        spans = OptionSpans(
            np.repeat(sentences, sizes),
            np.repeat(matches.starts - text.offsets[sentences], sizes),
            np.repeat(matches.ends - text.offsets[sentences], sizes),
        )
        candidates = _OptionCandidates(spans, pair_indices, sizes, set_limits[match_sets])
        if forced_spans:
            candidates = _merge_forced_options(candidates, batch, forced_spans, pairs)
        spans, pair_indices, sizes, limits = candidates
        options = TranslationOptions(
            sentences=first_sentence + spans.sentences,
            starts=spans.starts,
            ends=spans.ends,
            pair_indices=pair_indices,
            scores=scores[pair_indices],
            estimates=estimates[pair_indices],
            phrase_pairs=pairs,
            pair_values=pair_values,
            scorer_values={},
        )
        for scorer in scorers:
            options = self._apply_scorer(options, scorer)
        keep_counts = np.minimum(sizes, limits)
        return options.select_options(
            _select_top_indices(options.estimates.astype(np.float32), compute_offsets(sizes), keep_counts)
        )

    def _compute_pair_scores(
        self, pair_values: Mapping[str, np.ndarray], weights: Weights, pair_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs' stateless scores, and the estimates by which Moses ranks them, both float64 [pairs]."""
        scores = np.zeros(pair_count)
        for feature in self._stateless_features:
            scores += _compute_weighted_sums(pair_values[feature.name], weights[feature.name])
        estimates = scores.copy()
        for feature in self._language_models:
            estimates += _compute_weighted_sums(pair_values[feature.name], weights[feature.name])
        return scores, estimates

    def _apply_scorer(self, options: TranslationOptions, scorer: OptionScorer) -> TranslationOptions:
        """Return `options` with the values of `scorer` stored, and added to their scores and estimates."""
        shape = len(options), len(self._weights[scorer.name])
        values = np.ascontiguousarray(scorer.score_options(options) if len(options) else np.empty(shape), np.float32)
        if values.shape != shape or not np.isfinite(values).all():
            raise ValueError(
                f"the scorer {scorer.name} must return finite values of shape {shape} (options, weights), "
                f"got shape {values.shape} with {np.count_nonzero(~np.isfinite(values))} non-finite values"
            )
        weighted_sums = _compute_weighted_sums(values, self._weights[scorer.name])
        return replace(
            options,
            scores=options.scores + weighted_sums,
            estimates=options.estimates + weighted_sums,
            scorer_values={**options.scorer_values, scorer.name: values},
        )

    def _select_shortlists(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated entry indices of the shortlists of `groups`, and the size of each shortlist."""
        phrase_index = self._model.phrase_index
        first_entries = phrase_index.group_offsets[groups]
        sizes = phrase_index.group_offsets[groups + 1] - first_entries
        keep_counts = np.minimum(sizes, self._shortlist_sizes[phrase_index.get_table_indices(groups)])
        entries = concatenate_ranges(first_entries, keep_counts)
        oversized = np.flatnonzero(sizes > keep_counts)
        if not len(oversized):
            return entries, keep_counts

        uncached = oversized[[group not in self._shortlists for group in groups[oversized].tolist()]]
        if len(uncached):
            best_entries = self._select_best_entries(
                concatenate_ranges(first_entries[uncached], sizes[uncached]), sizes[uncached], keep_counts[uncached]
            )
            bounds = pairwise(compute_offsets(keep_counts[uncached]).tolist())
            for group, (start, end) in zip(groups[uncached].tolist(), bounds, strict=True):
                self._shortlists[group] = best_entries[start:end]
        positions = concatenate_ranges(compute_offsets(keep_counts)[oversized], keep_counts[oversized])
        entries[positions] = np.concatenate([self._shortlists[group] for group in groups[oversized].tolist()])
        return entries, keep_counts

    def _select_best_entries(self, entries: np.ndarray, sizes: np.ndarray, keep_counts: np.ndarray) -> np.ndarray:
        """Split `entries` into groups of `sizes`, and return the best `keep_counts` of each by shortlist weight."""
        pairs = PhrasePairBatch(self._model.phrase_index, entries)
        features = [*self._stateless_features, *self._language_models]
        pair_values = {feature.name: feature.score_pairs(pairs) for feature in features}
        _, estimates = self._compute_pair_scores(pair_values, self._shortlist_weights, len(pairs))
        return entries[_select_top_indices(estimates.astype(np.float32), compute_offsets(sizes), keep_counts)]


class _OptionCandidates(NamedTuple):
    """Options before the table limit is applied, sorted by span.

    Attributes:
        spans: The span of each option.
        pair_indices: [options], the index of each option's pair.
        group_sizes: [groups], the length of each sequence of consecutive options to which one limit applies.
        group_limits: [groups], that limit.
    """

    spans: OptionSpans
    pair_indices: np.ndarray
    group_sizes: np.ndarray
    group_limits: np.ndarray


def _merge_forced_options(
    candidates: _OptionCandidates, batch: SourceBatch, forced_spans: OptionSpans, pairs: PhrasePairBatch
) -> _OptionCandidates:
    """Drop the candidates that constraints exclude, and insert each forced pair as a group of size 1."""
    is_allowed = compute_allowed_mask(batch, candidates.spans, candidates.pair_indices, pairs)
    forced_indices = np.arange(len(forced_spans.starts))
    limits = np.append(candidates.group_limits, np.ones_like(forced_indices))
    groups = compute_row_indexes(compute_offsets(candidates.group_sizes))
    table_columns = np.stack([*candidates.spans, groups, candidates.pair_indices])[:, is_allowed]
    forced_columns = [*forced_spans, len(candidates.group_sizes) + forced_indices, pairs.forced_offset + forced_indices]
    columns = np.hstack([table_columns, np.stack(forced_columns)])
    sentences, starts, ends, groups, pair_indices = columns.take(np.lexsort(columns[2::-1]), axis=1)
    group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
    sizes = np.diff(group_starts, append=len(groups))
    return _OptionCandidates(OptionSpans(sentences, starts, ends), pair_indices, sizes, limits[groups[group_starts]])


def _compute_weighted_sums(values: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    return np.einsum("ij,j->i", values, np.array(weights, np.float64))  # a matrix product would start BLAS threads


@kernel
def _select_top_indices(scores: np.ndarray, offsets: np.ndarray, keep_counts: np.ndarray) -> np.ndarray:
    """Return the indices of the best `keep_counts` of `scores` in each range of `offsets`, best first and stable.

    >>> _select_top_indices(np.float32([1, 3, 2, 5, 5]), np.array([0, 3, 5]), np.array([2, 1])).tolist()
    [1, 2, 3]
    """
    top_indices = np.empty(keep_counts.sum(), np.int64)
    start = 0
    for group in range(len(keep_counts)):
        max_end = start + keep_counts[group]
        end = start
        for index in range(offsets[group], offsets[group + 1]):  # an insertion sort that discards beyond `max_end`
            position = end
            while position > start and scores[top_indices[position - 1]] < scores[index]:
                if position < max_end:
                    top_indices[position] = top_indices[position - 1]
                position -= 1
            if position < max_end:
                top_indices[position] = index
            end = min(end + 1, max_end)
        start = max_end
    return top_indices
