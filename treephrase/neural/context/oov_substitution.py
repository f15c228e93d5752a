"""Substitution of out-of-vocabulary (OOV) words: inflection back-off and compound splitting (Koehn and Knight 2003).

The method is language-independent. Suffix alternations are learned from the words that share a stem.

>>> stems = ["markt", "preis", "gesetz", "bericht", "problem"]
>>> counts = {"vertrag": 9} | {stem: 9 for stem in stems} | {stem + "es": 3 for stem in stems}
>>> substitution = OovSubstitution.from_word_counts(counts)
>>> [substitution.get_substitutes(word) for word in ("vertrages", "gesetzesproblem", "markt-preis", "obama")]
[('vertrag',), ('gesetz', 'problem'), ('markt', 'preis'), ()]
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from moses_integration.text.corpus import Corpus

# Lengths are in characters.
_MIN_STEM_LENGTH = 5
_MAX_SUFFIX_LENGTH = 3
_MIN_STEM_COUNT = 5  # of a suffix alternation
_MIN_RELATIVE_STEM_COUNT = 0.04  # the same, as a fraction of the most frequent alternation's count
_MIN_SEGMENT_LENGTH = 4
_MAX_SEGMENT_COUNT = 3
_MIN_SEGMENT_FREQUENCY = 3
_MIN_COMPOUND_LENGTH = 11  # shorter words are too often names
_MAX_WORD_LENGTH = 60
_MIN_SUBSTITUTION_RATE = 0.01  # the expected fraction of a new text's tokens that have substitutes
_SINGLETON_SAMPLE_SIZE = 1_000


@dataclass(frozen=True)
class OovSubstitution:
    """Maps an OOV word to in-vocabulary words. The field names are stored in model files.

    Attributes:
        counts: The frequency of each word of the training corpus.
        changes: The suffix alternations as (old suffix, new suffix), in descending order of their number of stems.
    """

    counts: Mapping[str, int]
    changes: Sequence[Sequence[str]]

    @classmethod
    def from_word_counts(cls, word_counts: Mapping[str, int]) -> OovSubstitution:
        """Learn the suffix alternations of the vocabulary `word_counts`, which the result references without a copy."""
        suffixes_by_stem = defaultdict(list)
        for word in filter(str.isalpha, word_counts):
            for stem_length in range(max(_MIN_STEM_LENGTH, len(word) - _MAX_SUFFIX_LENGTH), len(word) + 1):
                suffixes_by_stem[word[:stem_length]].append(word[stem_length:])
        stem_counts = Counter(
            (old_suffix, new_suffix)
            for suffixes in suffixes_by_stem.values()
            for old_suffix, new_suffix in permutations(suffixes, 2)
            if old_suffix[:1] != new_suffix[:1]
        )
        min_count = max(_MIN_STEM_COUNT, _MIN_RELATIVE_STEM_COUNT * max(stem_counts.values(), default=0))
        alternations = [alternation for alternation, count in stem_counts.items() if count >= min_count]
        return cls(word_counts, sorted(alternations, key=lambda alternation: (-stem_counts[alternation], alternation)))

    def get_substitutes(self, word: str) -> tuple[str, ...]:
        """Return the in-vocabulary words that replace `word`, or none if it is in the vocabulary or has no analysis."""
        segments = word.split("-")
        if word in self.counts or len(word) > _MAX_WORD_LENGTH or not all(map(str.isalpha, segments)):
            return ()
        analyses = [
            self._find_form(segment) or self._split_compound(segment, _MAX_SEGMENT_COUNT) for segment in segments
        ]
        return tuple(substitute for analysis in analyses for substitute in analysis) if all(analyses) else ()

    def _find_form(self, word: str, min_frequency: int = 1) -> tuple[str, ...]:
        """Return the first form of `word` that has `min_frequency` as a 1-tuple, or an empty tuple."""
        return next(((form,) for form in self._iter_forms(word) if self.counts.get(form, 0) >= min_frequency), ())

    def _iter_forms(self, word: str) -> Iterator[str]:
        """Yield `word`, and then the result of each suffix alternation that applies to it."""
        yield word
        for old_suffix, new_suffix in self.changes:
            if word.endswith(old_suffix) and len(word) - len(old_suffix) >= _MIN_STEM_LENGTH:
                yield word.removesuffix(old_suffix) + new_suffix

    def _split_compound(self, word: str, max_segments: int) -> tuple[str, ...]:
        """Return the split of `word` that has the fewest segments and then the longest head, or an empty tuple."""
        if len(word) < _MIN_COMPOUND_LENGTH or max_segments < 2:
            return ()
        starts = range(_MIN_SEGMENT_LENGTH, len(word) - _MIN_SEGMENT_LENGTH + 1)
        heads = [
            (word[:start], head) for start in starts if (head := self._find_form(word[start:], _MIN_SEGMENT_FREQUENCY))
        ]
        splits = [(*modifier, *head) for prefix, head in heads if (modifier := self._find_modifier(prefix))]
        splits += [
            (*modifiers, *head)
            for prefix, head in heads
            if (modifiers := self._split_compound(prefix, max_segments - 1))
        ]
        return splits[0] if splits else ()

    def _find_modifier(self, segment: str) -> tuple[str, ...]:
        """Return the most frequent word that is `segment` with or without its linking morpheme, or an empty tuple."""
        word = max(filter(segment.startswith, self._iter_forms(segment)), key=lambda form: self.counts.get(form, 0))
        return (word,) if self.counts.get(word, 0) >= _MIN_SEGMENT_FREQUENCY else ()


def learn_oov_substitution(source: Corpus) -> OovSubstitution | None:
    """Learn an OOV substitution, if the corpus shows that new text needs one.

    The singletons estimate how frequent OOV words are in new text, and what they look like (Good 1953).

    Args:
        source: The source side of the training corpus.

    Returns:
        The substitution, or None if it would apply too rarely to justify the risk of mistaking a name for a word.
    """
    word_counts = dict(sorted(source.count_words().items()))
    substitution = OovSubstitution.from_word_counts(word_counts)
    singletons = [word for word, count in word_counts.items() if count == 1]
    sample = singletons[:: len(singletons) // _SINGLETON_SAMPLE_SIZE + 1]
    substituted_count = 0
    for word in sample:
        del word_counts[word]  # leave-one-out: `substitution` shares this dictionary
        substituted_count += bool(substitution.get_substitutes(word))
        word_counts[word] = 1
    substitution_rate = substituted_count / max(len(sample), 1) * len(singletons) / max(len(source.ids), 1)
    return substitution if substitution_rate >= _MIN_SUBSTITUTION_RATE else None
