"""The `lookup` command: listing the entries that a model has for a source phrase."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moses_integration.config.provenance import ProvenanceScores
from moses_integration.config.reader import (
    LEXICAL_REORDERING,
    TEXT_TABLE,
    FeatureFunction,
    MosesConfig,
    build_default_config,
    read_config,
)
from moses_integration.config.reordering_types import PREVIOUS, ReorderingType
from moses_integration.phrase_table.lookup import TableLine, find_lines
from moses_integration.runtime.io import StrPath, open_input
from moses_integration.text.escapes import split_tokens, unescape
from treephrase.defaults import Side
from treephrase.errors import ValidationError

# Importing numba takes almost as long as the lookup, so these are used only where they are needed.
lazy from moses_integration.phrase_table.format_detection import substitute_text_tables
lazy from treephrase.model_directory import ModelFiles, load_text_pipeline

SCORE_NAMES = ("p(f|e)", "lex(f|e)", "p(e|f)", "lex(e|f)")
COUNT_NAMES = ("c(e)", "c(f)", "c(f,e)")

_SOURCE_FIELD, _TARGET_FIELD, _SCORES_FIELD, _ALIGNMENT_FIELD, _COUNTS_FIELD = range(5)
_MIN_LOG_SCORE = -100.0  # Moses' floor
_ANNOTATION_SEPARATOR = "§"
_SAMPLE_BYTES = 1 << 12
_E = 2.71828  # as a table prints it
_ORIENTATION_NAMES = {
    "msd": ("monotone", "swap", "discontinuous"),
    "mslr": ("monotone", "swap", "discontinuous-left", "discontinuous-right"),
    "monotonicity": ("monotone", "non-monotone"),
    "leftright": ("right", "left"),
}


@dataclass(frozen=True)
class PhraseEntry:
    """An entry of a phrase table. In the names of scores and counts, f is the source phrase and e the target phrase.

    Attributes:
        source: The source phrase, unescaped. In a pre-ordering model, its words may have annotations.
        target: The target phrase, unescaped.
        score: The sum of the logarithms of `scores`, weighted as in moses.ini.
        scores: ``p(f|e)``, ``lex(f|e)``, ``p(e|f)``, ``lex(e|f)``, and any others as ``score5`` and so on.
        counts: Those of ``c(e)``, ``c(f)`` and ``c(f,e)`` that the table stores.
        alignment: The phrase-internal alignment, such as ``0-0 1-1``, or an empty string.
        table: The table's name in moses.ini.
        provenance: What the table's provenance scores say, if it has any: the models of `combine` that the entry comes
            from, or ``base`` for an extracted or existing pair and ``added`` for a treebank's or other added pair.
        reordering: If requested, the probability of each orientation, by the name of each reordering table that has an
            entry for the pair.
    """

    source: str
    target: str
    score: float
    scores: dict[str, float]
    counts: dict[str, float]
    alignment: str
    table: str
    provenance: list[str]
    reordering: dict[str, dict[str, float]]


def lookup(config: StrPath, phrase: str, *, raw: bool = False, reordering: bool = False) -> list[PhraseEntry]:
    """List the entries of all phrase tables of a model for one source phrase.

    Args:
        config: The model's moses.ini, or a text phrase table.
        phrase: The tokenised source phrase, escaped or not. It is lower-cased if the model records that it is.
        raw: Whether `phrase` is raw text, for the model's text pipeline.
        reordering: Whether to read the reordering tables too.

    Returns:
        The entries by descending `PhraseEntry.score`, or an empty list.

    Raises:
        ValueError: `phrase` is empty or has several lines, the model has no text tables, or an entry is malformed.
    """
    if "\n" in phrase.strip():
        raise ValidationError(f"`phrase` must be one line, got {phrase!r}")
    model = _read_model(Path(config), reordering)
    words = _tokenize_phrase(model, phrase.strip("\r\n"), raw)
    if not words:
        raise ValidationError(f"`phrase` must have at least one word, got {phrase!r}")
    reordering_scores = {
        feature.name: _find_reordering_scores(model, feature, words)
        for feature in model.get_features(LEXICAL_REORDERING)
        if reordering
    }
    entries = [
        _parse_entry(line, model, table, reordering_scores)
        for table in model.tables
        for line in find_lines(model.get_file(table), words, _ANNOTATION_SEPARATOR)
    ]
    return sorted(entries, key=lambda entry: -entry.score)


def _read_model(path: Path, needs_reordering: bool) -> MosesConfig:
    """Read a moses.ini with its text tables, or create Moses' default one for a phrase table."""
    if first_line := _read_first_entry(path):
        return build_default_config([path], len(first_line.parse_numbers(_SCORES_FIELD)), None, None)
    config = read_config(path)
    reordering_tables = config.get_features(LEXICAL_REORDERING) if needs_reordering else []
    if any(table.feature_type != TEXT_TABLE for table in config.tables) or not all(
        _read_first_entry(config.get_file(table)) for table in reordering_tables
    ):
        config = substitute_text_tables(config)
    config.validate_plain_text_tables()
    for table in config.get_features(LEXICAL_REORDERING) if needs_reordering else []:
        if not _read_first_entry(file := config.get_file(table)) and file.stat().st_size > _SAMPLE_BYTES:
            raise ValidationError(f"{config.format_location(table)}: {file} is not a text table; omit `reordering`")
    return config


def _read_first_entry(path: Path) -> TableLine | None:
    """Return the first line of the file `path` if it is a table entry."""
    with open_input(path) as stream:
        line = stream.read(_SAMPLE_BYTES).decode("utf-8-sig", "replace").lstrip().partition("\n")[0].rstrip("\r")
    return TableLine(path, line) if "|||" in line else None


def _tokenize_phrase(config: MosesConfig, phrase: str, raw: bool) -> list[str]:
    """Return the unescaped words of `phrase` in the model's case."""
    if raw:
        if "case" not in config.metadata and not ModelFiles(config).read_pipeline():
            raise ValidationError(f"{config.name} records no text pipeline; tokenise `phrase`, and omit `raw`")
        pipeline = load_text_pipeline(config)
        tokens = pipeline.tokenize([phrase], "`phrase`", Side.SOURCE)
        # A truecaser would treat the first word as the start of a sentence.
        return (pipeline.apply_model_case(tokens, Side.SOURCE) if pipeline.case == "lower" else tokens).get_sentence(0)
    words = [unescape(token) for token in split_tokens(phrase)]
    return [word.lower() for word in words] if config.metadata.get("case") == "lower" else words


type _ReorderingScores = Mapping[tuple[str, str | None], dict[str, float]]
"""The named scores of a reordering table by source and target. The target is None if the table has no targets."""


def _find_reordering_scores(config: MosesConfig, feature: FeatureFunction, words: Sequence[str]) -> _ReorderingScores:
    """Read the entries of the reordering table `feature` for the source phrase `words`."""
    reordering_type = config.get_reordering_type(feature)
    names = _list_orientation_names(reordering_type)
    has_targets = reordering_type.has_targets
    return {
        (line.get_field(_SOURCE_FIELD), line.get_field(_TARGET_FIELD) if has_targets else None): dict(
            zip(names, line.parse_numbers(_SCORES_FIELD if has_targets else _TARGET_FIELD, [len(names)]), strict=True)
        )
        for line in find_lines(config.get_file(feature), words, _ANNOTATION_SEPARATOR)
    }


def _list_orientation_names(reordering_type: ReorderingType) -> list[str]:
    return [
        f"{'previous' if neighbor == PREVIOUS else 'next'}-{orientation}"
        for neighbor in reordering_type.neighbors
        for orientation in _ORIENTATION_NAMES[reordering_type.scheme]
    ]


def _parse_entry(
    line: TableLine, config: MosesConfig, table: FeatureFunction, reordering_scores: Mapping[str, _ReorderingScores]
) -> PhraseEntry:
    """Parse a `line` of the phrase table `table`, and attach its `reordering_scores`."""
    weights = config.get_weights(table)
    scores = line.parse_numbers(_SCORES_FIELD, [len(weights)])
    log_scores = [max(math.log(score), _MIN_LOG_SCORE) if score else _MIN_LOG_SCORE for score in scores]
    standard_names = SCORE_NAMES if len(scores) >= len(SCORE_NAMES) else ()
    names = [*standard_names, *(f"score{index + 1}" for index in range(len(standard_names), len(scores)))]
    source = line.get_field(_SOURCE_FIELD)
    target = line.get_field(_TARGET_FIELD)
    return PhraseEntry(
        source=source,
        target=target,
        score=math.sumprod(weights, log_scores),
        scores=dict(zip(names, scores, strict=True)),
        counts=dict(zip(COUNT_NAMES, line.parse_numbers(_COUNTS_FIELD, [0, 2, 3]), strict=False)),
        alignment=line.get_field(_ALIGNMENT_FIELD),
        table=table.name,
        provenance=_list_provenances(config, table, scores),
        reordering={
            name: orientations
            for name, entries in reordering_scores.items()
            if (orientations := entries.get((source, target)) or entries.get((source, None)))
        },
    )


def _list_provenances(config: MosesConfig, table: FeatureFunction, scores: Sequence[float]) -> list[str]:
    """Interpret the provenance scores among the `scores` of an entry of `table`."""
    base = ["base"]
    end = len(SCORE_NAMES)
    if table == config.tables[0] and (indicators := ProvenanceScores.from_metadata(config.metadata, len(scores))):
        base = indicators.list_models(scores)
        end = indicators.start + indicators.indicator_count
    # `Recipe.provenance` appends the indicators "only added" and "both", and records nothing in moses.ini.
    provenances = {(1.0, 1.0): base, (_E, 1.0): ["added"], (1.0, _E): [*base, "added"]}
    if len(scores) >= end + 2 and (scores[-2], scores[-1]) in provenances:
        return provenances[scores[-2], scores[-1]]
    return base if end > len(SCORE_NAMES) else []
