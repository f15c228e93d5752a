"""The context model as a `ModelComponent`."""

from functools import partial
from typing import override

from moses_integration.config.reader import LANGUAGE_MODELS, FeatureFunction, MosesConfig
from moses_integration.runtime.validation import suggest_choice
from moses_integration.text.corpus import Corpus
from treephrase.errors import ValidationError
from treephrase.neural.component import (
    DefaultWeights,
    FeatureSpec,
    LoadedComponent,
    ModelComponent,
    TokenSubstitution,
    TrainingJob,
)
from treephrase.neural.context.oov_substitution import learn_oov_substitution
from treephrase.neural.context.settings import ContextTrainingSettings
lazy from treephrase.neural.context.model import ContextModel
lazy from treephrase.neural.context.scorer import ContextScorer
lazy from treephrase.neural.context.training import train_context_model

_OPTION_FEATURE = FeatureSpec("ContextColumns", "Context0", score_count=4)
_RESCORING_FEATURE = FeatureSpec("ContextRescoring", "Rescoring0", score_count=3)
_UNKNOWN_WORD_MODES = ("stand-ins", "copy")  # in moses.ini, "stand-ins" selects OOV substitution

# Default weights, as multiples of the summed weights of the model's language models and first phrase table.
# The scores are log probabilities, which favour short output, so the word penalty must compensate.
_SEARCH_WEIGHTS = (0.1, 0.3, 0.1, 0.1)
_SEARCH_WORD_PENALTY = -0.55
_RESCORING_WEIGHTS = (0.2, 0.15, 0.6)
_RESCORING_WORD_PENALTY = -0.8
_PROBABILITY_SCORE_COUNT = 4  # the phrase probabilities and lexical weights, which come first in a table


class ContextComponent(ModelComponent):
    """Scores phrase pairs and whole translations given their source sentence, and substitutes unknown words."""

    name = "context"
    file_name = "context.safetensors"
    option_feature = _OPTION_FEATURE
    rescoring_feature = _RESCORING_FEATURE
    recipe_fields = ("context", "context_epochs")
    substitution_key = "stand-ins"

    @override
    def train(self, job: TrainingJob) -> bytes:
        return train_context_model(
            job.source,
            job.target,
            job.alignment,
            ContextTrainingSettings(epochs=job.recipe.context_epochs, seed=job.seed),
            checkpoint_directory=job.checkpoint_directory,
            device=job.device,
            threads=job.threads,
            progress=job.progress,
        )

    @override
    def load(self, config: MosesConfig, feature: FeatureFunction) -> LoadedComponent:
        mode = feature.arguments.get("unknown-words", "stand-ins")
        if mode not in _UNKNOWN_WORD_MODES:
            raise ValidationError(
                f"{config.format_location(feature)}: invalid unknown-words={mode!r}; "
                f"{suggest_choice(mode, _UNKNOWN_WORD_MODES)}"
            )
        model = ContextModel.read(config.get_file(feature))
        substitution = model.get_substitutes if model.oov_substitution and mode == "stand-ins" else None
        return LoadedComponent(partial(ContextScorer, model), substitution)

    @override
    def get_default_weights(self, config: MosesConfig) -> DefaultWeights:
        reference_weights = list(config.get_weights(config.tables[0])[:_PROBABILITY_SCORE_COUNT])
        reference_weights += [
            config.get_weights(line)[0] for line in config.features if line.feature_type in LANGUAGE_MODELS
        ]
        scale = max(sum(reference_weights), 0.0)
        search = {_OPTION_FEATURE.name: [scale * weight for weight in _SEARCH_WEIGHTS]}
        rescoring = {_RESCORING_FEATURE.name: [scale * weight for weight in _RESCORING_WEIGHTS]}
        for penalty in config.get_features("WordPenalty")[:1]:
            search[penalty.name] = [config.get_weights(penalty)[0] + scale * _SEARCH_WORD_PENALTY]
            rescoring[penalty.name] = [scale * _RESCORING_WORD_PENALTY]
        return DefaultWeights(search, rescoring)

    @override
    def learn_substitution(self, source: Corpus) -> TokenSubstitution | None:
        substitution = learn_oov_substitution(source)
        return substitution.get_substitutes if substitution else None
