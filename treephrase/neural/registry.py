"""The registry of model components, and the operations that loop over it: training, and moses.ini lines.

A rescoring feature has the component's scores and then a copy of the search's tuneable feature values. The weights of
that copy are added to the search's weights, so rescoring can weight every feature differently from the search.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from moses_integration.config.reader import FeatureFunction, MosesConfig
from moses_integration.decoder.settings import MAX_N_BEST
from moses_integration.runtime.validation import validate_choice
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_blocks
from treephrase.neural.component import FeatureSpec, ModelComponent, TrainingJob
from treephrase.neural.context.component import ContextComponent
from treephrase.systems import Recipe
lazy from parser.common.devices import resolve_device

COMPONENTS: list[ModelComponent] = [
    ContextComponent(),
]

GUARD_FEATURE_TYPE = "For_Moses_first_run_treephrase_translate_--for-moses"
"""A feature type that serves as an error message: Moses prints the first unknown feature type and exits."""

_DEFAULT_N_BEST = 100


def get_components(recipe: Recipe) -> list[ModelComponent]:
    """Return the components of a system.

    Args:
        recipe: The system configuration.

    Returns:
        The components that `recipe` selects, in registry order.

    Raises:
        ValidationError: If `recipe` names a component that is not registered.
    """
    for name in recipe.component_names:
        validate_choice("components", name, [component.name for component in COMPONENTS])
    return [component for component in COMPONENTS if component.name in recipe.component_names]


def get_component_fields() -> list[str]:
    """Return the fields of `Recipe` that select or configure components, and so affect no phrase table entry."""
    return ["components", *(field for component in COMPONENTS for field in component.recipe_fields)]


def has_rescorer(recipe: Recipe) -> bool:
    """Return whether the system configuration `recipe` has a component that rescores n-best lists."""
    return any(component.rescoring_feature for component in get_components(recipe))


def validate_training_device(recipe: Recipe, device: str) -> None:
    """Validate, before any table is built, that the components of a system can be trained.

    Args:
        recipe: The system configuration.
        device: The torch device to train on, or ``auto``.

    Raises:
        ValueError: If `recipe` has a component and `device` is not available.
    """
    if get_components(recipe):
        resolve_device(device)


def train_components(files: Mapping[ModelComponent, Path], job: TrainingJob) -> None:
    """Train components and write their files.

    Args:
        files: The output path of each component.
        job: The training data and runtime options.
    """
    for component, path in files.items():
        write_blocks(path, [component.train(job)])


def add_components(config: MosesConfig, files: Mapping[ModelComponent, Path]) -> MosesConfig:
    """Add the moses.ini lines of components, with zero weights, and replace any earlier lines of those components.

    Args:
        config: The model's configuration.
        files: The path of each component's file.

    Returns:
        The new configuration, which is `config` if `files` is empty.
    """
    if not files:
        return config
    previous_features = get_reweighted_features(config)
    config = config.without_feature_types(_get_feature_types(files))
    for component, path in files.items():
        for spec in component.features:
            arguments: dict[str, object] = {"num-features": spec.score_count}
            if spec == component.features[0]:
                arguments["path"] = path.absolute()
            if spec == component.rescoring_feature:
                arguments["n-best"] = _DEFAULT_N_BEST
            feature = FeatureFunction(spec.feature_type, spec.name).with_arguments(arguments)
            config = replace(config, features=[*config.features, feature])
            config = config.with_weights({spec.name: [0.0] * spec.score_count})
    return add_guard_feature(resize_rescoring_features(config, previous_features))


def resize_rescoring_features(config: MosesConfig, previous_features: list[FeatureFunction]) -> MosesConfig:
    """Give each rescoring line of `config` a weight for every search score, keeping those of `previous_features`."""
    resized = {}
    for spec, feature in get_rescoring_features(config).items():
        remaining = iter(config.get_weights(feature))
        weights = list(islice(remaining, spec.score_count))
        previous = {line.name: list(islice(remaining, config.get_score_count(line))) for line in previous_features}
        for line in get_reweighted_features(config):
            score_count = config.get_score_count(line)
            weights += [*previous.get(line.name, []), *[0.0] * score_count][:score_count]
        resized[feature.name] = weights
    features = [
        line.with_arguments({"num-features": len(resized[line.name])}) if line.name in resized else line
        for line in config.features
    ]
    return replace(config, features=features).with_weights(resized)


def apply_default_weights(
    config: MosesConfig, components: Iterable[ModelComponent], original: MosesConfig | None = None
) -> MosesConfig:
    """Replace the zero weights of `add_components` with weights that are usable without tuning.

    Args:
        config: A configuration with the lines of `components`.
        components: The components that were just added.
        original: The configuration to which they were added. A component that had non-zero weights there keeps
            them, since the other weights were fitted to them.

    Returns:
        `config` with the weights of `components`, and with their adjustments to other weights.
    """
    for component in components:
        previous = {
            spec.name: original.get_weights(feature)
            for spec in component.features
            if original
            for feature in original.get_features(spec.feature_type)
            if original.get_score_count(feature) == len(config.weights[spec.name])
        }
        if any(map(any, previous.values())):
            config = config.with_weights(previous)
            continue
        defaults = component.get_default_weights(config)
        config = config.with_weights(defaults.search)
        if (spec := component.rescoring_feature) and defaults.rescoring:
            weights = list(defaults.rescoring[spec.name])
            for feature in get_reweighted_features(config):
                weights += defaults.rescoring.get(feature.name) or [0.0] * config.get_score_count(feature)
            config = config.with_weights({spec.name: weights})
    return config


def find_components(config: MosesConfig) -> dict[ModelComponent, FeatureFunction]:
    """Find the components of a model, and validate their lines.

    Args:
        config: The model's configuration.

    Returns:
        Each component that has a line in `config`, with the line that names its file.

    Raises:
        ValidationError: If a line is duplicated, has the wrong number of scores, or lacks the line with its file.
    """
    components = {}
    for component in COMPONENTS:
        features = [feature for spec in component.features for feature in config.get_features(spec.feature_type)]
        if not features:
            continue
        first = features[0]
        required_type = component.features[0].feature_type
        if first.feature_type != required_type:
            raise ValidationError(
                f"{config.format_location(first)}: {first.feature_type} requires a {required_type} line"
            )
        for spec in component.features:
            _validate_feature(config, spec, is_rescoring=spec == component.rescoring_feature)
        components[component] = first
    return components


def _validate_feature(config: MosesConfig, spec: FeatureSpec, is_rescoring: bool) -> None:
    """Raise ValidationError if the line of `spec` is duplicated, or has an invalid size, depth or weights."""
    features = config.get_features(spec.feature_type)
    if len(features) > 1:
        raise ValidationError(f"{config.format_location(features[1])}: a model can have only one {spec.feature_type}")
    for feature in features:
        score_count = spec.score_count
        if is_rescoring:
            score_count += sum(map(config.get_score_count, get_reweighted_features(config)))
            depth = get_rescoring_depth(config)
            if not 1 <= depth <= MAX_N_BEST:
                raise ValidationError(f"{config.name}: n-best must be between 1 and {MAX_N_BEST}, got {depth}")
        if config.get_score_count(feature) != score_count:
            raise ValidationError(
                f"{config.format_location(feature)}: with this model's features, "
                f"{feature.name} needs num-features={score_count}; "
                f"give it {score_count} weights of 0, and tune again"
            )
        config.get_weights(feature)  # raises if they are missing or have another length


def get_option_features(config: MosesConfig) -> dict[FeatureSpec, FeatureFunction]:
    """Return the lines of `config` that score translation options, in registry order."""
    return _find_features(config, [component.option_feature for component in COMPONENTS])


def get_rescoring_features(config: MosesConfig) -> dict[FeatureSpec, FeatureFunction]:
    """Return the lines of `config` that rescore n-best lists, in registry order."""
    return _find_features(config, [component.rescoring_feature for component in COMPONENTS])


def _find_features(config: MosesConfig, specs: Iterable[FeatureSpec | None]) -> dict[FeatureSpec, FeatureFunction]:
    return {spec: feature for spec in specs if spec for feature in config.get_features(spec.feature_type)}


def get_rescoring_depth(config: MosesConfig) -> int:
    """Return the length of the n-best lists that `config` rescores, which is 1 without a rescoring line."""
    depths = (
        config.parse_integer(feature.arguments.get("n-best", str(_DEFAULT_N_BEST)), f"n-best of {feature.name}")
        for feature in get_rescoring_features(config).values()
    )
    return max(depths, default=1)


def get_reweighted_features(config: MosesConfig) -> list[FeatureFunction]:
    """Return the search features of `config` whose values each rescoring line repeats, sorted by name."""
    features = remove_rescoring(config).without_feature_types({GUARD_FEATURE_TYPE, "UnknownWordPenalty"}).features
    return sorted(filter(config.is_tuneable, features), key=lambda feature: feature.name)


def add_guard_feature(config: MosesConfig) -> MosesConfig:
    """Add the guard line, so that Moses exits instead of mistranslating.

    Args:
        config: The configuration of a model that needs a component or pre-ordering.

    Returns:
        `config` with a first line of the type `GUARD_FEATURE_TYPE`, unless it already has such a line.
    """
    if config.get_features(GUARD_FEATURE_TYPE):
        return config
    return replace(
        config, features=[FeatureFunction(GUARD_FEATURE_TYPE, "Guard0", {"num-features": "0"}), *config.features]
    )


def remove_rescoring(config: MosesConfig) -> MosesConfig:
    """Return `config` without its rescoring lines, so that it translates by search alone."""
    return config.without_feature_types({spec.feature_type for spec in get_rescoring_features(config)})


def remove_components(config: MosesConfig) -> MosesConfig:
    """Return `config` without the guard line and the lines of components, which Moses does not implement."""
    return config.without_feature_types({GUARD_FEATURE_TYPE, *_get_feature_types(COMPONENTS)})


def _get_feature_types(components: Iterable[ModelComponent]) -> set[str]:
    return {spec.feature_type for component in components for spec in component.features}
