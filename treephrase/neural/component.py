"""The interface between a neural model and the training, configuration, decoding and tuning of a Moses model.

A component is a subclass of `ModelComponent` and an entry in `treephrase.neural.registry.COMPONENTS`. Its module is
imported for every model, so it imports torch lazily.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reader import FeatureFunction, MosesConfig, Weights
from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.translation_options import TranslationOptions
from moses_integration.text.corpus import Corpus
from treephrase.progress import SILENT, Progress
from treephrase.systems import Recipe

type TokenSubstitution = Callable[[str], Sequence[str]]
"""Maps a source token to the tokens that are translated instead of it, or to an empty sequence to keep it."""


class FeatureSpec(NamedTuple):
    """A ``[feature]`` line that a component adds to moses.ini.

    Attributes:
        feature_type: The first word of the line.
        name: The name under which the line and its weights are written.
        score_count: The number of scores that the component computes for this feature.
    """

    feature_type: str
    name: str
    score_count: int


@dataclass(frozen=True)
class TrainingJob:
    """The data and the runtime options for training a component. It is picklable, for cluster workers.

    Attributes:
        source: The source side of the training corpus, without pre-ordering.
        target: The target side.
        alignment: The word alignment of `source` and `target`.
        recipe: The system configuration. A component reads only its `recipe_fields`.
        checkpoint_directory: A directory whose files survive an interruption.
        device: The torch device to train on, or ``auto``.
        threads: The maximum number of CPU threads.
        progress: Receives progress updates.
        seed: The random seed.
    """

    source: Corpus
    target: Corpus
    alignment: WordAlignment
    recipe: Recipe
    checkpoint_directory: Path
    device: str = "auto"
    threads: int = 1
    progress: Progress = SILENT
    seed: int = 1


class TextScorer:
    """Computes a component's scores for one source text. Override the method of each feature that it declares."""

    def score_options(self, options: TranslationOptions) -> np.ndarray:
        """Compute the scores of the component's `option_feature`. Several threads may call this concurrently.

        Args:
            options: All candidate translation options of some sentences, sorted by sentence. A sentence has the same
                candidates under all weights, so its scores can be cached.

        Returns:
            Finite scores with shape [options, `score_count`].

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} does not score translation options")

    def score_hypotheses(self, nbest_lists: NBestLists, threads: int) -> np.ndarray:
        """Compute the scores of the component's `rescoring_feature`.

        Args:
            nbest_lists: An n-best list for each sentence of the text.
            threads: The maximum number of CPU threads.

        Returns:
            Finite scores with shape [hypotheses, `score_count`].

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} does not rescore n-best lists")


class LoadedComponent(NamedTuple):
    """A trained component in memory.

    Attributes:
        create_scorer: Creates the scorer of a source text.
        substitution: Proposes replacements for tokens that the phrase tables lack. The decoder applies a proposal
            only if the tables have an entry for each of its tokens.
    """

    create_scorer: Callable[[SourceBatch], TextScorer]
    substitution: TokenSubstitution | None = None


class DefaultWeights(NamedTuple):
    """The weights of an untuned component, by feature name.

    Attributes:
        search: The weights of the `option_feature`, and new weights for any other feature that must compensate.
        rescoring: The `score_count` weights of the `rescoring_feature`, and what rescoring adds to the weights of
            search features. It may be empty.
    """

    search: Weights
    rescoring: Weights


class ModelComponent(ABC):
    """A model that is trained on the aligned corpus and adds features to a phrase-based model.

    Attributes:
        name: The name in `Recipe.components`, and the type of the training stage.
        file_name: The name of the component's file in the model directory.
        option_feature: The feature that scores translation options during search, if any.
        rescoring_feature: The feature that rescores n-best lists, if any.
        recipe_fields: The fields of `Recipe` that affect only this component.
        substitution_key: Identifies `learn_substitution` in the cache key of filtered tables, if it is overridden.
    """

    name: str
    file_name: str
    option_feature: FeatureSpec | None = None
    rescoring_feature: FeatureSpec | None = None
    recipe_fields: tuple[str, ...] = ()
    substitution_key: str | None = None

    @property
    def features(self) -> list[FeatureSpec]:
        """The component's moses.ini lines. The first one has the ``path`` of its file."""
        return [feature for feature in (self.option_feature, self.rescoring_feature) if feature]

    @abstractmethod
    def train(self, job: TrainingJob) -> bytes:
        """Train the component.

        Args:
            job: The training data and runtime options.

        Returns:
            The content of the component's file.
        """

    @abstractmethod
    def load(self, config: MosesConfig, feature: FeatureFunction) -> LoadedComponent:
        """Load the trained component for decoding.

        Args:
            config: The model's configuration.
            feature: The component's first line in `config`. Its file is ``config.get_file(feature)``.

        Returns:
            The component's scorer factory and token substitution.
        """

    def get_default_weights(self, config: MosesConfig) -> DefaultWeights:
        """Return the weights that the component has until the model is tuned.

        Args:
            config: The model's configuration, whose weights determine the scale.

        Returns:
            The weights to set. Without an override, the component has no effect until the model is tuned.
        """
        return DefaultWeights(search={}, rescoring={})

    def learn_substitution(self, source: Corpus) -> TokenSubstitution | None:
        """Predict `LoadedComponent.substitution`, so that tables can be filtered before the component is trained.

        Args:
            source: The source side of the training corpus.

        Returns:
            A function that proposes every replacement that the trained component can propose, or None.
        """
        return None


def add_substitutes(text: Corpus, substitution: TokenSubstitution | None) -> Corpus:
    """Return all sentences whose phrases a table must cover in order to translate a text.

    Args:
        text: The text to translate.
        substitution: A component's token substitution, if it has one.

    Returns:
        `text`, followed by a copy with all proposed replacements if `substitution` is given.
    """
    if substitution is None:
        return text
    substituted = ([word for token in sentence for word in substitution(token) or (token,)] for sentence in text)
    return Corpus.concatenate([text, Corpus.from_sentences(substituted)])
