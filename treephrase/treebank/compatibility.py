"""Checks that a treebank matches a corpus or a model, and normalisation of its leaves to a model's vocabulary.

Where the corpus is available, leaves are compared with its tokens by position (`validate_leaves`). Where there is only
a phrase table or a lexicon, the vocabularies are compared (`validate_vocabulary_match`), and the leaves are mapped to
the model's word forms (`match_vocabulary`).
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from moses_integration.alignment.lexicon import Lexicon
from moses_integration.runtime.io import StrPath, validate_parallel
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus, WordIds
from moses_integration.text.escapes import unescape
from moses_integration.text.truecaser import Truecaser, detect_model_case
from parser.trees.bracket_reader import TreeBatch
from parser.trees.tree import PENN_ESCAPES, unescape_brackets
from treephrase.defaults import SIDES, Side
from treephrase.errors import ValidationError

WordCounts = Mapping[str, int]

_MIN_VOCABULARY_OVERLAP = 0.4
_TOKENIZATION_PATTERNS = {
    "punctuation attached to words": re.compile(r"\w[,;?!]$"),
    "subword pieces": re.compile(r"@@$|^▁"),
    "words joined by underscores": re.compile(r"[^\W\d_]_[^\W\d_]"),
    "Penn Treebank contractions": re.compile(r"^n't$"),
    "split hyphens": re.compile(r"^@-@$"),
}
"""Token patterns that identify a tokenisation scheme. Each matches only tokens with a non-alphabetic character."""

# Two texts are tokenised differently if some pattern passes all three of these thresholds.
_MIN_PATTERN_FRACTION = 0.002  # the higher of the two texts' fractions of matching tokens
_MIN_EXPECTED_MATCHES = 10  # the number of matches that the smaller text would have at that fraction
_MIN_FRACTION_RATIO = 20  # the higher fraction divided by the lower one
_MAX_EXAMPLE_WORDS = 4

_LOWERCASE_PENN_ESCAPES = {escaped.lower(): word for escaped, word in PENN_ESCAPES.items()}
_ASCII_QUOTES = str.maketrans("“”„«»‘’", '"""""' + "''")
_IRISH_PREFIX = re.compile(r"^([nt])-(?=[aeiouáéíóú])")


def validate_vocabulary_match(
    text_counts: Sequence[WordCounts], model_counts: Sequence[WordCounts], model_name: str
) -> None:
    """Check that a parallel text has the languages and the tokenisation of a model.

    Args:
        text_counts: The word counts of the text's source and target side.
        model_counts: The same for the model.
        model_name: The model's name in error messages, as in ``the lexicon model/lex``.

    Raises:
        ValidationError: The sides are swapped, or a side is in another language or is tokenised differently.
    """
    text_words, model_words = (
        [_count_lowercase_words(counts) for counts in sides] for sides in (text_counts, model_counts)
    )
    overlaps = list(map(_compute_overlap, text_words, model_words, strict=True))
    swapped_overlaps = list(map(_compute_overlap, text_words, reversed(model_words), strict=True))
    if sum(swapped_overlaps) > sum(overlaps) and min(swapped_overlaps) >= _MIN_VOCABULARY_OVERLAP:
        raise ValidationError(
            f"the sides are swapped relative to {model_name}: their vocabulary overlap with it is "
            f"{overlaps[Side.SOURCE]:.0%} and {overlaps[Side.TARGET]:.0%} in this order, but "
            f"{swapped_overlaps[Side.SOURCE]:.0%} and {swapped_overlaps[Side.TARGET]:.0%} in the reverse order"
        )
    for side_name, text_side, model_side, overlap in zip(SIDES, text_counts, model_counts, overlaps, strict=True):
        if overlap < _MIN_VOCABULARY_OVERLAP:
            raise ValidationError(
                f"the {side_name} side seems to be in another language than {model_name}: their vocabulary overlap is "
                f"{overlap:.0%}. The most frequent words are {_format_examples(text_side)} in the text, and "
                f"{_format_examples(model_side)} in the model"
            )
        _validate_tokenization(text_side, model_side, side_name, model_name)


def _validate_tokenization(text_counts: WordCounts, model_counts: WordCounts, side_name: str, model_name: str) -> None:
    """Raise ValidationError if one of `_TOKENIZATION_PATTERNS` is frequent in only one of the two vocabularies."""
    token_counts = [sum(counts.values()) for counts in (text_counts, model_counts)]
    candidates = [
        {word: count for word, count in counts.items() if not word.isalpha()} for counts in (text_counts, model_counts)
    ]
    for description, pattern in _TOKENIZATION_PATTERNS.items():
        matches = [{word: count for word, count in counts.items() if pattern.search(word)} for counts in candidates]
        fractions = [sum(counts.values()) / total for counts, total in zip(matches, token_counts, strict=True)]
        lower, higher = sorted(fractions)
        is_frequent = higher > _MIN_PATTERN_FRACTION and higher * min(token_counts) >= _MIN_EXPECTED_MATCHES
        if is_frequent and higher > _MIN_FRACTION_RATIO * lower:
            examples = _format_examples(matches[fractions.index(higher)])
            raise ValidationError(
                f"the {side_name} side is tokenised differently from {model_name}: {description}, such as {examples}, "
                f"are {fractions[0]:.1%} of the tokens in the text and {fractions[1]:.1%} in the model"
            )


def read_validated_lexicon(prefix: StrPath | None, corpora: Sequence[Corpus]) -> Lexicon | None:
    """Read user-supplied lexical translation tables, and check that they match a corpus.

    Args:
        prefix: The path of ``lex.f2e`` and ``lex.e2f`` without the suffix, or None.
        corpora: The source and the target side of the corpus.

    Returns:
        The lexicon, or None if `prefix` is None.

    Raises:
        ValidationError: The lexicon differs from `corpora` in direction, language, tokenisation or letter case.
    """
    if not prefix:
        return None
    lexicon = Lexicon.read(prefix)
    corpus_counts = [corpus.count_words() for corpus in corpora]
    lexicon_counts = lexicon.count_entries_by_word()
    validate_vocabulary_match(corpus_counts, lexicon_counts, f"the lexicon {prefix}")
    if _has_uppercase(corpus_counts[Side.SOURCE]) != _has_uppercase(lexicon_counts[Side.SOURCE]):
        raise ValidationError(
            f"the corpus and the lexicon {prefix} differ in letter case: one is lower-cased and the other is not"
        )
    return lexicon


def _has_uppercase(counts: WordCounts) -> bool:
    return any(word != word.lower() for word in counts)


def _compute_overlap(first: WordCounts, second: WordCounts) -> float:
    """Return the fraction of one text's tokens that the other has: the larger one, as a text may be a small sample."""
    common_words = first.keys() & second.keys()
    return max(sum(map(counts.__getitem__, common_words)) / max(sum(counts.values()), 1) for counts in (first, second))


def _count_lowercase_words(counts: WordCounts) -> WordCounts:
    """Return the counts of the words that contain a letter, merged by their lower-case form."""
    lowercase_counts: defaultdict[str, int] = defaultdict(int)
    for word, count in _select_alphabetic_words(counts).items():
        lowercase_counts[word.lower()] += count
    return lowercase_counts


def _select_alphabetic_words(counts: WordCounts) -> WordCounts:
    """Return `counts` without punctuation and numbers, which are common to all languages."""
    return {word: count for word, count in counts.items() if word.isalpha() or any(map(str.isalpha, word))}


def _format_examples(counts: WordCounts) -> str:
    """List the most frequent words of `counts`, preferably those with a letter."""
    words = sorted(_select_alphabetic_words(counts) or counts, key=lambda word: -counts[word])
    return ", ".join(map(repr, words[:_MAX_EXAMPLE_WORDS]))


def extract_leaves(trees: TreeBatch) -> Corpus:
    """Return the leaves of `trees` as a corpus, with escaped brackets such as ``-LRB-`` decoded."""
    word_ids = WordIds()
    ids = word_ids.encode_tokens(StringArray.from_lines(trees.word_text.replace(b" ", b"\n")), unescape_brackets)
    return Corpus(list(word_ids), ids, trees.word_offsets)


def restore_surface_form(leaf: str) -> str:
    """Return `leaf` with Penn Treebank and Moses escapes decoded, in Unicode NFC."""
    word = unescape(_LOWERCASE_PENN_ESCAPES.get(leaf.lower(), leaf)).replace("\\/", "/").replace("\\*", "*")
    return unicodedata.normalize("NFC", word)


def _fold_case(word: str) -> str:
    """Return a key that is equal for `word` and for its lower-case form under any language's rules.

    >>> [_fold_case(word) for word in ("IŞIK", "ışık", "İzmir", "tAthair", "t-athair")]
    ['işik', 'işik', 'izmir', 'tathair', 'tathair']
    """
    lowercase = word.lower().replace("i\N{COMBINING DOT ABOVE}", "i").replace("ı", "i")
    return _IRISH_PREFIX.sub(r"\1", lowercase)


@lru_cache(maxsize=1 << 18)
def normalize_token(word: str) -> str:
    """Return a key for `word` that ignores letter case, the style of quotation marks, and single or double escaping.

    A leaf and the corpus token that it came from have equal keys, however the parser changed it.
    """
    return (
        _fold_case(restore_surface_form(restore_surface_form(word)))
        .translate(_ASCII_QUOTES)
        .replace("-lrb-", "(")
        .replace("-rrb-", ")")
    )


def validate_leaves(leaves: Corpus, corpus: Corpus, path: StrPath, line_numbers: np.ndarray) -> None:
    """Check that the leaves of trees are the tokens of a corpus, up to `normalize_token`.

    Args:
        leaves: The leaves of each tree. An empty tree is a failed parse, and matches any sentence.
        corpus: The sentences that were parsed.
        path: The file of trees, for error messages.
        line_numbers: The line on which each tree begins, for error messages.

    Raises:
        ValidationError: The numbers of trees and sentences differ, or a tree's leaves differ from its sentence.
    """
    validate_parallel(("the corpus", len(corpus)), (path, len(leaves)), unit="sentences")
    parsed_indexes = np.flatnonzero(leaves.lengths)
    mismatches = parsed_indexes[leaves.lengths[parsed_indexes] != corpus.lengths[parsed_indexes]]
    if not len(mismatches):
        key_ids = WordIds()
        tokens = corpus.select(parsed_indexes)
        leaf_keys, token_keys = (
            key_ids.encode(map(normalize_token, text.words))[text.ids] for text in (leaves, tokens)
        )
        mismatches = parsed_indexes[compute_row_indexes(tokens.offsets)[leaf_keys != token_keys]]
    for index in mismatches[:1]:
        actual = leaves.get_sentence(index)
        expected = corpus.get_sentence(index)
        is_equal = [
            normalize_token(leaf) == normalize_token(token) for leaf, token in zip(actual, expected, strict=False)
        ]
        position = [*is_equal, False].index(False)
        raise ValidationError(
            f"{path}, line {line_numbers[index]}: the leaves are not the sentence's tokens: from word {position + 1} "
            f"the tree has {' '.join(actual[position : position + 4])!r} and the corpus "
            f"{' '.join(expected[position : position + 4])!r}. "
            "Run the parser on the tokenised text, with its own tokeniser disabled"
        )


def match_vocabulary(leaves: Corpus, vocabulary: WordCounts) -> Corpus:
    """Convert leaves to the escaping and the letter case of a model.

    Args:
        leaves: The leaves of one side of a treebank.
        vocabulary: The model's word counts for that side.

    Returns:
        `leaves` with each word in the form that the model has, or would have if the word were in its vocabulary.
    """
    leaves = leaves.map_words(lambda leaf: leaf if leaf in vocabulary else restore_surface_form(leaf))
    case = detect_model_case(vocabulary, leaves)
    if case == "lower":
        return _lowercase_leaves(vocabulary, leaves)
    if case == "true":
        leaves = Truecaser.train(leaves)(leaves)
    preferred_forms = {word.lower(): word for word in sorted(vocabulary, key=vocabulary.__getitem__)}  # most frequent
    return leaves.map_words(lambda leaf: leaf if leaf in vocabulary else preferred_forms.get(leaf.lower(), leaf))


def _lowercase_leaves(vocabulary: WordCounts, leaves: Corpus) -> Corpus:
    """Lower-case `leaves`. Where that depends on the language, as for Turkish I, use the form in `vocabulary`."""
    oov_words = {leaf for leaf in leaves.words if leaf != leaf.lower() and leaf.lower() not in vocabulary}
    forms = {_fold_case(word): word for word in sorted(vocabulary, key=vocabulary.__getitem__)} if oov_words else {}
    return leaves.map_words(
        lambda leaf: forms.get(_fold_case(leaf), leaf.lower()) if leaf in oov_words else leaf.lower()
    )
