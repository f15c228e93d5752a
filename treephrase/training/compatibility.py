"""Validating that an existing Moses model supports the requested systems and decoder.

Each ``find_*`` function yields incompatibilities instead of raising, so that `raise_incompatibilities` can report all
of them in one error, each with a suggested fix. `recipes` maps the name to use in messages, such as "the system tbx",
to a recipe.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moses_integration.config.reader import LEXICAL_REORDERING, TEXT_TABLE, FeatureFunction, MosesConfig
from moses_integration.decoder.external_moses import ExternalMosesDecoder
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.decoder.settings import has_one_path_per_table
from moses_integration.phrase_table.format_detection import TableFormat, is_binary_table
from moses_integration.phrase_table.phrase_pairs import N_COUNTS
from moses_integration.phrase_table.reader import SCORES_FIELD, read_entries
from treephrase.errors import ValidationError
from treephrase.model_directory import ModelFiles
from treephrase.neural.registry import has_rescorer, remove_components
from treephrase.systems import Recipe

_BUILD_NEW_MODEL = (
    "use build-table, as in 'treephrase build-table SOURCE TARGET LINKS --lm ARPA -o DIR', "
    "or 'treephrase run' without `baseline`"
)
_PROVIDE_TEXT_TABLE = "put the text table that it was built from in the same directory, or name it in the line's path="
_PROVIDE_FILE = "put the file in the directory of moses.ini, or correct the line's path="
_USE_MOSES = "set `moses` to the directory of a build of https://github.com/moses-smt/mosesdecoder"
_USE_OTHER_MOSES = (
    "correct that line, or use a Moses build that has its feature; KENLM reads the ARPA files of SRILM and IRSTLM"
)


class Incompatibility(NamedTuple):
    """One reason why an existing model cannot be used as requested.

    Attributes:
        description: What is incompatible, with the file and line if there is one.
        suggestion: How to fix it, or an empty string.
    """

    description: str
    suggestion: str = ""


def raise_incompatibilities(incompatibilities: Iterable[Incompatibility]) -> None:
    """Report incompatibilities in one error, or return if there are none.

    Args:
        incompatibilities: Duplicates are dropped, and those with the same suggestion are listed together.

    Raises:
        ValidationError: `incompatibilities` is not empty.
    """
    descriptions_by_suggestion: dict[str, list[str]] = {}
    for description, suggestion in (distinct := dict.fromkeys(incompatibilities)):
        descriptions_by_suggestion.setdefault(suggestion, []).append(description)
    if len(distinct) == 1:
        raise ValidationError("; ".join(filter(None, next(iter(distinct)))))
    lines = [f"the existing model has {len(distinct)} incompatibilities:"]
    for suggestion, descriptions in descriptions_by_suggestion.items():
        lines += [f"- {description}" for description in descriptions]
        lines += [f"  Suggested fix: {suggestion}."] if suggestion else []
    if distinct:
        raise ValidationError("\n".join(lines))


def _catch_incompatibility(validate: Callable[[], object], suggestion: str = "") -> Iterator[Incompatibility]:
    """Call `validate`, and yield the error that it raises, if any, as an incompatibility."""
    try:
        validate()
    except (ValueError, ChildProcessError) as error:
        yield Incompatibility(str(error).removesuffix("."), suggestion)


def find_recipe_incompatibilities(recipes: Mapping[str, Recipe]) -> Iterator[Incompatibility]:
    """Yield the requirements of `recipes` that no existing table can meet, since they need a new extraction."""
    for name, recipe in recipes.items():
        requirements = {
            "phrases extracted from another word alignment": recipe.extract_from in ("treebank", "union"),
            "another alignment inside every phrase pair": recipe.lexical_links in ("treebank", "union"),
            "phrases extracted with another maximum length": recipe.max_length != Recipe.max_length,
            "the orientation counts of every phrase pair": recipe.reordering != Recipe.reordering,
            "Kneser-Ney's counts of distinct translations": recipe.smoothing == "kneser-ney",
            "phrases extracted from pre-ordered text": recipe.rewrite != "none",
        }
        for requirement in filter(requirements.get, requirements):
            yield Incompatibility(
                f"{name} needs {requirement}, which an existing table cannot provide", _BUILD_NEW_MODEL
            )


def find_preordering_incompatibilities(config: MosesConfig, name: str) -> Iterator[Incompatibility]:
    """Yield an incompatibility if the model of `config`, called `name` in the message, pre-orders its input."""
    if ModelFiles(config).list_preorderer_files():
        description = f"{name} translates pre-ordered text, which does not match the corpus' phrases"
        yield Incompatibility(description, _BUILD_NEW_MODEL)


def find_model_incompatibilities(config: MosesConfig, recipes: Mapping[str, Recipe]) -> Iterator[Incompatibility]:
    """Check a model's type, its decoding paths and the first entries of its tables.

    Args:
        config: The model.
        recipes: The systems to derive from it.

    Yields:
        The incompatibilities. If the model's type is unsupported, nothing else is checked.
    """
    if descriptions := list(config.find_incompatibilities()):
        yield from (Incompatibility(description, _BUILD_NEW_MODEL) for description in descriptions)
        return
    yield from find_preordering_incompatibilities(config, config.name)
    for feature in [*config.tables, *config.get_features(LEXICAL_REORDERING)]:
        if is_binary_table(feature):
            yield Incompatibility(
                f"{config.format_location(feature)}: {feature.feature_type} is a binarised table", _PROVIDE_TEXT_TABLE
            )
        elif feature.feature_type not in (TEXT_TABLE, LEXICAL_REORDERING):
            yield Incompatibility(
                f"{config.format_location(feature)}: {feature.feature_type} is not a table in a file",
                "remove that line",
            )
        elif file_errors := list(_catch_incompatibility(partial(config.get_file, feature), _PROVIDE_FILE)):
            yield from file_errors
        else:
            yield from _catch_incompatibility(partial(_validate_first_entries, config, feature))
    if remove_components(config) != config:
        for name in (name for name, recipe in recipes.items() if recipe.teacher):
            description = f"{config.name} has a neural component, but {name} is distilled into a plain model"
            yield Incompatibility(description, "give the model to which the component was added")
    augmenting_names = [name for name, recipe in recipes.items() if recipe.adds_pairs or recipe.component_names]
    if augmenting_names and not has_one_path_per_table(config):
        description = f"{config.name}: {augmenting_names[0]} needs a decoding path for each table"
        yield Incompatibility(description, "write [mapping] as '0 T 0', '1 T 1' and so on, and tune again")


def _validate_first_entries(config: MosesConfig, feature: FeatureFunction) -> None:
    """Validate that the table of `feature` begins with plain entries that have as many scores as `config` expects."""
    n_scores = len(config.get_weights(feature))
    has_targets = True
    if feature.feature_type == LEXICAL_REORDERING:
        reordering_type = config.get_reordering_type(feature)
        n_scores = reordering_type.n_scores
        has_targets = reordering_type.has_targets
    file = config.get_file(feature)
    entries = next(read_entries(file, has_targets=has_targets), None)
    if entries and (actual := entries.count_field_tokens(SCORES_FIELD)) != n_scores:
        raise ValidationError(f"{config.format_location(feature)}: {file} has {actual} scores, not {n_scores}")


def find_count_incompatibilities(table: TableFormat, recipes: Mapping[str, Recipe]) -> Iterator[Incompatibility]:
    """Yield the smoothing and pruning settings of `recipes` that need counts which `table` does not provide."""
    for recipe in recipes.values():
        if recipe.extract_from == "none":
            continue
        if recipe.smoothing != "none" and table.count_error and table.layout.n_counts != N_COUNTS:
            yield Incompatibility(f"{table.path} cannot be smoothed, as {table.count_error}", "omit `smoothing`")
        if recipe.min_count and not table.layout.n_counts:
            description = f"{table.path} stores no counts, so it cannot be pruned by a minimum count"
            yield Incompatibility(description, "omit `min_count`")


def find_decoder_incompatibilities(
    config: MosesConfig, recipes: Mapping[str, Recipe], moses: Path | None
) -> Iterator[Incompatibility]:
    """Check that a decoder can run a model. The tables' content is left to `find_model_incompatibilities`.

    Args:
        config: The model.
        recipes: The systems to derive from it.
        moses: A Moses executable, or None for the built-in decoder.

    Yields:
        The missing files, and the features and settings that the decoder does not support.
    """
    if any(config.find_incompatibilities()):
        return
    invalid_features = []
    for feature in config.features:
        if "path" in feature.arguments and not is_binary_table(feature):
            file_errors = list(_catch_incompatibility(partial(config.get_file, feature), _PROVIDE_FILE))
            invalid_features += [feature] if file_errors else []
            yield from file_errors
    if not moses:
        invalid_features += [feature for feature in config.features if is_binary_table(feature)]
        for description in list_unsupported_settings(config, ignored_features=invalid_features):
            yield Incompatibility(f"{description} by the built-in decoder", _USE_MOSES)
    elif not invalid_features:
        yield from _catch_incompatibility(
            lambda: ExternalMosesDecoder(remove_components(config), moses).validate_features(), _USE_OTHER_MOSES
        )
    for name, recipe in recipes.items():
        if moses and moses.name == "moses2" and has_rescorer(recipe):
            yield Incompatibility(
                f"{name} rescores with the phrase segmentation, which moses2 does not output",
                "set `moses` to DIR/bin/moses",
            )
