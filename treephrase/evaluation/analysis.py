"""Error analysis: each system's accuracy by sentence length, word frequency, part of speech and constituent label.

Sentences, words and constituents are grouped into buckets, and each system is scored on each bucket. Where compare-mt
(Neubig et al. 2019) reports the same statistic, its definition and its buckets are used.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU

from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus
from moses_integration.text.tokenizer import Tokenizer, tokenize_corpus
from parser.config import MAX_PARSE_TOKENS
from parser.trees.tree import Tree, strip_function_tags
from treephrase.evaluation.metrics import UNSPACED_TOKENIZERS
from treephrase.evaluation.overlap import BLEU_ORDERS, UNMATCHED, NgramOverlap
from treephrase.evaluation.reader import ScoredTexts
from treephrase.evaluation.results import Breakdown, ErrorAnalysis, NgramChange, SentenceChange, SystemAnalysis
from treephrase.parsing.options import ParserOptions
from treephrase.validation.commands import ScoredText

_LENGTH_CUTOFFS = (10, 20, 30, 40, 50, 60)
_FREQUENCY_CUTOFFS = (1, 2, 3, 4, 5, 10, 100, 1000)
_MAX_NGRAM_CHANGES = 10  # this many gains, and this many losses
_MAX_SENTENCE_CHANGES = 3  # likewise


@dataclass(frozen=True)
class AnalysisTokenizer:
    """Splits text into the tokens that the error analysis counts.

    Attributes:
        language: The language of the text.
        raw: Whether the text is detokenised. It is then tokenised as for the parser, or as for BLEU if the language
            is written without spaces.
        lowercase: Whether letter case is ignored.
    """

    language: str
    raw: bool
    lowercase: bool

    @property
    def _splits_characters(self) -> bool:
        return self.raw and self.language in UNSPACED_TOKENIZERS

    def tokenize_lines(self, lines: Sequence[str]) -> Corpus:
        """Return the tokens of `lines`, which have no Moses escapes, in their original case."""
        if self._splits_characters:
            lines = list(map(BLEU(tokenize=UNSPACED_TOKENIZERS[self.language]).tokenizer, lines))
        elif self.raw:
            return tokenize_corpus(lines, Tokenizer(self.language))
        return Corpus.from_columns([StringArray.from_strings(lines)], str)

    def normalize_case(self, tokens: Corpus) -> Corpus:
        """Return `tokens`, lower-cased if letter case is ignored."""
        return tokens.map_words(str.lower) if self.lowercase else tokens

    def count_words(self, tokens: Corpus) -> dict[str, int]:
        """Return the frequency of each word in `tokens`, which come from `tokenize_lines` or from `prepare`."""
        if self._splits_characters:
            tokens = self.tokenize_lines([" ".join(sentence) for sentence in tokens])
        return self.normalize_case(tokens).count_words()


class _Buckets(NamedTuple):
    """A partition of items, such as words. Item ``i`` belongs to the bucket ``names[ids[i]]``."""

    names: Sequence[str]
    ids: np.ndarray

    @classmethod
    def from_cutoffs(cls, values: np.ndarray, cutoffs: Sequence[int]) -> _Buckets:
        """Group integer `values` into ranges. Each of `cutoffs` starts a new range.

        >>> _Buckets.from_cutoffs(np.array([0, 7, 12, 7]), (1, 10)).get_nonempty_sizes()
        {'0': 1, '1-9': 2, '10+': 1}
        """
        ranges = zip((0, *cutoffs), cutoffs, strict=False)
        names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in ranges]
        return cls([*names, f"{cutoffs[-1]}+"], np.searchsorted(cutoffs, values, side="right"))

    @classmethod
    def from_labels(cls, labels: Sequence[str], names: Sequence[str] = ()) -> _Buckets:
        """Group items by their `labels`. The buckets are `names`, then any other labels by descending frequency."""
        all_names = dict.fromkeys([*names, *dict(Counter(labels).most_common())])
        id_by_name = {name: index for index, name in enumerate(all_names)}
        return cls(list(id_by_name), np.array([id_by_name[label] for label in labels], np.int64))

    def count_items(self, items: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """Return how many of `items`, an index array or a mask, are in each bucket."""
        return dict(zip(self.names, np.bincount(self.ids[items], minlength=len(self.names)).tolist(), strict=True))

    def get_nonempty_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.count_items().items() if size}


class _ReferenceConstituents(NamedTuple):
    """The constituents of more than one word. `starts` are token offsets in the whole text."""

    labels: _Buckets
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_trees(cls, trees: Sequence[Tree], offsets: np.ndarray) -> _ReferenceConstituents:
        nodes = dict.fromkeys(
            (strip_function_tags(label), offset + start, end - start)
            for tree, offset in zip(trees, offsets.tolist(), strict=False)
            for label, start, end in tree.spans[1:]
            if end - start > 1
        )
        starts, lengths = np.array([node[1:] for node in nodes], np.int64).reshape(-1, 2).T
        return cls(_Buckets.from_labels([label for label, _, _ in nodes]), starts, lengths)


class _BucketedText(NamedTuple):
    """A reference or one run's output, with the buckets of its tokens.

    `frequency_buckets` has no items without a training text, and `tag_buckets` has none without a parser.
    """

    lines: list[str]
    tokens: Corpus
    frequency_buckets: _Buckets
    tag_buckets: _Buckets


@dataclass(frozen=True)
class _MatchedRun:
    """One run's output, matched with the reference. `statistics` is from `NgramOverlap.compute_bleu_statistics`."""

    text: _BucketedText
    overlap: NgramOverlap
    statistics: np.ndarray

    def sum_statistics(self, sentences: np.ndarray | slice = slice(None)) -> list[int]:
        """Sum over `sentences`. As in compare-mt and nltk, each sentence counts at least one n-gram of each order."""
        statistics = self.statistics[sentences].copy()
        statistics[:, -len(BLEU_ORDERS) :] = np.maximum(statistics[:, -len(BLEU_ORDERS) :], 1)
        return statistics.sum(axis=0).tolist()


def analyze_errors(
    texts: ScoredTexts,
    tokenizer: AnalysisTokenizer,
    training_counts: Mapping[str, int] | None,
    parser: ParserOptions | None,
    threads: int,
) -> ErrorAnalysis:
    """Analyse each system's output against the first reference.

    Args:
        texts: The references and the systems' output. The first system is the baseline.
        tokenizer: The tokeniser for `texts`.
        training_counts: The word frequencies of the training text, from `AnalysisTokenizer.count_words`, or None to
            omit the breakdown by frequency.
        parser: The parser for all texts, or None to omit the breakdowns by tag and by constituent label.
        threads: The number of threads for parsing.

    Returns:
        The analysis of each system, and the sizes of the buckets.

    Raises:
        ValidationError: A sentence is too long for the parser.
    """
    files = [texts.references[0], *texts.outputs]
    cased_tokens = tokenizer.tokenize_lines([line for file in files for line in file.lines])
    tokens = tokenizer.normalize_case(cased_tokens)
    n_sentences = len(files[0].lines)
    file_slices = [slice(index * n_sentences, (index + 1) * n_sentences) for index in range(len(files))]
    trees = _parse_sentences(cased_tokens, files, file_slices, parser, threads) if parser else []
    frequencies = np.array([training_counts.get(word, 0) for word in tokens.words] if training_counts else [], np.int64)

    def assign_buckets(file: ScoredText, file_slice: slice, tag_names: Sequence[str] = ()) -> _BucketedText:
        token_frequencies = frequencies[tokens[file_slice].ids] if training_counts else frequencies
        tags = list(chain.from_iterable(tree.tags for tree in trees[file_slice]))
        frequency_buckets = _Buckets.from_cutoffs(token_frequencies, _FREQUENCY_CUTOFFS)
        return _BucketedText(file.lines, tokens[file_slice], frequency_buckets, _Buckets.from_labels(tags, tag_names))

    reference = assign_buckets(files[0], file_slices[0])
    outputs = (
        assign_buckets(file, file_slice, reference.tag_buckets.names)
        for file, file_slice in zip(files[1:], file_slices[1:], strict=True)
    )
    scorer = _BucketScorer(
        reference,
        _Buckets.from_cutoffs(reference.tokens.lengths, _LENGTH_CUTOFFS),
        _ReferenceConstituents.from_trees(trees[file_slices[0]], reference.tokens.offsets),
    )
    systems = {name: list(map(scorer.match_output, islice(outputs, len(runs)))) for name, runs in texts.runs.items()}
    match_counts = {name: _compute_mean_match_counts(runs) for name, runs in systems.items()}
    baseline = next(iter(systems))
    analyses = [
        SystemAnalysis(
            name=name,
            precisions=_average_breakdowns([_compute_precisions(run) for run in runs]),
            length_ratio=fmean(len(run.text.tokens.ids) for run in runs) / max(len(reference.tokens.ids), 1),
            ribes=fmean(run.overlap.compute_ribes() for run in runs),
            bleu_by_length=_average_breakdowns([scorer.compute_bleu_by_length(run) for run in runs]),
            f1_by_frequency=_average_breakdowns(
                [_compute_word_f1(run, reference.frequency_buckets, run.text.frequency_buckets) for run in runs]
            ),
            f1_by_tag=_average_breakdowns(
                [_compute_word_f1(run, reference.tag_buckets, run.text.tag_buckets) for run in runs]
            ),
            recall_by_label=_average_breakdowns([scorer.compute_recall_by_label(run) for run in runs]),
            gained=_find_changed_ngrams(match_counts[baseline], match_counts[name], tokens.words, +1),
            lost=_find_changed_ngrams(match_counts[baseline], match_counts[name], tokens.words, -1),
            changes=scorer.find_changed_sentences(systems[baseline][0], runs[0]),
        )
        for name, runs in systems.items()
    ]
    return ErrorAnalysis(analyses, scorer.get_bucket_sizes())


@dataclass(frozen=True)
class _BucketScorer:
    """Scores runs on the buckets of a reference's sentences and constituents."""

    reference: _BucketedText
    length_buckets: _Buckets
    constituents: _ReferenceConstituents

    def get_bucket_sizes(self) -> dict[str, dict[str, int]]:
        return {
            "bleu_by_length": self.length_buckets.get_nonempty_sizes(),
            "f1_by_frequency": self.reference.frequency_buckets.get_nonempty_sizes(),
            "f1_by_tag": self.reference.tag_buckets.get_nonempty_sizes(),
            "recall_by_label": self.constituents.labels.get_nonempty_sizes(),
        }

    def match_output(self, output: _BucketedText) -> _MatchedRun:
        overlap = NgramOverlap.from_corpora(self.reference.tokens, output.tokens)
        return _MatchedRun(output, overlap, overlap.compute_bleu_statistics())

    def compute_bleu_by_length(self, run: _MatchedRun) -> Breakdown:
        names, ids = self.length_buckets
        return {names[bucket]: _compute_bleu(run.sum_statistics(ids == bucket)) for bucket in np.unique(ids).tolist()}

    def compute_recall_by_label(self, run: _MatchedRun) -> Breakdown:
        """Return, by label, the percentage of constituents whose words occur in the hypothesis as an n-gram."""
        labels, starts, lengths = self.constituents
        recalled_counts = labels.count_items(run.overlap.max_match_lengths[starts] >= lengths)
        return {label: 100 * recalled_counts[label] / size for label, size in labels.get_nonempty_sizes().items()}

    def find_changed_sentences(self, baseline: _MatchedRun, system: _MatchedRun) -> list[SentenceChange]:
        """Return the sentences with the largest gains in sentence BLEU, then those with the largest losses."""
        gains = np.zeros(len(system.statistics))
        for index in np.flatnonzero((baseline.statistics != system.statistics).any(axis=1)):
            baseline_bleu, system_bleu = (
                _compute_bleu(run.statistics[index].tolist(), is_sentence=True) for run in (baseline, system)
            )
            gains[index] = system_bleu - baseline_bleu
        order = np.argsort(-gains, kind="stable").tolist()
        improved = [index for index in order[:_MAX_SENTENCE_CHANGES] if gains[index] > 0]
        degraded = [index for index in order[::-1][:_MAX_SENTENCE_CHANGES] if gains[index] < 0]
        texts = self.reference, baseline.text, system.text
        return [
            SentenceChange(index + 1, float(gains[index]), *(text.lines[index] for text in texts))
            for index in improved + degraded
        ]


def _parse_sentences(
    tokens: Corpus, files: Sequence[ScoredText], file_slices: Sequence[slice], parser: ParserOptions, threads: int
) -> list[Tree]:
    """Return a tree for each sentence of `tokens`. `file_slices` locates each of `files` in it, for error messages."""
    for file, file_slice in zip(files, file_slices, strict=True):
        tokens[file_slice].validate_max_tokens(MAX_PARSE_TOKENS, file.name)
    sentences = list(map(tuple, tokens))
    unique_sentences = list(dict.fromkeys(sentences))  # systems and runs produce many identical sentences
    trees = dict(zip(unique_sentences, parser.parser.parse(unique_sentences, threads), strict=True))
    return [trees[sentence] for sentence in sentences]


def _compute_bleu(statistics: list[int], is_sentence: bool = False) -> float:
    length, reference_length, *counts = statistics
    match_counts = counts[: len(BLEU_ORDERS)]
    ngram_counts = counts[len(BLEU_ORDERS) :]
    return BLEU.compute_bleu(
        match_counts, ngram_counts, length, reference_length, "exp", effective_order=is_sentence
    ).score


def _compute_precisions(run: _MatchedRun) -> Breakdown:
    _, _, *counts = run.sum_statistics()
    match_counts = counts[: len(BLEU_ORDERS)]
    ngram_counts = counts[len(BLEU_ORDERS) :]
    return {
        str(order): 100 * match_count / ngram_count
        for order, match_count, ngram_count in zip(BLEU_ORDERS, match_counts, ngram_counts, strict=True)
    }


def _compute_word_f1(run: _MatchedRun, reference_buckets: _Buckets, hypothesis_buckets: _Buckets) -> Breakdown:
    """Return word F1 by bucket. A matched word counts in the bucket of the reference word that it matches."""
    if not len(reference_buckets.ids):
        return {}
    is_matched = run.overlap.unigram_alignment != UNMATCHED
    true_positives = reference_buckets.count_items(run.overlap.unigram_alignment[is_matched])
    false_positives = hypothesis_buckets.count_items(~is_matched)
    return {
        name: 200 * true_positives[name] / (size + true_positives[name] + false_positives[name])
        for name, size in reference_buckets.get_nonempty_sizes().items()
    }


def _average_breakdowns(breakdowns: Sequence[Breakdown]) -> Breakdown:
    return {name: fmean(breakdown[name] for breakdown in breakdowns) for name in breakdowns[0]}


def _compute_mean_match_counts(runs: Sequence[_MatchedRun]) -> dict[tuple[int, ...], float]:
    """Return how often each n-gram, a tuple of word ids, matches the reference, averaged over `runs`."""
    counts = Counter(chain.from_iterable(run.overlap.iter_matched_ngrams() for run in runs))
    return {ngram: total / len(runs) for ngram, total in counts.items()}


def _find_changed_ngrams(
    baseline_counts: Mapping[tuple[int, ...], float],
    system_counts: Mapping[tuple[int, ...], float],
    vocabulary: Sequence[str],
    sign: int,
) -> list[NgramChange]:
    """Return the n-grams with the largest gain in matches over the baseline, or the largest loss if `sign` is -1.

    They are ranked by the better system's fraction of the two systems' matches, with add-one smoothing so that rare
    n-grams do not dominate. Ties are broken by descending match count.
    """
    better_counts, worse_counts = (system_counts, baseline_counts)[::sign]
    ranked = sorted(
        (-(better_count + 1) / (better_count + worse_count + 2), -better_count, ngram)
        for ngram, better_count in better_counts.items()
        if better_count > (worse_count := worse_counts.get(ngram, 0.0))
    )
    return [
        NgramChange(
            " ".join(vocabulary[word_id] for word_id in ngram),
            baseline_counts.get(ngram, 0.0),
            system_counts.get(ngram, 0.0),
        )
        for _, _, ngram in ranked[:_MAX_NGRAM_CHANGES]
    ]
