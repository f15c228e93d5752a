"""The input models of `combine`: reading them, validating that they match, and deriving the combined moses.ini."""

import filecmp
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from moses_integration.alignment.lexicon import find_lexicon_files
from moses_integration.config.provenance import PROVENANCE_KEYS, ProvenanceScores
from moses_integration.config.reader import (
    LANGUAGE_MODELS,
    LEXICAL_REORDERING,
    FeatureFunction,
    MosesConfig,
    build_default_config,
    read_config,
)
from moses_integration.config.reordering_types import ReorderingType
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.phrase_table.combination import TableCombiner
from moses_integration.phrase_table.format_detection import TableFormat, detect_table_format, substitute_text_tables
from moses_integration.phrase_table.merge import TableFile
from moses_integration.phrase_table.reader import is_table
from moses_integration.phrase_table.weighted_counts import LEXICAL_COUNTS_PREFIX
from moses_integration.runtime.io import StrPath
from moses_integration.text.languages import resolve_language
from treephrase.defaults import SIDES
from treephrase.errors import ValidationError
from treephrase.model_directory import ModelDirectory, ModelFiles, restore_pipeline_metadata
from treephrase.neural.registry import get_reweighted_features, remove_components, resize_rescoring_features
from treephrase.progress import Progress
from treephrase.training.compatibility import Incompatibility, find_model_incompatibilities, raise_incompatibilities
from treephrase.treebank.compatibility import validate_vocabulary_match

_MIN_SAMPLE_TOKENS = 10_000  # a smaller table, such as a term list, may share few words with any other
_MIN_UPPERCASE_FRACTION = 0.005  # of the tokens of a table that is not lower-cased


@dataclass(frozen=True)
class InputModel:
    """A model to combine, which is only read.

    Attributes:
        name: Its path as the user gave it.
        config: Its configuration with text tables. A phrase table without a moses.ini gets Moses' default one.
        table: The format of its phrase table, detected from the first block of entries.
    """

    name: str
    config: MosesConfig
    table: TableFormat

    @classmethod
    def read(cls, path: StrPath) -> InputModel:
        """Read a model's configuration and the start of its phrase table.

        Args:
            path: A moses.ini or a text phrase table.

        Returns:
            The model.

        Raises:
            ValidationError: A file is malformed or missing, or the model pre-orders or has several phrase tables.
        """
        if is_table(path):
            table = detect_table_format(path, first_block_only=True)
            config = replace(build_default_config([Path(path)], table.n_scores, None, None), name=str(path))
            raise_incompatibilities(_find_incompatibilities(config))
            return cls(str(path), config, table)
        config = substitute_text_tables(read_config(path))
        raise_incompatibilities(list(_find_incompatibilities(config)) or find_model_incompatibilities(config, {}))
        return cls(str(path), config, detect_table_format(config.get_file(config.tables[0]), first_block_only=True))

    @property
    def table_file(self) -> TableFile:
        """The phrase table."""
        return TableFile(Path(self.table.path), self.table.n_scores)

    @property
    def reordering_types(self) -> list[ReorderingType]:
        """The type of each reordering table."""
        return [self.config.get_reordering_type(feature) for feature in self.config.get_features(LEXICAL_REORDERING)]

    def find_reordering_table(self, reordering_type: ReorderingType, index: int) -> TableFile | None:
        """Return the reordering table with the 0-based `index` among those of `reordering_type`, if there is one."""
        paths = [
            self.config.get_file(feature)
            for feature in self.config.get_features(LEXICAL_REORDERING)
            if self.config.get_reordering_type(feature).name == reordering_type.name
        ]
        if index >= len(paths):
            return None
        return TableFile(paths[index], reordering_type.n_scores, reordering_type.has_targets)

    def find_lexical_counts(self) -> Path | None:
        """Return the prefix of the lexical count files beside the phrase table, if both exist."""
        prefix = Path(self.table.path).with_name(LEXICAL_COUNTS_PREFIX)
        return prefix if all(Path(path).is_file() for path in find_lexicon_files(prefix)) else None


def _find_incompatibilities(config: MosesConfig) -> Iterator[Incompatibility]:
    """Yield the reasons why `config` cannot be combined, other than those for which it cannot be augmented."""
    if ModelFiles(config).list_preorderer_files():
        yield Incompatibility(
            f"{config.name} translates pre-ordered text, so its phrases do not match those of another model",
            "combine models without pre-ordering",
        )
    if len(config.tables) > 1:
        yield Incompatibility(
            f"{config.name} has {len(config.tables)} phrase tables",
            "give each table's file as a model, or a copy of the moses.ini that names one table",
        )


def validate_models_match(models: Sequence[InputModel], trust_input: bool) -> None:
    """Check that all models have the languages and the casing of the first.

    Args:
        models: The models.
        trust_input: Whether to compare only what the models record, and not the words of their tables.

    Raises:
        ValidationError: A model differs.
    """
    first, *others = models
    expected = _read_text_settings(first)
    for model in others:
        actual = _read_text_settings(model)
        for key in sorted(expected.keys() & actual.keys()):
            if expected[key] != actual[key]:
                raise ValidationError(
                    f"{first.name} has {key}={expected[key]} but {model.name} has {key}={actual[key]}; "
                    "the models must have the same languages and casing"
                )
        token_count = min(counts.total() for sample in (first, model) for counts in sample.table.word_counts)
        if trust_input or (expected and actual) or token_count < _MIN_SAMPLE_TOKENS:
            continue
        try:
            validate_vocabulary_match(model.table.word_counts, first.table.word_counts, first.name)
            _validate_same_case(first, model)
        except ValidationError as error:
            raise ValidationError(f"{model.name}: {error}; to combine them anyway, set `trust_input`") from None


def _read_text_settings(model: InputModel) -> dict[str, str]:
    """Return the languages and the casing that `model` records, by metadata key."""
    metadata = restore_pipeline_metadata(model.config).metadata
    languages = {key: resolve_language(metadata[key]) for side in SIDES if (key := f"{side}-lang") in metadata}
    return languages | ({"case": metadata["case"]} if "case" in metadata else {})


def _validate_same_case(first: InputModel, second: InputModel) -> None:
    """Raise `ValidationError` if one side of exactly one of the two tables is lower-cased."""
    for side, *sides in zip(SIDES, first.table.word_counts, second.table.word_counts, strict=True):
        lower, higher = sorted(
            sum(frequency for word, frequency in counts.items() if word != word.lower()) / counts.total()
            for counts in sides
        )
        if lower == 0 and higher > _MIN_UPPERCASE_FRACTION:
            raise ValidationError(f"the {side} side is lower-cased in only one of this model and {first.name}")


def build_combined_config(
    models: Sequence[InputModel], combiner: TableCombiner, model_directory: ModelDirectory, progress: Progress
) -> MosesConfig:
    """Build the combined model's configuration from that of the first model.

    Args:
        models: The input models.
        combiner: Gives the number of scores.
        model_directory: Has the combined tables.
        progress: Receives a message about each language model of the other models.

    Returns:
        The configuration. Provenance scores and the other models' language models have the weight 0.
    """
    original = models[0].config
    table = original.tables[0]
    score_count = combiner.shared_score_count
    weights = [*original.get_weights(table)[:score_count], *[0.0] * combiner.indicator_count]
    paths = zip([table, *original.get_features(LEXICAL_REORDERING)], model_directory.tables, strict=True)
    arguments: dict[str, dict[str, object]] = {feature.name: {"path": path.absolute()} for feature, path in paths}
    arguments[table.name]["num-features"] = len(weights)
    metadata = {key: value for key, value in original.metadata.items() if key not in PROVENANCE_KEYS}
    if combiner.indicator_count:
        names = [model.name for model in models]
        metadata |= ProvenanceScores(score_count, names, combiner.indicator_count).to_metadata()
    features = [feature.with_arguments(arguments.get(feature.name, {})) for feature in original.features]
    config = replace(original, features=features, metadata=metadata).with_weights({table.name: weights})
    max_phrase_length = max(model.config.max_phrase_length for model in models)
    if max_phrase_length > config.max_phrase_length:
        config = config.with_sections({"max-phrase-length": [str(max_phrase_length)]})
    for model in models[1:]:
        for feature in _get_language_models(model.config):
            config = _add_language_model(config, model, feature, progress)
    return resize_rescoring_features(config, get_reweighted_features(original))


def _get_language_models(config: MosesConfig) -> list[FeatureFunction]:
    """Return the language models of `config` whose file exists."""
    return [
        feature
        for feature in config.features
        if feature.feature_type in LANGUAGE_MODELS and Path(feature.arguments.get("path", "")).is_file()
    ]


def _add_language_model(
    config: MosesConfig, model: InputModel, feature: FeatureFunction, progress: Progress
) -> MosesConfig:
    """Add the language model `feature` of `model` to `config`, unless it is a copy or would need another decoder."""
    path = feature.arguments["path"]
    existing = _get_language_models(config)
    if any(filecmp.cmp(path, other.arguments["path"], shallow=False) for other in existing):
        return config
    used_names = {other.name for other in config.features}
    name = next(name for index in count() if (name := f"LM{index}") not in used_names)
    weights = [0.0 if existing else weight for weight in model.config.get_weights(feature)]
    extended = replace(config, features=[*config.features, replace(feature, name=name)]).with_weights({name: weights})
    if _is_supported(config) and not _is_supported(extended):
        progress.note(f"the language model {path} is omitted, since the built-in decoder could not load it")
        return config
    progress.note(f"the language model {path} is added as {name}, with the weight {weights[0]:g}")
    return extended


def _is_supported(config: MosesConfig) -> bool:
    """Return whether the built-in decoder supports the search features of `config`."""
    try:
        return not list_unsupported_settings(remove_components(config))
    except ValueError:  # a file is missing
        return False
