"""A glossary for a stored model: loading it, and writing it as a phrase table that a stock Moses prefers.

The table has a decoding path of its own, and one score, whose weight is large and is not tuned. The logarithm of the
score is 2n - 1 for a term of n source tokens, so that a term outscores any division of it into shorter terms.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from moses_integration.config.reader import TEXT_TABLE, FeatureFunction, MosesConfig
from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus
from treephrase.defaults import Case
from treephrase.io.atomic import write_lines
from treephrase.model_directory import load_text_pipeline, restore_pipeline_metadata
from treephrase.text.glossary import Glossary
from treephrase.text.pipeline import TextPipeline
lazy from moses_integration.phrase_table.format_detection import TableFormat

GLOSSARY_TABLE_NAME = "phrase-table.glossary.gz"

_FEATURE_NAME = "Glossary0"
_WEIGHT_FACTOR = 20.0  # relative to the sum of the absolute tuneable weights
_MAX_LOG_SCORE = 80  # Moses reads scores in single precision


def load_glossary(
    path: StrPath,
    config: MosesConfig,
    raw_pipeline: TextPipeline | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    case: Case | None = None,
) -> Glossary:
    """Read a glossary for a model. Its terms go through the model's text pipeline, if the languages are known.

    Args:
        path: A TSV, CSV or TBX file.
        config: The model's configuration.
        raw_pipeline: The pipeline of raw input, or None if the input is tokenised.
        source_lang: Overrides the recorded source language. Its subtags select among the file's varieties.
        target_lang: Likewise for the target language.
        case: Overrides the recorded casing.

    Returns:
        The glossary.

    Raises:
        ValidationError: The file is malformed, or has no term pair in the model's languages.
    """
    metadata = restore_pipeline_metadata(config).metadata
    source_lang = source_lang or metadata.get("source-lang")
    target_lang = target_lang or metadata.get("target-lang")
    if not source_lang or not target_lang:
        return Glossary.read(path, None, None, raw=False)
    pipeline = raw_pipeline or load_text_pipeline(
        config, source_lang, target_lang, case or metadata.get("case", "keep")
    )
    return Glossary.read(path, (source_lang, target_lang), pipeline, raw=raw_pipeline is not None)


def add_glossary_table(
    config: MosesConfig, glossary: Glossary, directory: Path, table_format: TableFormat
) -> MosesConfig:
    """Write a glossary as a phrase table, and add it to a model instead of any earlier glossary.

    Args:
        config: The model's configuration, which has one decoding path for each table.
        glossary: The result of `load_glossary`.
        directory: The directory that receives `GLOSSARY_TABLE_NAME`.
        table_format: The format of the model's first table, whose casing and escaping the terms take.

    Returns:
        The configuration with the table.
    """
    pairs = list(glossary.iter_phrase_pairs())
    source, target = (
        _match_lowercase(Corpus.from_sentences(pair[side] for pair in pairs), counts)
        for side, counts in enumerate(table_format.word_counts)
    )
    escaped = table_format.escaped
    lengths = source.lengths.tolist()
    rows = zip(
        source.format_lines(escaped).to_strings(), target.format_lines(escaped).to_strings(), lengths, strict=True
    )
    entries = {
        f"{source_phrase} ||| {target_phrase} ||| {math.exp(min(2 * length - 1, _MAX_LOG_SCORE)):g}"
        for source_phrase, target_phrase, length in rows
    }
    path = (directory / GLOSSARY_TABLE_NAME).absolute()
    write_lines(path, sorted(entries))
    if (max_length := max(lengths, default=0)) > config.max_phrase_length:
        config = config.with_sections({"max-phrase-length": [str(max_length)]})
    return _add_table_feature(config, path)


def _match_lowercase(terms: Corpus, vocabulary: Mapping[str, int]) -> Corpus:
    """Lower-case `terms` if `vocabulary` is lower-cased, since a model from another toolkit records no casing."""
    return terms.map_words(str.lower) if all(word == word.lower() for word in vocabulary) else terms


def _add_table_feature(config: MosesConfig, path: Path) -> MosesConfig:
    arguments = {"num-features": 1, "path": path, "input-factor": 0, "output-factor": 0}
    table = FeatureFunction(TEXT_TABLE, _FEATURE_NAME).with_arguments(
        {**arguments, "table-limit": 0, "tuneable": "false"}
    )
    scale = sum(
        abs(weight) for line in config.features if config.is_tuneable(line) for weight in config.get_weights(line)
    )
    features = [table if line.name == _FEATURE_NAME else line for line in config.features]
    if table not in features:
        features.insert(features.index(config.tables[-1]) + 1, table)
    config = replace(config, features=features).with_weights({_FEATURE_NAME: [_WEIGHT_FACTOR * max(scale, 1.0)]})
    return config.with_sections({"mapping": [f"{index} T {index}" for index in range(len(config.tables))]})
