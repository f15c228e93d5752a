"""The classic METEOR (Lavie and Agarwal 2007): exact, stem and synonym matches, summed over the corpus."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import snowballstemmer

from treephrase.evaluation.wordnet import WordNetSynonyms

_KeyFunction = Callable[[str], Iterable[str]]
"""One matching stage, which maps a word to keys such as its stem. Two words match if they have a key in common."""

_Match = tuple[int, int]
"""A position in the hypothesis and a position in the reference."""

_ALPHA = 0.9  # the weight of recall against precision
_BETA = 3.0  # the exponent of the fragmentation penalty
_GAMMA = 0.5  # the maximum fragmentation penalty
# The k-th instance of a key in the hypothesis may match only the reference's instances within this distance of k,
# which bounds the time on repetitive text.
_MATCH_WINDOW = 40
_STEMMERS = {
    **{"ar": "arabic", "ca": "catalan", "da": "danish", "de": "german", "el": "greek", "en": "english"},
    **{"es": "spanish", "et": "estonian", "eu": "basque", "fi": "finnish", "fr": "french", "ga": "irish"},
    **{"hi": "hindi", "hu": "hungarian", "hy": "armenian", "id": "indonesian", "it": "italian"},
    **{"lt": "lithuanian", "nb": "norwegian", "ne": "nepali", "nl": "dutch", "no": "norwegian", "pl": "polish"},
    **{"pt": "portuguese", "ro": "romanian", "ru": "russian", "sr": "serbian", "sv": "swedish", "ta": "tamil"},
    **{"tr": "turkish", "yi": "yiddish"},
}


class MeteorStatistics(NamedTuple):
    """METEOR's sufficient statistics for a sentence or a corpus.

    Attributes:
        matches: The number of matched words.
        chunks: The number of maximal sequences of matches that are contiguous on both sides. A hypothesis that
            matches the whole reference in order counts 0.
        length: The number of words in the hypothesis.
        reference_length: The number of words in the reference.
    """

    matches: int
    chunks: int
    length: int
    reference_length: int

    def compute_score(self) -> float:
        """Return the weighted harmonic mean of precision and recall with the fragmentation penalty, in per cent.

        >>> statistics = MeteorStatistics(matches=4, chunks=2, length=5, reference_length=5)
        >>> statistics.compute_score()  # 80 * (1 - 0.5 * (2 / 4) ** 3)
        75.0
        """
        if not self.matches:
            return 0.0
        f_mean = self.matches / (_ALPHA * self.reference_length + (1 - _ALPHA) * self.length)
        return 100 * f_mean * (1 - _GAMMA * (self.chunks / self.matches) ** _BETA)


class Meteor:
    """METEOR as a `Metric`. It ignores letter case, and scores each sentence against its best reference.

    Args:
        references: The reference texts, each with one line per sentence.
        language: The language, which selects the Snowball stemmer. If there is none, stems are not matched.
        tokenize: The function that splits a line into words.
        tokenizer_name: The name of `tokenize` in the signature.
        synonyms: WordNet, or None to match no synonyms.
    """

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        language: str,
        tokenize: Callable[[str], list[str]],
        tokenizer_name: str,
        synonyms: WordNetSynonyms | None,
    ) -> None:
        self._stages: dict[str, _KeyFunction] = {"exact": lambda word: (word,)}
        versions = []
        algorithm = _STEMMERS.get(language)
        if algorithm in snowballstemmer.algorithms():
            stemmer = snowballstemmer.stemmer(algorithm)
            self._stages[f"snowball-{algorithm}"] = cache(lambda word: (stemmer.stemWord(word),))
            # snowballstemmer delegates to PyStemmer if that is installed.
            package = "PyStemmer" if type(stemmer).__module__ == "Stemmer" else "snowballstemmer"
            versions.append(f"stemmer:{package}-{version(package)}")
        if synonyms:
            self._stages["wordnet"] = cache(synonyms.get_synsets)
            versions.append(f"wordnet:{synonyms.version}")
        matching = f"nrefs:{len(references)}|case:lc|tok:{tokenizer_name}|match:{'+'.join(self._stages)}"
        self.signature = "|".join([matching, f"alpha:{_ALPHA}|beta:{_BETA}|gamma:{_GAMMA}", *versions])
        self._tokenize = tokenize
        self._references = [[tokenize(line.lower()) for line in lines] for lines in zip(*references, strict=True)]

    def compute_statistics(self, sentence_index: int, hypothesis: str) -> list[int]:
        """Return the fields of `MeteorStatistics` for `hypothesis`, a translation of sentence `sentence_index`."""
        words = self._tokenize(hypothesis.lower())
        candidates = [self._match_reference(words, reference) for reference in self._references[sentence_index]]
        return list(max(candidates, key=MeteorStatistics.compute_score))

    def compute_score(self, totals: np.ndarray) -> float:
        """Return the corpus score for `totals`, the sum of the sentences' statistics."""
        return MeteorStatistics(*totals.tolist()).compute_score()

    def _match_reference(self, hypothesis: list[str], reference: list[str]) -> MeteorStatistics:
        alignment: dict[int, int] = {}  # from hypothesis positions to reference positions
        for get_keys in self._stages.values():
            _extend_alignment(_find_candidate_matches(hypothesis, reference, get_keys), alignment)
        chunk_count = sum(alignment.get(i - 1) != j - 1 for i, j in alignment.items())
        is_perfect = chunk_count == 1 and len(alignment) == len(hypothesis) == len(reference)
        return MeteorStatistics(len(alignment), 0 if is_perfect else chunk_count, len(hypothesis), len(reference))


def _find_candidate_matches(hypothesis: list[str], reference: list[str], get_keys: _KeyFunction) -> list[_Match]:
    """Return the sorted positions of the word pairs that have a key in common."""
    positions_by_key = defaultdict(list)
    for j, word in enumerate(reference):
        for key in get_keys(word):
            positions_by_key[key].append(j)
    matches = []
    key_counts = Counter[str]()
    for i, word in enumerate(hypothesis):
        positions: set[int] = set()
        for key in get_keys(word):
            if key in positions_by_key:
                positions.update(
                    positions_by_key[key][max(0, key_counts[key] - _MATCH_WINDOW) : key_counts[key] + _MATCH_WINDOW]
                )
                key_counts[key] += 1
        matches += [(i, j) for j in sorted(positions)]
    return matches


def _extend_alignment(matches: list[_Match], alignment: dict[int, int]) -> None:
    """Add `matches` between unaligned words to `alignment`: greedily, the longest chunks first, to get few chunks."""
    chunk_starts: dict[_Match, _Match] = {}
    for i, j in matches:
        chunk_starts[i, j] = chunk_starts.get((i - 1, j - 1), (i, j))
    chunk_lengths = Counter(chunk_starts.values())

    def get_sort_key(match: _Match) -> tuple[int, int]:
        i, j = match
        return -chunk_lengths[chunk_starts[match]], abs(j - i)

    aligned_reference_positions = set(alignment.values())
    for i, j in sorted(matches, key=get_sort_key):
        if i not in alignment and j not in aligned_reference_positions:
            alignment[i] = j
            aligned_reference_positions.add(j)
