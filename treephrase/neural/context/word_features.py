"""The form and affix features of a word, whose embeddings are summed to give its vector.

Rare inflections share parameters with related words through their affixes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

FEATURES_PER_WORD = 4


def extract_word_features(word: str) -> tuple[str, str, str, str]:
    """Return the features of `word`: its form, and its lower-cased five-letter prefix and two suffixes.

    >>> extract_word_features("Europeas")
    ('=Europeas', '<europ', '>eas', '}as')
    """
    lowercased = word.lower()
    return f"={word}", f"<{lowercased[:5]}", f">{lowercased[-3:]}", f"}}{lowercased[-2:]}"


class WordFeatureVocabulary:
    """Maps the word features of one language to embedding ids.

    The first `FEATURES_PER_WORD` ids are reserved for unknown features, one for each feature type.

    Args:
        features: The known features, in the order of their ids.
    """

    def __init__(self, features: Sequence[str]) -> None:
        self.features = list(features)
        self._feature_ids = {feature: feature_id for feature_id, feature in enumerate(features, FEATURES_PER_WORD)}

    @classmethod
    def from_word_counts(
        cls, word_counts: Mapping[str, int], min_count: int, max_features: int
    ) -> WordFeatureVocabulary:
        """Select the most frequent features of a corpus.

        Args:
            word_counts: The corpus frequency of each word.
            min_count: The minimum frequency of a feature.
            max_features: The maximum number of features.

        Returns:
            The vocabulary, with the features in descending order of frequency.
        """
        feature_counts: Counter[str] = Counter()
        for word, count in word_counts.items():
            for feature in extract_word_features(word):
                feature_counts[feature] += count
        return cls([feature for feature, count in feature_counts.most_common(max_features) if count >= min_count])

    def __len__(self) -> int:
        """Return the number of ids, including the reserved ones."""
        return FEATURES_PER_WORD + len(self.features)

    def encode(self, words: Sequence[str]) -> np.ndarray:
        """Return the feature ids of `words`: int64 [words, `FEATURES_PER_WORD`]."""
        get_id = self._feature_ids.get
        ids = [
            get_id(feature, unknown_id)
            for word in words
            for unknown_id, feature in enumerate(extract_word_features(word))
        ]
        return np.array(ids, np.int64).reshape(len(words), FEATURES_PER_WORD)
