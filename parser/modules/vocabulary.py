"""A parser's vocabularies of word features, POS tags and labels.

A feature is a string whose first letter is its type: ``w`` for the whole word, ``c`` for its shape, ``s`` for a suffix,
``p`` for a prefix, and ``b`` for a subword.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
lazy from tokenizers import Tokenizer, models, trainers

from parser.config import Architecture
from parser.trees.tree import Tree, UnaryChain, get_unary_chains

PADDING_ID = 0
BOUNDARY_ID = 1
WORD_FEATURE_PREFIX = "w"

_SUBWORD_FEATURE_PREFIX = "b"
_RESERVED_FEATURES = ["<absent>", "<boundary>"]  # at PADDING_ID and BOUNDARY_ID
_UNKNOWN_FEATURE = "<unknown>"
_CHARACTER_NORMALIZATION = str.maketrans("“”„«»‘’–—0123456789", '"""""\'\'--0000000000')
_EXCESS_REPEATS = re.compile(r"(.)(?=\1\1)")
_BPE_MERGES = 1_000
_END_OF_WORD = "▁"
_MAX_SUBWORDS_PER_WORD = 16
_WORD_CACHE_SIZE = 200_000


def compute_word_shape(word: str) -> str:
    """Return `word` with ``A`` for an upper-case letter and ``a`` for any other letter, and runs shortened to two.

    >>> compute_word_shape("McDonald's"), compute_word_shape("vote")
    ("AaAaa'a", 'aa')
    """
    if word.isascii() and word.isalpha() and word.islower():  # the most frequent shape, at a tenth of the cost
        return "a" * min(len(word), 2)
    character_classes = ["A" if char.isupper() else "a" if char.isalpha() else char for char in word]
    return _EXCESS_REPEATS.sub("", "".join(character_classes))


def _extract_orthographic_features(word: str) -> list[str]:
    """Return the features for the normalised `word`, its shape, its suffixes and its prefixes."""
    word = word.translate(_CHARACTER_NORMALIZATION)
    lowercased = word.lower()
    suffixes = ["s" + lowercased[-size:] for size in (1, 2, 3, 4) if len(lowercased) > size]
    prefixes = ["p" + lowercased[:size] for size in (2, 3, 5) if len(lowercased) > size]
    return [WORD_FEATURE_PREFIX + lowercased, "c" + compute_word_shape(word), *suffixes, *prefixes]


def _learn_bpe(words: Iterable[str]) -> str:
    """Return the JSON of a BPE tokeniser trained on `words`."""
    terminated_words = [word + _END_OF_WORD for word in words]
    bpe = Tokenizer(models.BPE())
    vocabulary_size = len(set("".join(terminated_words))) + _BPE_MERGES
    bpe.train_from_iterator(terminated_words, trainers.BpeTrainer(vocab_size=vocabulary_size, show_progress=False))
    return bpe.to_str()


def _build_feature_extractor(affixes: bool, bpe_json: str | None) -> Callable[[str], list[str]]:
    """Return a function from a word to its features, of which the first is the whole word."""
    extract_base_features = _extract_orthographic_features if affixes else lambda word: [WORD_FEATURE_PREFIX + word]
    if not bpe_json:
        return extract_base_features

    bpe = Tokenizer.from_str(bpe_json)
    terminator = "" if bpe.pre_tokenizer else _END_OF_WORD  # a pretrained tokeniser marks a word's start instead

    def extract_features(word: str) -> list[str]:
        subwords = bpe.encode(word + terminator).tokens[-_MAX_SUBWORDS_PER_WORD:]
        return extract_base_features(word) + [_SUBWORD_FEATURE_PREFIX + subword for subword in subwords]

    return extract_features


@dataclass(frozen=True)
class ParserVocabulary:
    """The input and output vocabularies of a parser. An entry's index is its ID. Parser files store the field names.

    Attributes:
        features: The word features.
        tags: The POS tags.
        node_labels: The unary chains over several words.
        word_labels: The unary chains over one word, including the empty chain.
        bpe: The JSON of the subword tokeniser, if subwords are features.
    """

    features: Sequence[str]
    tags: Sequence[str]
    node_labels: Sequence[UnaryChain]
    word_labels: Sequence[UnaryChain]
    bpe: str | None = None

    @classmethod
    def from_trees(cls, trees: Sequence[Tree], architecture: Architecture) -> ParserVocabulary:
        """Build the vocabularies of the cleaned `trees`, with the feature types and limits of `architecture`."""
        word_counts = Counter(word for tree in trees for word in tree.words)
        bpe = _learn_bpe(word_counts.elements()) if architecture.subwords else None
        extract_features = _build_feature_extractor(architecture.affixes, bpe)
        feature_counts: Counter[str] = Counter()
        for word, count in word_counts.items():
            for feature in extract_features(word):
                feature_counts[feature] += count
        frequent_features = [
            feature
            for feature, count in feature_counts.most_common(architecture.max_features)
            if count >= architecture.min_count or feature.startswith(_SUBWORD_FEATURE_PREFIX)
        ]
        labels = {(end - start > 1, chain) for tree in trees for (start, end), chain in get_unary_chains(tree).items()}
        has_unknown_feature = architecture.unknown_bias or not architecture.affixes
        return cls(
            features=[*_RESERVED_FEATURES, *[_UNKNOWN_FEATURE] * has_unknown_feature, *frequent_features],
            tags=sorted({tag for tree in trees for tag in tree.tags}),
            node_labels=sorted({chain for is_multiword, chain in labels if is_multiword}) or [()],
            word_labels=sorted({chain for is_multiword, chain in labels if not is_multiword} | {()}),
            bpe=bpe,
        )

    def with_subwords(self, subwords: Sequence[str], tokenizer_json: str) -> ParserVocabulary:
        """Return a copy whose subword features are `subwords`, appended last, as segmented by `tokenizer_json`."""
        base_features = [feature for feature in self.features if not feature.startswith(_SUBWORD_FEATURE_PREFIX)]
        subword_features = [_SUBWORD_FEATURE_PREFIX + subword for subword in subwords]
        return replace(self, features=[*base_features, *subword_features], bpe=tokenizer_json)

    @cached_property
    def feature_ids(self) -> dict[str, int]:
        """The ID of each feature."""
        return {feature: k for k, feature in enumerate(self.features)}

    @property
    def unknown_id(self) -> int:
        """The feature ID of an out-of-vocabulary word, or `PADDING_ID` if there is no such feature."""
        return self.feature_ids.get(_UNKNOWN_FEATURE, PADDING_ID)

    def encode_words(self, words: Sequence[str], architecture: Architecture) -> np.ndarray:
        """Convert words to feature IDs.

        Args:
            words: The words.
            architecture: Selects the feature types.

        Returns:
            An array [1 + words, max features], padded with `PADDING_ID`. Row 0 is the sentence boundary.
        """
        if architecture not in self._word_encoders:
            extract_features = _build_feature_extractor(architecture.affixes, self.bpe)
            self._word_encoders[architecture] = lru_cache(_WORD_CACHE_SIZE)(
                partial(self._encode_word, extract_features, architecture.unknown_bias)
            )
        rows = [[BOUNDARY_ID], *map(self._word_encoders[architecture], words)]
        counts = np.fromiter(map(len, rows), np.int64)
        table = np.full((len(rows), counts.max()), PADDING_ID)
        table[np.arange(counts.max()) < counts[:, None]] = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        return table

    @cached_property
    def _word_encoders(self) -> dict[Architecture, Callable[[str], list[int]]]:
        """The memoised `_encode_word` functions. The shards of a text have most of their words in common."""
        return {}

    def _encode_word(self, extract_features: Callable[[str], list[str]], unknown_bias: bool, word: str) -> list[int]:
        """Return the feature IDs of `word`. With `unknown_bias`, `unknown_id` is added once for each."""
        word_id, *other_ids = map(self.feature_ids.get, extract_features(word))
        ids = [word_id or self.unknown_id, *filter(None, other_ids)]
        return ids + [self.unknown_id] * len(ids) if unknown_bias else ids
