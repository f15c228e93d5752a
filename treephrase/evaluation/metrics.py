"""BLEU, chrF, TER, NIST and METEOR behind one interface.

A metric reduces each sentence to additive sufficient statistics and scores their sum, so that the significance tests
can resample sentences without matching them again.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple, Protocol, override

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.metrics.helpers import extract_all_word_ngrams

from moses_integration.runtime.io import StrPath
from moses_integration.text.escapes import split_tokens
from treephrase.evaluation.meteor import Meteor
from treephrase.evaluation.wordnet import WordNetSynonyms, validate_wordnet_language

_NgramCounts = Counter[tuple[str, ...]]

_NIST_ORDER = 5
_NIST_BETA = math.log(2) / math.log(1.5) ** 2  # makes the brevity penalty 0.5 at a length ratio of 2/3
_DEFAULT_TOKENIZER = "13a"
_NON_CJK_UNSPACED_LANGUAGES = ("th", "lo", "km", "my", "shn", "bo", "dz")
UNSPACED_TOKENIZERS = {
    **dict.fromkeys(("zh", "yue", "wuu", "lzh"), "zh"),
    **dict.fromkeys(("ja", "ko"), "char"),  # sacrebleu's default for these requires MeCab
    **dict.fromkeys(_NON_CJK_UNSPACED_LANGUAGES, "char"),
}
"""The name of sacrebleu's tokeniser for each language whose words are not delimited by spaces."""


class Metric(Protocol):
    """A translation metric, bound to the references of one test set."""

    @property
    def signature(self) -> str:
        """The settings that are needed to reproduce the score, in sacrebleu's format."""

    def compute_statistics(self, sentence_index: int, hypothesis: str) -> Sequence[float]:
        """Return the sufficient statistics of `hypothesis`, a translation of sentence `sentence_index`."""

    def compute_score(self, totals: np.ndarray) -> float:
        """Return the corpus score for `totals`, the sum of the sentences' statistics."""


@dataclass(frozen=True)
class ReferenceSet:
    """The references of one test set, and how text is compared with them.

    Attributes:
        texts: The reference texts, each with one line per sentence.
        language: Their language.
        raw: Whether the text is detokenised.
        lowercase: Whether letter case is ignored.
    """

    texts: list[list[str]]
    language: str
    raw: bool
    lowercase: bool

    @property
    def tokenizer_name(self) -> str:
        """The name of sacrebleu's tokeniser for this text."""
        return UNSPACED_TOKENIZERS.get(self.language, _DEFAULT_TOKENIZER) if self.raw else _DEFAULT_TOKENIZER


class _SacrebleuMetric:
    """A `Metric` from sacrebleu. It calls private methods, since no public one returns a sentence's statistics."""

    def __init__(self, metric: BLEU | CHRF | TER) -> None:
        self._metric = metric
        self.signature = str(metric.get_signature())

    def compute_statistics(self, sentence_index: int, hypothesis: str) -> Sequence[float]:
        metric = self._metric
        return metric._compute_segment_statistics(
            metric._preprocess_segment(hypothesis), metric._ref_cache[sentence_index]
        )

    def compute_score(self, totals: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(totals.tolist()).score


class _CharacterTer(_SacrebleuMetric):
    """TER over characters, for the scripts without spaces that sacrebleu's TER does not segment."""

    def __init__(self, texts: list[list[str]]) -> None:
        super().__init__(TER(references=[list(map(" ".join, text)) for text in texts]))
        self.signature += "|split:char"

    @override
    def compute_statistics(self, sentence_index: int, hypothesis: str) -> Sequence[float]:
        return super().compute_statistics(sentence_index, " ".join(hypothesis))


class _NistReference(NamedTuple):
    """The references of one sentence: each n-gram's maximum count in any of them, and their mean length."""

    ngrams: _NgramCounts
    length: float


class Nist:
    """NIST (Doddington 2002) as a `Metric`, computed as by ``mteval-v13a.pl -c``.

    An n-gram's information weight is -log2 p(last word | preceding words), estimated from all references.

    Args:
        references: The reference texts, each with one line per sentence.
        tokenize: The function that returns a line's tokens, separated by spaces.
        settings: The fields of the signature that describe `tokenize`.
    """

    def __init__(self, references: Sequence[Sequence[str]], tokenize: Callable[[str], str], settings: str) -> None:
        self.signature = f"nrefs:{len(references)}|{settings}|order:{_NIST_ORDER}"
        self._tokenize = tokenize
        self._references: list[_NistReference] = []
        corpus_counts: _NgramCounts = Counter()  # the count of the empty n-gram is the number of words
        for translations in zip(*references, strict=True):
            ngram_counts, lengths = zip(*map(self._count_ngrams, translations), strict=True)
            self._references.append(_NistReference(reduce(or_, ngram_counts), sum(lengths) / len(lengths)))
            for counts in ngram_counts:
                corpus_counts.update(counts)
            corpus_counts[()] += sum(lengths)
        self._information = {
            ngram: math.log2(corpus_counts[ngram[:-1]] / count) for ngram, count in corpus_counts.items() if ngram
        }

    def _count_ngrams(self, line: str) -> tuple[_NgramCounts, int]:
        """Return the n-gram counts of `line`, and its number of tokens."""
        return extract_all_word_ngrams(self._tokenize(line), 1, _NIST_ORDER)

    def compute_statistics(self, sentence_index: int, hypothesis: str) -> list[float]:
        """Compute the sufficient statistics of one sentence.

        Args:
            sentence_index: The sentence's index in the references.
            hypothesis: Its translation.

        Returns:
            The matched information of each order, the number of n-grams of each order, and the mean reference length.
        """
        ngrams, length = self._count_ngrams(hypothesis)
        reference = self._references[sentence_index]
        matched_information = [0.0] * _NIST_ORDER
        for ngram, count in ngrams.items():
            if ngram in reference.ngrams:
                matched_information[len(ngram) - 1] += min(count, reference.ngrams[ngram]) * self._information[ngram]
        return [*matched_information, *(max(0, length - n) for n in range(_NIST_ORDER)), reference.length]

    def compute_score(self, totals: np.ndarray) -> float:
        """Return the corpus score for `totals`, the sum of the sentences' statistics."""
        *sums, reference_length = totals.tolist()
        matched_information = sums[:_NIST_ORDER]
        ngram_counts = sums[_NIST_ORDER:]
        if not ngram_counts[0] or not reference_length:
            return 0.0
        brevity_penalty = math.exp(-_NIST_BETA * math.log(min(1, ngram_counts[0] / reference_length)) ** 2)
        return brevity_penalty * sum(
            information / max(1, count) for information, count in zip(matched_information, ngram_counts, strict=True)
        )


def build_metric(name: str, references: ReferenceSet, wordnet: StrPath | None = None) -> Metric:
    """Build a metric for one test set.

    Args:
        name: One of `treephrase.defaults.METRICS`.
        references: The test set's references.
        wordnet: A WordNet directory, with which METEOR matches synonyms.

    Returns:
        The metric.

    Raises:
        ValidationError: METEOR is to use `wordnet`, and that is corrupt or the references are not in English.
    """
    texts = references.texts
    if name == "bleu":
        return _SacrebleuMetric(BLEU(references.lowercase, tokenize=references.tokenizer_name, references=texts))
    if name == "chrf":
        return _SacrebleuMetric(CHRF(lowercase=references.lowercase, references=texts))
    if name == "chrf++":
        return _SacrebleuMetric(CHRF(word_order=2, lowercase=references.lowercase, references=texts))
    if name == "ter":
        return _build_ter(references)
    if name == "nist":
        return _build_nist(references)
    return _build_meteor(references, wordnet)


def _build_ter(references: ReferenceSet) -> Metric:
    if references.raw and references.language in _NON_CJK_UNSPACED_LANGUAGES:
        return _CharacterTer(references.texts)
    is_cjk = references.tokenizer_name != _DEFAULT_TOKENIZER
    return _SacrebleuMetric(TER(normalized=is_cjk, asian_support=is_cjk, references=references.texts))


def _build_nist(references: ReferenceSet) -> Metric:
    tokenize = BLEU(tokenize=references.tokenizer_name).tokenizer
    if references.lowercase:
        return Nist(references.texts, lambda line: tokenize(line.lower()), f"case:lc|tok:{references.tokenizer_name}")
    return Nist(references.texts, tokenize, f"case:mixed|tok:{references.tokenizer_name}")


def _build_meteor(references: ReferenceSet, wordnet: StrPath | None) -> Metric:
    synonyms = None
    if wordnet:
        validate_wordnet_language(references.language)
        synonyms = WordNetSynonyms(wordnet)
    if not references.raw:
        return Meteor(references.texts, references.language, split_tokens, "none", synonyms)
    tokenizer_name = references.tokenizer_name
    tokenize = BLEU(tokenize=tokenizer_name).tokenizer
    return Meteor(references.texts, references.language, lambda line: tokenize(line).split(), tokenizer_name, synonyms)
