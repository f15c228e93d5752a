"""Loading the feature functions of a moses.ini, and rejecting settings under which scores would differ from Moses'."""

from collections import Counter
from collections.abc import Collection, Iterator

from moses_integration.config.reader import (
    LANGUAGE_MODELS,
    LEXICAL_REORDERING,
    TEXT_TABLE,
    FeatureFunction,
    MosesConfig,
)
from moses_integration.decoder.features.base import DecoderFeature
from moses_integration.decoder.features.basic import (
    Distortion,
    PhrasePenalty,
    PhraseTableFeature,
    UnknownWordPenalty,
    WordPenalty,
)
from moses_integration.decoder.features.language_model import LanguageModelFeature
from moses_integration.decoder.features.reordering import LexicalReordering
from moses_integration.decoder.phrase_index import PhraseIndex
from moses_integration.decoder.settings import iter_unsupported_sections
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus

MAX_TRANSLATED_TOKENS = 2_000
"""The maximum length of a source sentence."""

FEATURES: dict[str, type[DecoderFeature]] = {
    TEXT_TABLE: PhraseTableFeature,
    LEXICAL_REORDERING: LexicalReordering,
    **dict.fromkeys(LANGUAGE_MODELS, LanguageModelFeature),
    "Distortion": Distortion,
    "WordPenalty": WordPenalty,
    "PhrasePenalty": PhrasePenalty,
    "UnknownWordPenalty": UnknownWordPenalty,
}
"""The class that implements each feature type of the ``[feature]`` section."""

_COMMON_ARGUMENTS = {"num-features", "tuneable"}
_ERROR_SUFFIX = " by the built-in decoder; pass `moses` to decode with an external Moses"


class LogLinearModel:
    """The loaded feature functions of a configuration. Weights are passed separately to each search.

    Args:
        config: The model's configuration.
        filter_text: The only text that will be translated, so that other table entries need not be loaded.

    Attributes:
        phrase_index: The entries of all phrase tables.
        features: The feature functions, in the order of `config`.

    Raises:
        ValueError: If `config` has an unsupported setting, or a model file is invalid.
    """

    def __init__(self, config: MosesConfig, filter_text: Corpus | None = None) -> None:
        validate_supported(config)
        self.phrase_index = PhraseIndex(config, filter_text)
        self.features = [FEATURES[line.feature_type](config, line, self.phrase_index) for line in config.features]

    def get_features[Feature: DecoderFeature](self, feature_class: type[Feature]) -> list[Feature]:
        """Return the features that are instances of `feature_class`."""
        return [feature for feature in self.features if isinstance(feature, feature_class)]


def validate_supported(config: MosesConfig) -> None:
    """Check that the built-in decoder scores a model as Moses does.

    Args:
        config: The model's configuration.

    Raises:
        ValidationError: If `config` has unsupported settings. The message lists all of them.
    """
    config.validate_plain_text_tables(_ERROR_SUFFIX)
    if errors := list_unsupported_settings(config):
        raise ValidationError("\n".join(errors) + _ERROR_SUFFIX)


def list_unsupported_settings(config: MosesConfig, ignored_features: Collection[FeatureFunction] = ()) -> list[str]:
    """List the settings of an unfactored phrase-based model that the built-in decoder does not implement.

    Args:
        config: The model's configuration.
        ignored_features: Lines of `config` whose arguments and files are not checked. A phrase table among them may
            have any feature type.

    Returns:
        An error message for each setting, with its file and line.
    """
    return [
        f"{location}: {setting} is not supported"
        for location, setting in _iter_unsupported_settings(config, ignored_features)
    ]


def _iter_unsupported_settings(
    config: MosesConfig, ignored_features: Collection[FeatureFunction]
) -> Iterator[tuple[str, str]]:
    """Yield the location and the description of each unsupported setting."""
    instance_counts: Counter[type[DecoderFeature]] = Counter()
    for line in config.features:
        if line.feature_type not in FEATURES:
            if not (line.is_table and line in ignored_features):
                yield config.format_location(line), f"the feature {line.feature_type}"
            continue
        feature_class = FEATURES[line.feature_type]
        instance_counts[feature_class] += 1
        max_instances = feature_class.MAX_INSTANCES
        if max_instances and instance_counts[feature_class] > max_instances:
            yield config.format_location(line), f"more than {max_instances} of the feature type {line.feature_type}"
        for setting in () if line in ignored_features else _iter_unsupported_line_settings(config, line, feature_class):
            yield config.format_location(line), setting
    # With an unsupported feature, a weight without a feature line may belong to that feature.
    if all(line.feature_type in FEATURES for line in config.features):
        for name in sorted(set(config.weights) - {line.name for line in config.features})[:1]:
            yield config.name, f"the weight {name}, which is sparse or has no feature,"
    for setting in iter_unsupported_sections(config):
        yield config.name, setting


def _iter_unsupported_line_settings(
    config: MosesConfig, line: FeatureFunction, feature_class: type[DecoderFeature]
) -> Iterator[str]:
    """Yield the description of each setting of `line` that `feature_class` does not implement."""
    for argument in sorted(set(line.arguments) - feature_class.ARGUMENTS - _COMMON_ARGUMENTS):
        yield f"the argument {argument} of {line.feature_type}"
    if setting := feature_class.find_unsupported_setting(config, line):
        yield setting
    elif (count := len(config.get_weights(line))) != (feature_class.SCORE_COUNT or count) or not count:
        yield f"{line.feature_type} with {count} scores"
