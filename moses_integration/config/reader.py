"""Reading, querying and formatting a moses.ini: its feature functions, their weights, and its other sections."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from moses_integration.config.legacy import (
    METADATA_PREFIX,
    ConfigLine,
    convert_legacy_sections,
    parse_assignments,
    read_sections,
)
from moses_integration.config.paths import encode_path, find_existing_file, format_path, is_copied_model, locate_file
from moses_integration.config.reordering_types import DEFAULT_REORDERING, ReorderingType
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import ValidationError

Weights = Mapping[str, Sequence[float]]
"""The weights of each feature function, by its name."""

TEXT_TABLE = "PhraseDictionaryMemory"
LEXICAL_REORDERING = "LexicalReordering"
LANGUAGE_MODEL = "KENLM"
LANGUAGE_MODELS = (LANGUAGE_MODEL, "SRILM", "IRSTLM")
BINARY_TABLES = ("PhraseDictionaryCompact", "PhraseDictionaryBinary", "PhraseDictionaryOnDisk", "ProbingPT")

_DEFAULT_SCORE_COUNTS = {
    TEXT_TABLE: 4,
    **dict.fromkeys([*LANGUAGE_MODELS, "Distortion", "WordPenalty", "PhrasePenalty", "UnknownWordPenalty"], 1),
}
_DEFAULT_MAX_PHRASE_LENGTH = 20
_DEFAULT_TABLE_LIMIT = 20
_MAX_WEIGHT = 1e9  # with larger weights, sums in single precision could overflow
_MAX_WEIGHTS_SHOWN = 100
_ORIGIN_KEY = "written-in"
_TRUE_VALUES = ("1", "y", "yes", "true")
_FALSE_VALUES = ("0", "n", "no", "false")
_PATH_ARGUMENT_PATTERN = re.compile(r"(.*-)?path|sparse-(words-.*|clusters-.*|weights)")
_SPARSE_WEIGHTS_SECTION = "weight-file"
_FEATURE_SECTIONS = ("feature", "feature-add", "feature-overwrite")
_WEIGHT_SECTIONS = ("weight-add", "weight", "weight-overwrite")


@dataclass(frozen=True)
class FeatureFunction:
    """A line of the ``[feature]`` section.

    Attributes:
        feature_type: The line's first token, such as ``KENLM``.
        name: The name under which ``[weight]`` lists its weights.
        arguments: The other ``key=value`` arguments.
        line_number: The line number in the moses.ini, or 0 if it was not read from a file.
    """

    feature_type: str
    name: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    line_number: int = field(default=0, compare=False)

    @property
    def is_table(self) -> bool:
        """Whether this is a phrase table, in text or binary format."""
        return self.feature_type.startswith("PhraseDictionary") or self.feature_type in BINARY_TABLES

    @property
    def paths(self) -> dict[str, str]:
        """The arguments that are file paths, including the word lists of a sparse feature."""
        return {key: value for key, value in self.arguments.items() if _PATH_ARGUMENT_PATTERN.fullmatch(key)}

    def with_arguments(self, arguments: Mapping[str, object]) -> FeatureFunction:
        """Return a copy in which `arguments` are added or replaced."""
        return replace(self, arguments={**self.arguments, **{key: str(value) for key, value in arguments.items()}})


@dataclass(frozen=True)
class MosesConfig:
    """The content of a moses.ini. A method that parses a value raises `ValidationError` if that value is malformed.

    Attributes:
        features: The feature functions, in file order.
        weights: Their weights, by name.
        sections: The lines of all other sections, by section name.
        metadata: How raw text is preprocessed for the model. It is written as a comment.
        name: The file's path, for error messages.
    """

    features: Sequence[FeatureFunction]
    weights: Weights
    sections: Mapping[str, Sequence[str]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    name: str = field(default="moses.ini", compare=False)

    def get_features(self, feature_type: str) -> list[FeatureFunction]:
        """Return the feature functions of `feature_type`."""
        return [feature for feature in self.features if feature.feature_type == feature_type]

    @property
    def tables(self) -> list[FeatureFunction]:
        """The phrase tables."""
        return [feature for feature in self.features if feature.is_table]

    def format_location(self, feature: FeatureFunction) -> str:
        """Return the file and the line number of `feature`, for an error message."""
        return f"{self.name}, line {feature.line_number}"

    def parse_integer(self, text: str, setting_name: str) -> int:
        """Parse `text` as an integer of at most 9 digits. The error message names `setting_name`."""
        if not re.fullmatch(r"-?[0-9]{1,9}", text):
            raise ValidationError(f"{self.name}: {setting_name} must be an integer, got {text!r}")
        return int(text)

    def parse_boolean(self, text: str, setting_name: str) -> bool:
        """Parse `text` as any of Moses' boolean values. The error message names `setting_name`."""
        if text.lower() not in (*_TRUE_VALUES, *_FALSE_VALUES):
            raise ValidationError(f"{self.name}: {setting_name} must be true or false, got {text!r}")
        return text.lower() in _TRUE_VALUES

    def is_tuneable(self, feature: FeatureFunction) -> bool:
        """Test whether `feature` has dense weights that tuning may change."""
        is_allowed = self.parse_boolean(feature.arguments.get("tuneable", "true"), f"tuneable of {feature.name}")
        return is_allowed and self.get_score_count(feature) > 0

    def is_enabled(self, section: str) -> bool:
        """Test whether `section` has any lines other than a single false value."""
        lines = self.sections.get(section, ())
        return bool(lines) and " ".join(lines).lower() not in _FALSE_VALUES

    def get_integer(self, section: str, default: int) -> int:
        """Return the integer on the first line of `section`, or `default` if the section is missing."""
        return self.parse_integer((self.sections.get(section) or [str(default)])[0], f"[{section}]")

    @property
    def max_phrase_length(self) -> int:
        """The maximum length of a source phrase in decoding."""
        return max(1, self.get_integer("max-phrase-length", _DEFAULT_MAX_PHRASE_LENGTH))

    def get_table_limit(self, table: FeatureFunction) -> int:
        """Return the maximum number of entries of `table` that are used for one source phrase, or 0 for no limit."""
        return max(0, self.parse_integer(table.arguments.get("table-limit", str(_DEFAULT_TABLE_LIMIT)), "table-limit"))

    def get_reordering_type(self, feature: FeatureFunction) -> ReorderingType:
        """Parse the ``type`` argument of the lexicalised reordering `feature`."""
        try:
            return ReorderingType.parse(feature.arguments.get("type", ""))
        except ValueError as error:
            raise ValidationError(f"{self.format_location(feature)}: {error}") from None

    def get_score_count(self, feature: FeatureFunction) -> int:
        """Return the number of dense scores of `feature`. For an unknown type, it is the number of its weights."""
        if "num-features" in feature.arguments:
            return self.parse_integer(feature.arguments["num-features"], f"num-features of {feature.name}")
        if feature.feature_type == LEXICAL_REORDERING:
            return self.get_reordering_type(feature).n_weights
        if feature.feature_type in _DEFAULT_SCORE_COUNTS and "oov-feature" not in feature.arguments:
            return _DEFAULT_SCORE_COUNTS[feature.feature_type]
        return len(self.weights.get(feature.name, ()))

    def get_weights(self, feature: FeatureFunction) -> Sequence[float]:
        """Look up the weights of a feature function.

        Args:
            feature: One of `features`.

        Returns:
            Its weights, which are all 1 if the file has none.

        Raises:
            ValidationError: The number of weights differs from the number of scores.
        """
        score_count = self.get_score_count(feature)
        weights = self.weights.get(feature.name, [1.0] * score_count)
        if len(weights) != score_count:
            raise ValidationError(
                f"{self.format_location(feature)}: {feature.name} has {score_count} scores but {len(weights)} weights"
            )
        return weights

    def get_file(self, feature: FeatureFunction) -> Path:
        """Resolve the ``path`` argument of a feature function.

        Args:
            feature: One of `features`.

        Returns:
            The file that Moses would open.

        Raises:
            ValidationError: The argument or the file is missing.
        """
        path = feature.arguments.get("path", "")
        if not path or not (file := find_existing_file(Path(path))):
            raise ValidationError(f"{self.format_location(feature)}: the file of {feature.name} is missing: {path!r}")
        return file

    def list_files(self) -> list[Path]:
        """Return the existing files of all feature functions and of the sparse weights."""
        paths = [path for feature in self.features for path in feature.paths.values()]
        paths += self.sections.get(_SPARSE_WEIGHTS_SECTION, [])
        return [file for path in paths if (file := find_existing_file(Path(path)))]

    def find_incompatibilities(self) -> Iterator[str]:
        """Yield an error message for each reason why this is not an unfactored phrase-based model."""
        if self.get_integer("search-algorithm", 0) not in (0, 1) or "non-terminals" in self.sections:
            yield f"{self.name} is a hierarchical model, which is not supported"
        for feature in self.features:
            factors = [value for key, value in feature.arguments.items() if key in ("input-factor", "output-factor")]
            if feature.feature_type == "Generation" or set(factors) - {"0"}:
                yield f"{self.format_location(feature)}: this is a factored model, which is not supported"
        if not self.tables:
            yield f"{self.name} names no phrase table"

    def validate_plain_text_tables(self, message_suffix: str = "") -> None:
        """Check that this is an unfactored phrase-based model whose phrase tables are text files.

        Args:
            message_suffix: Appended to an error message after "is not supported".

        Raises:
            ValidationError: The model is hierarchical, factored or binarised, or has no phrase table.
        """
        for message in self.find_incompatibilities():
            raise ValidationError(message + message_suffix * bool(self.tables))
        for table in self.tables:
            if table.feature_type != TEXT_TABLE:
                description = "a binarised table" if table.feature_type in BINARY_TABLES else "not a text table"
                raise ValidationError(
                    f"{self.format_location(table)}: {table.feature_type} is {description}, "
                    f"which is not supported{message_suffix}"
                )

    def with_weights(self, weights: Weights) -> MosesConfig:
        """Return a copy in which `weights` are added or replaced."""
        return replace(self, weights={**self.weights, **weights})

    def with_sections(self, sections: Mapping[str, Sequence[str]]) -> MosesConfig:
        """Return a copy in which `sections` are added or replaced."""
        return replace(self, sections={**self.sections, **sections})

    def without_feature_types(self, feature_types: Collection[str]) -> MosesConfig:
        """Return a copy without the feature functions of `feature_types`, and without their weights."""
        removed_names = {feature.name for feature in self.features if feature.feature_type in feature_types}
        features = [feature for feature in self.features if feature.feature_type not in feature_types]
        weights = {name: values for name, values in self.weights.items() if name not in removed_names}
        return replace(self, features=features, weights=weights)

    def format_lines(self, directory: StrPath) -> list[str]:
        """Return the lines of a moses.ini for `directory`, which the metadata records so that a copy is detected."""
        lines = [f"{METADATA_PREFIX} {_ORIGIN_KEY}={encode_path(os.path.abspath(directory))}"]  # noqa: PTH100
        if self.metadata:
            lines.append(" ".join([METADATA_PREFIX, *(f"{key}={value}" for key, value in self.metadata.items())]))
        lines.append("")
        for section, values in self.sections.items():
            lines += [f"[{section}]", *values, ""]
        lines.append("[feature]")
        for feature in self.features:
            arguments = {"name": feature.name, **feature.arguments}
            for key, path in feature.paths.items():
                if Path(path).is_absolute():  # a relative path was not found on reading, and is written unchanged
                    arguments[key] = format_path(path, directory)
            lines.append(" ".join([feature.feature_type, *(f"{key}={value}" for key, value in arguments.items())]))
        weight_lines = (
            f"{name}= {' '.join(repr(float(weight)) for weight in values)}" for name, values in self.weights.items()
        )
        return [*lines, "", "[weight]", *weight_lines]


def read_config(path: StrPath) -> MosesConfig:
    """Read a moses.ini, and resolve its file paths.

    Args:
        path: The file, in the current or the old-style format.

    Returns:
        The configuration, after applying the sections that add or overwrite features and weights.

    Raises:
        ValidationError: The file is malformed, or a dense feature function has no weights.
    """
    sections, metadata = read_sections(path)
    sections = convert_legacy_sections(sections)
    features = _parse_features(*(sections.get(name, []) for name in _FEATURE_SECTIONS))
    if not features:
        raise ValidationError(f"{path} has no [feature] section; is this a moses.ini?")
    weights = _parse_weights(*(sections.get(name, []) for name in _WEIGHT_SECTIONS))

    directory = Path(path).parent
    origin = Path(unquote(metadata.pop(_ORIGIN_KEY))) if _ORIGIN_KEY in metadata else _infer_origin(directory, features)
    raw_paths = [
        raw_path
        for feature in features
        if feature.feature_type not in LANGUAGE_MODELS
        for raw_path in feature.paths.values()
    ]
    is_copy = is_copied_model(raw_paths, directory, origin)
    resolve_path = partial(locate_file, directory=directory, origin=origin, is_copy=is_copy)
    for index, feature in enumerate(features):
        features[index] = feature.with_arguments({key: resolve_path(value) for key, value in feature.paths.items()})
    other_sections = {
        name: [resolve_path(line.text) if name == _SPARSE_WEIGHTS_SECTION else line.text for line in lines]
        for name, lines in sections.items()
        if name not in (*_FEATURE_SECTIONS, *_WEIGHT_SECTIONS)
    }
    config = MosesConfig(features, weights, other_sections, metadata, str(path))
    _validate_weights(config)
    return config


def _validate_weights(config: MosesConfig) -> None:
    """Reject dense features without weights, for which Moses assumes 1. That is conventional only for unknown words."""
    for feature in config.features:
        if feature.name in config.weights or feature.feature_type == "UnknownWordPenalty":
            continue
        if score_count := config.get_score_count(feature):
            raise ValidationError(
                f"{config.format_location(feature)}: {feature.name} has no line in [weight]; add its weights, "
                f"or '{feature.name}={' 1' * min(score_count, _MAX_WEIGHTS_SHOWN)}', which Moses assumes"
            )


def _parse_features(
    lines: list[ConfigLine], add_lines: list[ConfigLine], overwrite_lines: list[ConfigLine]
) -> list[FeatureFunction]:
    """Parse the sections ``[feature]``, ``[feature-add]`` and ``[feature-overwrite]``."""
    features: dict[str, FeatureFunction] = {}
    unnamed_counts: Counter[str] = Counter()
    for line in [*lines, *add_lines]:
        feature_type, *tokens = line.text.split()
        arguments = parse_assignments(tokens, line.location)
        if "name" not in arguments:
            arguments["name"] = f"{feature_type}{unnamed_counts[feature_type]}"
            unnamed_counts[feature_type] += 1
        name = arguments.pop("name")
        if name in features:
            raise ValidationError(f"{line.location}: line {features[name].line_number} has a feature named {name} too")
        features[name] = FeatureFunction(feature_type, name, arguments, line.line_number)
    for line in overwrite_lines:
        name, *tokens = line.text.split()
        if name not in features:
            raise ValidationError(f"{line.location}: there is no feature named {name} to overwrite")
        features[name] = features[name].with_arguments(parse_assignments(tokens, line.location))
    return list(features.values())


def _parse_weights(
    add_lines: list[ConfigLine], lines: list[ConfigLine], overwrite_lines: list[ConfigLine]
) -> dict[str, list[float]]:
    """Parse the sections ``[weight-add]``, ``[weight]`` and ``[weight-overwrite]``, in ascending precedence."""
    weights: dict[str, list[float]] = {}
    for line in [*add_lines, *lines]:
        name, _, text = line.text.rpartition("=")
        weights[name.strip()] = _parse_weight_values(name, text.split(), line.location)
    for line in overwrite_lines:
        for assignment in re.split(r"\s+(?=\S+=)", line.text):  # all features are on one line
            name, _, text = assignment.rpartition("=")
            old_values = dict(enumerate(map(repr, weights.get(name, []))))
            # "x" keeps the old weight at its index.
            tokens = [old_values.get(k, token) if token == "x" else token for k, token in enumerate(text.split())]
            weights[name] = _parse_weight_values(name, tokens, line.location)
    return weights


def _parse_weight_values(name: str, tokens: Sequence[str], location: str) -> list[float]:
    """Parse and validate the weights of the feature function `name`."""
    try:
        values = [float(token) for token in tokens]
    except ValueError:
        values = []
    if not name or not values or not all(abs(value) <= _MAX_WEIGHT for value in values):
        raise ValidationError(f"{location}: expected a name and its weights, as in 'LM0= 0.5'")
    return values


def _infer_origin(directory: Path, features: Sequence[FeatureFunction]) -> Path | None:
    """Return the original directory of a model of version 0.1.0, which did not record it: that of its phrase table.

    Unlike Moses' training script, that version names every feature in its moses.ini. Another configuration file in
    `directory`, with other weights, belongs to the model if it has the same table as that moses.ini.
    """
    table = next((Path(feature.arguments.get("path", "")) for feature in features if feature.is_table), Path())
    if not table.is_absolute() or not (directory / "moses.ini").is_file():
        return None
    section = (directory / "moses.ini").read_text("utf-8", "replace").partition("[feature]")[2].partition("[weight]")[0]
    is_fully_named = all(" name=" in line for line in section.split("\n") if line.partition("#")[0].strip())
    return table.parent if is_fully_named and f"path={table}" in section.split() else None


def build_default_config(
    tables: Sequence[Path],
    n_scores: int,
    reordering: Path | Mapping[Path, ReorderingType] | None,
    language_model: tuple[Path, int] | None,
) -> MosesConfig:
    """Build the configuration that Moses' training script writes, with its default weights.

    Args:
        tables: The phrase tables. Each gets its own decoding path.
        n_scores: The number of scores in each table. Those after the first four get the weight 0.
        reordering: The reordering tables with their types, or one table of the type `DEFAULT_REORDERING`, or None.
        language_model: The language model's path and order, or None.

    Returns:
        The configuration, with absolute paths.
    """
    factors = {"input-factor": "0", "output-factor": "0"}
    weighted_features = [
        (FeatureFunction("UnknownWordPenalty", "UnknownWordPenalty0"), [1.0]),
        (FeatureFunction("WordPenalty", "WordPenalty0"), [-1.0]),
        (FeatureFunction("PhrasePenalty", "PhrasePenalty0"), [0.2]),
    ]
    for index, table in enumerate(tables):
        arguments = {"num-features": str(n_scores), "path": str(table.absolute()), **factors}
        weighted_features.append(
            (FeatureFunction(TEXT_TABLE, f"TranslationModel{index}", arguments), [0.2] * 4 + [0.0] * (n_scores - 4))
        )
    if isinstance(reordering, Path):
        reordering = {reordering: ReorderingType.parse(DEFAULT_REORDERING)}
    for index, (table, reordering_type) in enumerate((reordering or {}).items()):
        arguments = {
            "num-features": str(reordering_type.n_weights),
            "type": f"{reordering_type.name}-{reordering_type.weights}",
            **factors,
        }
        if not reordering_type.has_targets:  # otherwise Moses would parse an entry's scores as its target phrase
            del arguments["output-factor"]
        feature = FeatureFunction(
            LEXICAL_REORDERING, f"LexicalReordering{index}", {**arguments, "path": str(table.absolute())}
        )
        weighted_features.append((feature, [0.3] * reordering_type.n_weights))
    weighted_features.append((FeatureFunction("Distortion", "Distortion0"), [0.3]))
    if language_model:
        arguments = {"factor": "0", "path": str(language_model[0].absolute()), "order": str(language_model[1])}
        weighted_features.append((FeatureFunction(LANGUAGE_MODEL, "LM0", arguments), [0.5]))
    sections = {
        "input-factors": ["0"],
        "mapping": [f"{index} T {index}" for index in range(len(tables))],
        "distortion-limit": ["6"],
    }
    return MosesConfig(
        [feature for feature, _ in weighted_features],
        {feature.name: weights for feature, weights in weighted_features},
        sections,
    )
