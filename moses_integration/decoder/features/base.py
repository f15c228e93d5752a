"""The interface of a feature function of the built-in decoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from moses_integration.config.reader import FeatureFunction, MosesConfig
from moses_integration.decoder.phrase_index import PhraseIndex, PhrasePairBatch
from moses_integration.runtime.jit import kernel
from moses_integration.text.corpus import Corpus


@dataclass(frozen=True)
class Derivations:
    """Translations as sequences of steps in target order. A step translates one source span with one phrase pair.

    Attributes:
        targets: The target phrase of each pair.
        pair_indices: [steps], the index of each step's pair in `targets`.
        starts: [steps], the start of each step's source span in its sentence.
        ends: [steps], the exclusive end of that span.
        offsets: [derivations + 1]. Derivation k has the steps ``offsets[k]:offsets[k + 1]``.
    """

    targets: Corpus
    pair_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray

    @cached_property
    def text(self) -> Corpus:
        """The target sentence of each derivation."""
        phrases = self.targets.select(self.pair_indices)
        text = Corpus(phrases.words, phrases.ids, phrases.offsets[self.offsets])
        # Encoding or formatting a corpus takes time for each vocabulary entry, whether or not it occurs.
        return text.prune_vocabulary() if len(text.ids) < len(text.words) else text


class DecoderFeature(ABC):
    """A loaded line of the ``[feature]`` section. It is immutable, so threads can share it.

    A stateless feature, whose values depend only on the phrase pair, implements `score_pairs`. A stateful feature also
    depends on the preceding phrases. It overrides `score_derivations` too, and provides compiled functions that both
    that method and the search call.

    Args:
        config: The model's configuration.
        line: The feature's line in `config`.
        phrase_index: The model's phrase tables.

    Attributes:
        name: The feature's name in ``[weight]`` and in n-best lists.
    """

    ARGUMENTS: ClassVar[frozenset[str]] = frozenset()
    """The supported arguments of its line, besides ``name``, ``num-features`` and ``tuneable``."""
    MAX_INSTANCES: ClassVar[int | None] = None
    """The maximum number of features of this class in a model, or None for no limit."""
    SCORE_COUNT: ClassVar[int | None] = 1
    """The number of its values, or None if its line determines that."""
    IS_STATEFUL: ClassVar[bool] = False
    IS_IN_NBEST_LIST: ClassVar[bool] = True
    """Whether Moses' n-best lists include its values. If not, its weight is not tuned."""

    def __init__(self, config: MosesConfig, line: FeatureFunction, phrase_index: PhraseIndex) -> None:
        self.name = line.name

    @classmethod
    def find_unsupported_setting(cls, config: MosesConfig, line: FeatureFunction) -> str | None:
        """Check a feature line for a setting that only Moses implements.

        Args:
            config: The model's configuration.
            line: A line of `config` with this class' feature type.

        Returns:
            A noun phrase that describes the setting in an error message, or None if `line` is supported.
        """
        return None

    @abstractmethod
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        """Return the context-independent values of each of `pairs`, as float [pairs, values]."""

    def score_derivations(self, derivations: Derivations, pair_values: np.ndarray) -> np.ndarray:
        """Compute the feature values that an n-best list reports.

        Args:
            derivations: The complete translations.
            pair_values: The result of `score_pairs` for the pairs that ``derivations.pair_indices`` refer to.

        Returns:
            float64 [derivations, values].
        """
        return sum_step_values(pair_values, derivations.pair_indices, derivations.offsets)


@kernel
def sum_step_values(values: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum feature values over the steps of each derivation.

    Args:
        values: float [rows, values].
        rows: [steps], the row of `values` for each step.
        offsets: [derivations + 1], the range of steps of each derivation.

    Returns:
        float64 [derivations, values].
    """
    sums = np.zeros((len(offsets) - 1, values.shape[1]))
    for derivation in range(len(sums)):
        for step in range(offsets[derivation], offsets[derivation + 1]):
            for column in range(values.shape[1]):
                sums[derivation, column] += values[rows[step], column]
    return sums
