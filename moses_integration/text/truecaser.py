"""Language-specific case conversion, and Moses' truecasing."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import regex

from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import escape, split_tokens, unescape

_TURKIC_LANGUAGES = ("tr", "az")
_TURKIC_LOWER = str.maketrans("Iİ", "ıi")
_TURKIC_UPPER = str.maketrans("ıi", "Iİ")
_IRISH_PREFIX = regex.compile(r"^([nt])(?=[AEIOUÁÉÍÓÚ])")
_GREEK_ACCENT = "\u0301"
_CASED_LETTER = regex.compile(r"[\p{Ll}\p{Lu}\p{Lt}]")
_SENTENCE_ENDS = frozenset(".:?!")
_DELAYED_SENTENCE_START = frozenset("([]\"'")
"""In Moses' scripts, the word after these tokens can still be the first of a sentence."""


def to_lowercase(word: str, language: str) -> str:
    """Convert `word` to lower case by the rules of `language`.

    >>> to_lowercase("IŞIK", "tr"), to_lowercase("İzmir", "en"), to_lowercase("ΟΔΟΣ", "el")
    ('ışık', 'izmir', 'οδος')
    >>> to_lowercase("tAthair", "ga")
    't-athair'
    """
    if language in _TURKIC_LANGUAGES:
        word = word.translate(_TURKIC_LOWER)
    elif language == "ga":
        word = _IRISH_PREFIX.sub(r"\1-", word)
    return word.replace("İ", "i").lower()


def to_uppercase(word: str, language: str) -> str:
    """Convert `word` to upper case by the rules of `language`."""
    if language in _TURKIC_LANGUAGES:
        word = word.translate(_TURKIC_UPPER)
    elif language == "el":  # upper-case Greek words have no accents
        word = unicodedata.normalize("NFC", unicodedata.normalize("NFD", word).replace(_GREEK_ACCENT, ""))
    return word.upper()


def capitalize_word(word: str, language: str) -> str:
    """Capitalise the first letter of `word` by the rules of `language`, unless a digit precedes it.

    >>> capitalize_word("izmir", "tr"), capitalize_word("ijsland", "nl")
    ('İzmir', 'IJsland')
    >>> capitalize_word("-yes", "en"), capitalize_word("3rd", "en")
    ('-Yes', '3rd')
    """
    start = next((index for index, character in enumerate(word) if character.isalnum()), len(word))
    prefix = word[:start]
    rest = word[start:]
    if language == "nl" and rest.startswith("ij"):
        return f"{prefix}IJ{rest[2:]}"
    if language == "ga" and regex.match(r"[nt]-[aeiouáéíóú]", rest):
        return prefix + rest[0] + rest[2].upper() + rest[3:]
    initial = rest[:1].translate(_TURKIC_UPPER) if language in _TURKIC_LANGUAGES else rest[:1]
    return prefix + initial.title() + rest[1:]


@dataclass(frozen=True)
class Truecaser:
    """An implementation of Moses' train-truecaser.perl and truecase.perl.

    A word is replaced with its most frequent form if it starts a sentence, or if its own form was never seen inside a
    sentence.

    >>> truecaser = Truecaser.train(Corpus.from_sentences([["The", "House", "and", "the", "House"]]))
    >>> list(truecaser(Corpus.from_sentences([["The", "HOUSE", "Votes"]])))
    [['the', 'House', 'Votes']]

    Attributes:
        forms: For each lower-cased word, the counts of its forms, with the most frequent form first.
    """

    forms: Mapping[str, Mapping[str, int]]

    @classmethod
    def train(cls, corpus: Corpus) -> Truecaser:
        """Count the forms of the tokens of `corpus` that do not start a sentence."""
        is_end = _mask_tokens(corpus, _SENTENCE_ENDS)
        is_start = np.roll(is_end, 1)
        is_start[_find_first_in_lines(corpus, ~_mask_tokens(corpus, _DELAYED_SENTENCE_START))] = True
        counts = np.bincount(corpus.ids[~is_start], minlength=len(corpus.words)).tolist()
        forms: dict[str, Counter[str]] = defaultdict(Counter)
        for word, count in sorted(zip(corpus.words, counts, strict=True), reverse=True):
            if count and _CASED_LETTER.search(word):
                forms[word.lower()][word] = count
        return cls({word: dict(form_counts.most_common()) for word, form_counts in forms.items()})

    @classmethod
    def read(cls, path: StrPath) -> Truecaser:
        """Read the Moses model at `path`, whose lines are like ``the (90/100) The (10)``. The counts are ignored."""
        entries = (tokens[::2] for tokens in map(split_tokens, map(unescape, iter_lines(path))) if tokens)
        return cls({forms[0].lower(): dict.fromkeys(forms, 1) for forms in entries})

    def format_lines(self) -> list[str]:
        """Return the lines of a model file in Moses' format."""
        lines = []
        for forms in self.forms.values():
            (best_form, best_count), *others = forms.items()
            fields = [
                f"{best_form} ({best_count}/{sum(forms.values())})",
                *(f"{form} ({count})" for form, count in others),
            ]
            lines.append(escape(" ".join(fields)))
        return lines

    def get_best_form(self, word: str) -> str:
        """Return the most frequent form of `word`, or `word` itself if it is unknown."""
        return next(iter(self.forms.get(word.lower(), [word])))

    def __call__(self, corpus: Corpus) -> Corpus:
        """Truecase `corpus`."""
        can_start = ~_mask_tokens(corpus, _DELAYED_SENTENCE_START)
        is_unseen = np.array([word not in self.forms.get(word.lower(), ()) for word in corpus.words], bool)
        is_replaced = is_unseen[corpus.ids]
        is_replaced[_find_first_in_lines(corpus, can_start)] = True
        positions = np.flatnonzero(can_start)
        is_replaced[positions[1:][_mask_tokens(corpus, _SENTENCE_ENDS)[positions[:-1]]]] = True
        return corpus.map_words(self.get_best_form, np.flatnonzero(is_replaced))

    def truecase_sentence_starts(self, corpus: Corpus) -> Corpus:
        """Truecase only the sentence-initial words of `corpus`, for a model of version 0.1.0: it has no other forms."""
        return corpus.map_words(self.get_best_form, find_sentence_starts(corpus))


def _mask_tokens(corpus: Corpus, words: Collection[str]) -> np.ndarray:
    """Return a mask of the tokens of `corpus` that are in `words`."""
    return np.array([word in words for word in corpus.words], bool)[corpus.ids]


def _find_first_in_lines(corpus: Corpus, mask: np.ndarray) -> np.ndarray:
    """Return the first position of each line at which `mask` is true."""
    positions = np.flatnonzero(mask)
    return positions[np.diff(compute_row_indexes(corpus.offsets)[positions], prepend=-1) > 0]


def find_sentence_starts(corpus: Corpus) -> np.ndarray:
    """Return the position in `corpus` of the first alphanumeric token of each line, and after each of ``.:?!``."""
    is_word = np.array([any(map(str.isalnum, word)) for word in corpus.words], bool)[corpus.ids]
    is_end = _mask_tokens(corpus, _SENTENCE_ENDS)
    positions = np.flatnonzero(is_word | is_end)
    is_start = np.diff(compute_row_indexes(corpus.offsets)[positions], prepend=-1) > 0
    is_start[1:] |= is_end[positions[:-1]]
    return positions[is_start & is_word[positions]]


def detect_model_case(vocabulary: Collection[str], corpus: Corpus) -> str:
    """Detect how the training corpus of a model was cased.

    A truecased model lacks the forms that are capitalised only because they start a sentence.

    Args:
        vocabulary: The model's words.
        corpus: Text in the same language, with its original case.

    Returns:
        The casing that makes `corpus` match the model: ``lower``, ``true`` or ``keep``.
    """
    if all(word == word.lower() for word in vocabulary):
        return "lower"
    truecaser = Truecaser.train(corpus)
    kept_count = truecased_count = 0
    for word in (corpus.words[word_id] for word_id in np.unique(corpus.ids[find_sentence_starts(corpus)])):
        if (best_form := truecaser.get_best_form(word)) != word:
            kept_count += word in vocabulary
            truecased_count += word not in vocabulary and best_form in vocabulary
    return "true" if truecased_count > kept_count / 4 else "keep"
