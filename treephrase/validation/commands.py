"""The statistical input validation of each command, which `trust_input` disables.

Each function combines the validators of the other modules of this package for one type of input.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.text.languages import resolve_language
from treephrase.corpus.reader import ParallelText
from treephrase.defaults import Side
from treephrase.validation import parallel_corpus, text_statistics
from treephrase.validation.language_id import validate_text_language
from treephrase.validation.text_statistics import (
    MIN_LINE_COUNT,
    SAMPLE_LINE_COUNT,
    LineSample,
    TextStatistics,
    create_input_error,
    quote_line,
    sample_indices,
)
lazy from moses_integration.config.reader import MosesConfig
lazy from moses_integration.text.corpus import Corpus
lazy from treephrase.validation.model_input import (
    ModelSide,
    validate_lm_matches_text,
    validate_preprocessing_matches,
    validate_segmentation_matches,
)

_SEGMENTATION_SUGGESTION = "split it into words with a word segmenter first"
_DROP_REASONS = {
    "empty": "have an empty side",
    "too_long": "have more tokens than `max_tokens`",
    "ill_matched": "have sides of very different lengths",
}

# Parameters of `ReferenceIndex`.
_WORD_PATTERN = re.compile(r"\w+")
_MAX_MEAN_WORD_LENGTH = 15  # text with longer words is unsegmented, and is compared by character bigrams
_MAX_SHARED_FRACTION = 0.4  # of its words, for a line to be searched for among the other references
_MIN_SIMILARITY = 0.3
_MIN_SIMILARITY_RATIO = 3  # of the other reference's similarity to that of the line's own
_MIN_DISPLACED_LINES = 8
_WINDOW_LINES = 12  # consecutive lines, among which _MIN_DISPLACED_LINES are evidence of a local permutation
_MIN_DISPLACED_FRACTION = 0.2
_ORDER_SAMPLE_LINES = 5_000


def validate_parallel_text(text: ParallelText, languages: Sequence[str], tokenized: bool) -> None:
    """Validate a training, dev or test set before it is preprocessed.

    Args:
        text: The set as it was read.
        languages: The declared source and target language codes.
        tokenized: Whether the text is declared to be tokenised.

    Raises:
        ValidationError: The sides are identical or misaligned, or one has the wrong language or preprocessing.
    """
    source, target = map(LineSample.from_lines, text.sides, text.names, strict=True)
    source_language = languages[Side.SOURCE]
    target_language = languages[Side.TARGET]
    is_same_language = resolve_language(source_language) == resolve_language(target_language)
    parallel_corpus.validate_sides_differ(source, target, is_same_language)
    _validate_side(source, source_language, target_language, tokenized)
    _validate_side(target, target_language, source_language, tokenized)
    parallel_corpus.validate_no_line_offset(text.sides, text.names)
    parallel_corpus.validate_length_correlation(text)


def validate_lm_text(path: StrPath, language: str, tokenized: bool) -> None:
    """Validate the first lines of additional monolingual text for a language model.

    Args:
        path: The text file.
        language: The declared language code.
        tokenized: Whether the text is declared to be tokenised.

    Raises:
        ValidationError: The text has the wrong language or preprocessing.
    """
    sample = LineSample.from_lines(list(islice(iter_lines(path), SAMPLE_LINE_COUNT)), path)
    _validate_side(sample, language, None, tokenized)


def _validate_side(sample: LineSample, language: str, other_language: str | None, tokenized: bool) -> None:
    """Validate the language, word segmentation and tokenisation of one side of a corpus."""
    validate_text_language(sample, language, other_language)
    statistics = TextStatistics(sample)
    text_statistics.validate_segmented(statistics, _SEGMENTATION_SUGGESTION)
    if tokenized:
        text_statistics.validate_tokenized(statistics, "omit `tokenized`=True")
    else:
        text_statistics.validate_unescaped(statistics, "pass `tokenized`=True")


def validate_held_out_sets(training: ParallelText, dev: ParallelText | None, tests: Sequence[ParallelText]) -> None:
    """Reject user-supplied dev and test sets that overlap each other or the training data.

    Args:
        training: The training data.
        dev: The dev set, if the user supplied one.
        tests: The test sets that the user supplied.

    Raises:
        ValidationError: Most pairs of a dev or test set are also in a set with another purpose.
    """
    if dev:
        for test in tests:
            parallel_corpus.validate_no_overlap(dev, "dev set", test, "test set")
            parallel_corpus.validate_no_overlap(test, "test set", dev, "dev set")
        parallel_corpus.validate_no_overlap(dev, "dev set", training, "training data")
    for test in tests:
        parallel_corpus.validate_no_overlap(test, "test set", training, "training data")


def validate_dropped_pairs(name: StrPath, n_pairs: int, dropped: Mapping[str, int]) -> None:
    """Reject a corpus of which cleaning removes most sentence pairs. Lines of markup do not count as pairs.

    Args:
        name: The corpus file, for the error message.
        n_pairs: The number of lines before cleaning.
        dropped: The number of lines that cleaning removed, by reason.

    Raises:
        ValidationError: More than half of the pairs are dropped.
    """
    n_pairs -= dropped.get("markup", 0)
    counts = {reason: count for reason, count in dropped.items() if count and reason != "markup"}
    n_dropped = sum(counts.values())
    if n_dropped >= MIN_LINE_COUNT and n_dropped > n_pairs / 2:
        reasons = ", ".join(f"{count:,} {_DROP_REASONS.get(reason, reason)}" for reason, count in counts.items())
        raise create_input_error(
            f"{n_dropped:,} of the {n_pairs:,} pairs of {name} would be dropped: {reasons}; "
            "give one sentence per line, with its translation on the same line of the other side"
        )


def validate_language_model(lm: StrPath, target: Corpus, name: StrPath) -> None:
    """Validate a user-supplied language model against the target side of the corpus.

    Args:
        lm: The language model file.
        target: The target side, tokenised and cased as for training.
        name: The file of `target`, for the error message.

    Raises:
        ValidationError: The model has another language or letter case.
    """
    validate_lm_matches_text(lm, LineSample.from_corpus(target, name))


def validate_model_input(
    config: MosesConfig, text: Corpus, name: StrPath, side: int = Side.SOURCE, suggestion: str = ""
) -> None:
    """Validate tokenised text for a translation model.

    Args:
        config: The model's moses.ini.
        text: The tokens, before any pre-ordering.
        name: The file of `text`, for the error message.
        side: `Side.SOURCE` for the model's input, or `Side.TARGET` for references.
        suggestion: The suggested fix for raw or cased text, instead of the default.

    Raises:
        ValidationError: The language or the preprocessing differs from the model's.
    """
    sample = LineSample.from_corpus(text, name)
    _validate_model_language(config, sample, side)
    suggestion = suggestion or "tokenise and case the text as the model's corpus was"
    validate_preprocessing_matches(ModelSide(config, side), TextStatistics(sample), suggestion)


def validate_raw_input(config: MosesConfig, lines: Sequence[str], name: StrPath, side: int = Side.SOURCE) -> None:
    """Validate raw text for the text pipeline of a translation model.

    Args:
        config: The model's moses.ini.
        lines: The raw text.
        name: The file of `lines`, for the error message.
        side: `Side.SOURCE` for the model's input, or `Side.TARGET` for references.

    Raises:
        ValidationError: The text is escaped tokens, or its language or word segmentation differs from the model's.
    """
    statistics = TextStatistics(LineSample.from_lines(lines, name))
    _validate_model_language(config, statistics.sample, side)
    text_statistics.validate_unescaped(statistics, "omit `raw`=True")
    validate_segmentation_matches(ModelSide(config, side), statistics)


def _validate_model_language(config: MosesConfig, sample: LineSample, side: int) -> None:
    """Validate the language of `sample`, if the metadata of `config` names the language of `side`."""
    languages = [config.metadata.get(key) for key in ("source-lang", "target-lang")]
    if language := languages[side]:
        validate_text_language(sample, language, languages[1 - side])


def validate_aligned_corpus(
    source: Corpus, target: Corpus, names: Sequence[StrPath], filter_for: tuple[Corpus, StrPath] | None = None
) -> None:
    """Validate the word-aligned corpus from which a phrase table is built.

    Args:
        source: The source side.
        target: The target side.
        names: The files of both sides, for error messages.
        filter_for: The source text that the table is filtered for, and its file.

    Raises:
        ValidationError: The sides are identical, raw or unsegmented, or `filter_for` is preprocessed differently.
    """
    sides = [TextStatistics(sample) for sample in map(LineSample.from_corpus, (source, target), names, strict=True)]
    parallel_corpus.validate_sides_differ(sides[Side.SOURCE].sample, sides[Side.TARGET].sample, is_same_language=True)
    for side in sides:
        text_statistics.validate_segmented(side, _SEGMENTATION_SUGGESTION)
        text_statistics.validate_tokenized(side, "tokenise it with prepare, and align those tokens")
    if filter_for:
        texts = [sides[Side.SOURCE], TextStatistics(LineSample.from_corpus(*filter_for))]
        text_statistics.validate_same_tokenization(texts)
        text_statistics.validate_same_case(texts, "use the same casing for both")


class ScoredText(NamedTuple):
    """A reference, or the output of one run of a system.

    Attributes:
        name: The file, for error messages.
        lines: The segments. Tokenised text is unescaped.
    """

    name: StrPath
    lines: list[str]


def validate_scored_text(
    references: Sequence[ScoredText], outputs: Sequence[ScoredText], language: str, raw: bool, lowercase: bool
) -> None:
    """Validate the references and system outputs of an evaluation.

    Args:
        references: At least one reference. The other texts are compared with the first.
        outputs: The outputs of all systems and runs.
        language: The declared target language code.
        raw: Whether the texts are declared to be detokenised.
        lowercase: Whether the evaluation ignores letter case.

    Raises:
        ValidationError: A reference has the wrong language, or the texts differ in preprocessing or line order.
    """
    texts = [TextStatistics(LineSample.from_lines(text.lines, text.name)) for text in (*references, *outputs)]
    for reference in texts[: len(references)]:
        validate_text_language(reference.sample, language)
    for text in texts:
        if raw:
            text_statistics.validate_unescaped(text, "detokenise it, or omit `raw`=True")
        else:
            text_statistics.validate_segmented(text, "pass `raw`=True, which scores characters")
    text_statistics.validate_same_tokenization(texts)
    if not lowercase:
        text_statistics.validate_same_case(texts, "use the same casing for both, or pass `lowercase`=True")
    first = references[0]
    reference_index = ReferenceIndex(first.lines, first.name)
    for other in (*references[1:], *outputs):
        parallel_corpus.validate_no_line_offset((first.lines, other.lines), (first.name, other.name))
        reference_index.validate_order(other.lines, other.name)


class ReferenceIndex:
    """The lines of a reference, searchable by similarity. The inverted index is built on first use.

    A low score is no evidence of a wrong order, as a poor system has one too. The evidence is lines that share little
    with their own reference and much with another one. Similarity is the Dice coefficient of two lines' sets of words,
    weighted by inverse document frequency.
    """

    def __init__(self, lines: Sequence[str], name: StrPath) -> None:
        """Index the reference translations `lines`. Error messages call their file `name`."""
        self._lines = lines
        self._name = name
        self._sample = sample_indices(len(lines), _ORDER_SAMPLE_LINES).tolist()
        text = " ".join(lines[index] for index in self._sample)
        self._is_unsegmented = len(text) > _MAX_MEAN_WORD_LENGTH * len(text.split())

    def validate_order(self, lines: Sequence[str], name: StrPath) -> None:
        """Reject translations of which many, or a block of consecutive ones, belong to other reference lines.

        Args:
            lines: One translation for each reference line.
            name: Their file, for the error message.

        Raises:
            ValidationError: The lines are shuffled or sorted, or whole documents have changed position.
        """
        matches = self._find_displaced_lines(lines)
        if self._is_evidence(matches):
            index, reference_index = next(iter(matches.items()))
            raise create_input_error(
                f"{name} is in another order than {self._name}: {len(matches):,} of {len(self._sample):,} sampled "
                f"lines match another reference line, such as line {index + 1:,} ({quote_line(lines[index])}), which "
                f"matches line {reference_index + 1:,} ({quote_line(self._lines[reference_index])}); restore the order"
            )

    def _is_evidence(self, indices: Collection[int]) -> bool:
        """Return whether the sampled lines at `indices` are too many, overall or in one window, to be coincidence."""
        is_displaced = [index in indices for index in self._sample]
        max_window_count = np.convolve(is_displaced, np.ones(_WINDOW_LINES)).max()
        min_count = max(_MIN_DISPLACED_LINES, _MIN_DISPLACED_FRACTION * len(self._sample))
        return bool(len(indices) >= min_count or max_window_count >= _MIN_DISPLACED_LINES)

    def _find_displaced_lines(self, lines: Sequence[str]) -> dict[int, int]:
        """Map the index of each displaced line in a sample of `lines` to that of its reference, the best match first.

        A reference line counts once, so a system that repeats one sentence has at most one displaced line.
        """
        candidates = {}
        for index in self._sample:
            terms = self._extract_terms(lines[index])
            if len(terms & self._sample_terms[index]) < _MAX_SHARED_FRACTION * len(terms):
                candidates[index] = terms
        if not self._is_evidence(candidates):
            return {}

        matches = []
        for index, terms in candidates.items():
            similarities = self._compute_similarities(terms)
            best_index = int(similarities.argmax())
            if similarities[best_index] >= max(_MIN_SIMILARITY, _MIN_SIMILARITY_RATIO * similarities[index]):
                matches.append((similarities[best_index], index, best_index))
        indices_by_reference: dict[int, int] = {}
        for _, index, reference_index in sorted(matches, reverse=True):
            indices_by_reference.setdefault(reference_index, index)
        return {index: reference_index for reference_index, index in indices_by_reference.items()}

    def _extract_terms(self, line: str) -> set[str]:
        """Return the lower-cased words of `line`, or its character bigrams if the reference is unsegmented."""
        if self._is_unsegmented:
            return set(map("".join, pairwise("".join(line.lower().split()))))
        return set(_WORD_PATTERN.findall(line.lower()))

    def _compute_similarities(self, terms: set[str]) -> np.ndarray:
        """Return the similarity of a line with `terms` to each reference line."""
        shared_weights = np.zeros(len(self._lines))
        total_weight = 0.0
        for term in sorted(terms):
            indices: np.ndarray | list[int] = self._postings.get(term, [])
            weight = self._compute_weight(len(indices))
            shared_weights[indices] += weight
            total_weight += weight
        return 2 * shared_weights / (total_weight + self._line_weights)

    def _compute_weight(self, line_count: int) -> float:
        """Return the inverse document frequency of a term that `line_count` reference lines contain."""
        return math.log((len(self._lines) + 1) / max(line_count, 1))

    @cached_property
    def _sample_terms(self) -> dict[int, set[str]]:
        """The terms of each sampled reference line, by its index."""
        return {index: self._extract_terms(self._lines[index]) for index in self._sample}

    @cached_property
    def _postings(self) -> dict[str, np.ndarray]:
        """The indices of the reference lines that contain each term."""
        postings = defaultdict(list)
        for index, line in enumerate(self._lines):
            for term in self._extract_terms(line):
                postings[term].append(index)
        return {term: np.array(postings[term]) for term in sorted(postings)}

    @cached_property
    def _line_weights(self) -> np.ndarray:
        """The total weight of each reference line's terms."""
        weights = [self._compute_weight(len(indices)) for indices in self._postings.values()]
        counts = list(map(len, self._postings.values()))
        indices: np.ndarray = np.concatenate([np.zeros(0, np.int64), *self._postings.values()])
        return np.bincount(indices, np.repeat(weights, counts), len(self._lines))
