"""Experiment files in TOML, whose keys are the keywords of `Experiment` and the fields of `Recipe`."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, Literal, Union, Unpack, get_args, get_origin, get_type_hints

import msgspec

from moses_integration.alignment.heuristics import Heuristic
from moses_integration.runtime.io import StrPath, read_bytes
from moses_integration.runtime.validation import suggest_choice
from treephrase.defaults import Case, MetricName, Optimizer, SignificanceTest
from treephrase.errors import ValidationError
from treephrase.experiment.setting_groups import MAIN_TEST
from treephrase.experiment.settings import Experiment, RunFiles
from treephrase.experiment.systems import CustomSystem, SystemSelection
from treephrase.parsing.external import is_named_parser
from treephrase.parsing.options import NO_PARSER
from treephrase.systems import Recipe, RecipeOverrides


class ExperimentOverrides(RecipeOverrides, total=False):
    """The keys of an experiment file: the keywords of `Experiment`, the fields of `Recipe`, and `custom` systems."""

    source: StrPath
    target: StrPath | None
    source_lang: str
    target_lang: str
    tokenized: bool
    dev: Sequence[StrPath] | None
    test: Sequence[StrPath] | None
    tests: Mapping[str, Sequence[StrPath]]
    dev_size: int | None
    test_size: int | None
    case: Case | None
    max_tokens: int
    train_sizes: Sequence[int]
    columns: Sequence[str]
    trust_input: bool
    extra_corpus: Sequence[Sequence[StrPath]]
    source_parser: StrPath | None
    target_parser: StrPath | None
    source_trees: StrPath | None
    target_trees: StrPath | None
    input_trees: Sequence[StrPath]
    links: StrPath | None
    heuristic: Heuristic
    lex: StrPath | None
    lm: StrPath | None
    lm_text: StrPath | None
    source_text: StrPath | Sequence[StrPath]
    source_limit: int | None
    baseline: StrPath | None
    moses: StrPath | None
    optimizer: Optimizer
    runs: int
    iterations: int
    pop_limit: int
    metrics: Sequence[MetricName]
    significance: SignificanceTest
    compare_with: str | None
    resamples: int
    wordnet: StrPath | None
    seed: int
    systems: Sequence[str] | Mapping[str, Recipe] | None
    outside: Mapping[str, RunFiles | Mapping[str, RunFiles]]
    export: Sequence[str]
    lowercase: bool
    glossary: StrPath | None
    custom: Mapping[str, CustomSystem]


def _get_toml_type(annotation: Any) -> Any:
    """Return the type that a value has in TOML. A choice is a string, so that its validator can suggest a spelling."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Literal, os.PathLike):
        return str
    if origin is Union:
        return reduce(or_, (_get_toml_type(member) for member in arguments if member is not type(None)))
    if origin in (Sequence, Mapping):
        return (list if origin is Sequence else dict)[*map(_get_toml_type, arguments)]
    return annotation


def _contains_paths(annotation: Any) -> bool:
    return get_origin(annotation) is os.PathLike or any(map(_contains_paths, get_args(annotation)))


_ANNOTATIONS = get_type_hints(ExperimentOverrides)
_PATH_KEYS = frozenset(key for key, annotation in _ANNOTATIONS.items() if _contains_paths(annotation))
_TYPES = {key: _get_toml_type(annotation) for key, annotation in _ANNOTATIONS.items()} | {
    "systems": list[str],
    "custom": dict[str, dict[str, Any]],
}
_CUSTOM_TYPES = {key: _get_toml_type(annotation) for key, annotation in get_type_hints(CustomSystem).items()}
_REQUIRED_KEYS = ("source", "source_lang", "target_lang")


def read_experiment(path: StrPath, **overrides: Unpack[ExperimentOverrides]) -> Experiment:
    """Read an experiment file.

    Args:
        path: The TOML file. Paths in it are relative to its directory.
        **overrides: Values that replace those of the file's keys.

    Returns:
        The experiment, with its systems as recipes.

    Raises:
        ValidationError: If the file is not TOML, has an unknown key or a value of the wrong type, or describes an
            invalid experiment.
    """
    text = read_bytes(path).decode()
    try:
        options = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValidationError(f"{path} is not valid TOML: {error}") from None

    def convert_table(values: Mapping[str, Any], types: Mapping[str, Any], table: str | None = None) -> dict[str, Any]:
        converted = {}
        for key, value in values.items():
            location = _locate_key(path, text, key, table)
            if key not in types:
                is_misplaced = table and key in _TYPES
                suggestion = "it belongs above the first [table]" if is_misplaced else suggest_choice(key, types)
                raise ValidationError(f"{location}: unknown key {key!r}; {suggestion}")
            try:
                converted[key] = msgspec.convert(value, types[key])
            except msgspec.ValidationError as error:
                raise ValidationError(f"{location}: the key {key!r} has the wrong type: {error}") from None
        return converted

    if isinstance(tests := options.get("tests"), dict):  # rejects a top-level key that was written below [tests]
        convert_table({key: None for key in tests if key in _TYPES and key != MAIN_TEST}, {}, "tests")
    options = convert_table(options, _TYPES)
    options["custom"] = {
        name: convert_table(values, _CUSTOM_TYPES, name) for name, values in options.get("custom", {}).items()
    }
    try:
        return make_experiment(**{**_resolve_paths(options, Path(path).parent), **overrides})
    except ValueError as error:
        raise ValidationError(f"{path}: {error}") from None


def make_experiment(**overrides: Unpack[ExperimentOverrides]) -> Experiment:
    """Create an experiment from the keys of an experiment file, or from the options of the command line.

    Args:
        **overrides: Values that replace the defaults. Recipe fields apply to the named and the custom systems.

    Returns:
        The experiment, with its systems as recipes.

    Raises:
        ValidationError: If the corpus or a language is missing, or the experiment is invalid.
    """
    for key in _REQUIRED_KEYS:
        if key not in overrides:
            raise ValidationError(f"`{key}` is required")
    keywords: dict[str, Any] = {"target": None, **overrides}
    systems = keywords.pop("systems", None)
    custom = keywords.pop("custom", {})
    recipe_overrides: Any = {key: keywords.pop(key) for key in overrides if key in RecipeOverrides.__optional_keys__}
    if not isinstance(systems, Mapping):
        systems = SystemSelection(systems, recipe_overrides, custom)
    experiment = Experiment(systems=systems, **keywords)
    return experiment.replace_recipes(experiment.recipes)


def _locate_key(path: StrPath, text: str, key: str, table: str | None) -> str:
    """Return the file name for an error message, with the line number of `key` in `table` if it is found."""
    heading = re.search(rf"^\s*\[.*\b{re.escape(table)}\b", text, re.MULTILINE) if table else None
    pattern = re.compile(rf"^[ \t]*\[?[\"']?{re.escape(key)}[\"']?[ \t]*[=.\]]", re.MULTILINE)
    match = pattern.search(text, heading.end() if heading else 0)
    return f"{path}, line {text.count('\n', 0, match.start()) + 1}" if match else str(path)


def _resolve_paths(options: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `options` with every path resolved against `directory`. A parser's name is not a path."""

    def resolve_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resolve_value(files) for name, files in value.items()}
        return list(map(resolve_value, value)) if isinstance(value, list) else directory / Path(value).expanduser()

    def is_parser_name(key: str) -> bool:
        return key.endswith("_parser") and (options[key] == NO_PARSER or is_named_parser(options[key]))

    return options | {key: resolve_value(options[key]) for key in _PATH_KEYS & set(options) if not is_parser_name(key)}
