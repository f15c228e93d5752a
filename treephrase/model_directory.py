"""The files of a model.

`ModelDirectory` names and writes the files of a new model, and `ModelFiles` finds those of a stored one.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from moses_integration.config.reader import MosesConfig
from moses_integration.config.reordering_types import ReorderingType, parse_reordering_types
from moses_integration.decoder.phrase_index import PhraseIndex
from moses_integration.phrase_table.phrase_pairs import TableStatistics
from moses_integration.runtime.filesystem import is_inside, read_file_inside
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import suggest_choice
from moses_integration.text.corpus import Corpus
from moses_integration.text.detokenizer import has_alphanumeric
from moses_integration.text.languages import parse_language_code
from moses_integration.text.tokenizer import MOSES_TOKEN_RULES, TOKEN_RULES_V1, TokenRules
from treephrase.errors import ValidationError
from treephrase.io.atomic import join_lines, open_output, write_lines
from treephrase.io.output_directory import StagingDirectory, read_manifests
from treephrase.neural.component import ModelComponent
from treephrase.neural.registry import get_components
from treephrase.systems import PREORDERING_MODES, Recipe
from treephrase.text.pipeline import (
    PIPELINE_CONFIG_FILE,
    PIPELINE_FILES,
    PIPELINE_METADATA_KEY,
    RECASER_FILE,
    TRUECASE_MODEL_FILE,
    TextPipeline,
)
lazy from moses_integration.alignment.lexicon import Lexicon
lazy from moses_integration.phrase_table.scoring import TableText
lazy from treephrase.preordering.preorderer import Preorderer

CONFIG_NAME = "moses.ini"
PREORDERING_METADATA_KEY = "rewrite-input-by"
"""The metadata key in the moses.ini of a model that translates pre-ordered text."""

_PHRASE_TABLE_NAMES = ("phrase-table.gz", "phrase-table.treebank.gz")
_LEXICON_NAMES = ("lex.f2e", "lex.e2f")  # by direction
_PREORDERER_NAME = "rewriter.safetensors"
_SOURCE_PARSER_NAME = "source-parser.safetensors"
_PIPELINE_KEYS = ("source-lang", "target-lang", "case")


@dataclass(frozen=True)
class TableSummary:
    """A summary of the tables that were written.

    Attributes:
        statistics: The counts of phrase pairs and entries.
        longest_source: The number of words in the longest source phrase that was counted.
    """

    statistics: TableStatistics
    longest_source: int


@dataclass(frozen=True)
class ModelDirectory:
    """The files that building or augmenting a model writes.

    Attributes:
        path: The directory.
        recipe: The system's configuration.
        existing_reordering_types: The reordering types of the existing model that is augmented. They override the
            recipe's.
        n_copied_tables: The number of additional phrase tables that are copied from the existing model.
        has_provenance_table: Whether to write a list of the treebank's phrase pairs too.
    """

    path: Path
    recipe: Recipe
    existing_reordering_types: tuple[ReorderingType, ...] | None = None
    n_copied_tables: int = 0
    has_provenance_table: bool = False

    @property
    def scored_tables(self) -> list[Path]:
        """The phrase tables that the recipe builds."""
        return [self.path / name for name in _PHRASE_TABLE_NAMES[: self.recipe.n_tables]]

    @property
    def copied_tables(self) -> list[Path]:
        """The additional phrase tables of the existing model."""
        return [self.path / format_table_name("phrase-table", 1 + index) for index in range(self.n_copied_tables)]

    @property
    def phrase_tables(self) -> list[Path]:
        """All phrase tables, the scored ones first."""
        return [*self.scored_tables, *self.copied_tables]

    @property
    def reordering_tables(self) -> dict[Path, ReorderingType]:
        """The type of each reordering table, by path."""
        types = (
            parse_reordering_types(self.recipe.reordering)
            if self.existing_reordering_types is None
            else self.existing_reordering_types
        )
        stems = [f"reordering-table.{reordering_type.name}" for reordering_type in types]
        return {
            self.path / format_table_name(stem, stems[:index].count(stem)): types[index]
            for index, stem in enumerate(stems)
        }

    @property
    def provenance_table(self) -> Path | None:
        """The list of the treebank's phrase pairs, if it is written."""
        return self.path / "treebank-pairs.gz" if self.has_provenance_table else None

    @property
    def tables(self) -> list[Path]:
        """The phrase tables, the reordering tables and the provenance table."""
        return [*self.phrase_tables, *self.reordering_tables, *filter(None, [self.provenance_table])]

    @property
    def lexicons(self) -> list[Path]:
        """The lexical translation tables, indexed by direction."""
        return [self.path / name for name in _LEXICON_NAMES]

    @property
    def preorderer_files(self) -> list[Path]:
        """The preorderer and its parser, as far as the recipe needs them."""
        return _list_preorderer_paths(self.path, self.recipe.rewrite)

    @property
    def component_files(self) -> dict[ModelComponent, Path]:
        """The file of each neural component that the recipe selects."""
        return {component: self.path / component.file_name for component in get_components(self.recipe)}

    @property
    def files(self) -> list[Path]:
        """All files that writing this model may replace or delete."""
        preorderer_files = _list_preorderer_paths(self.path, "trees")  # stale ones would be loaded with this model
        return [
            self.path / CONFIG_NAME,
            *self.tables,
            *self.lexicons,
            *preorderer_files,
            *self.component_files.values(),
        ]

    def with_staging(self, staging: StagingDirectory) -> ModelDirectory:
        """Return the same model with its files in `staging`."""
        return replace(self, path=staging.path)

    def write_files(
        self, blocks: Iterable[TableText], lexicon: Lexicon | None, preorderer: Preorderer | None = None
    ) -> None:
        """Write the scored tables, the lexicons and the preorderer.

        Args:
            blocks: Consecutive blocks of the tables' text.
            lexicon: The lexical translation tables, or None to write none.
            preorderer: The preorderer, or None to write none. Its parser, if any, is copied too.
        """
        with ExitStack() as stack:
            streams = {
                path: stack.enter_context(open_output(path)) for path in self.tables if path not in self.copied_tables
            }
            for block in blocks:
                for path, text in zip(self.scored_tables, block.phrase_tables, strict=False):  # a block may have none
                    streams[path].write(text)
                for path, text in zip(self.reordering_tables, block.reordering_tables, strict=False):
                    streams[path].write(text)
                if self.provenance_table:
                    streams[self.provenance_table].write(block.provenance_table)
            if lexicon:
                for direction, path in enumerate(self.lexicons):
                    stack.enter_context(open_output(path)).write(lexicon.to_bytes(direction))
            if preorderer:
                stack.enter_context(open_output(self.path / _PREORDERER_NAME)).write(preorderer.to_bytes())
            if preorderer and preorderer.parser:
                stack.enter_context(open_output(self.path / _SOURCE_PARSER_NAME)).write(preorderer.parser.read_bytes())


def format_table_name(stem: str, index: int) -> str:
    """Return the file name of the table with the 0-based `index` among those with the same `stem`."""
    return f"{stem}.{index + 1}.gz" if index else f"{stem}.gz"


def _list_preorderer_paths(directory: Path, mode: str) -> list[Path]:
    """Return the paths in `directory` of the preorderer and its parser, as far as `mode` needs them."""
    names = {"none": [], "words": [_PREORDERER_NAME], "trees": [_PREORDERER_NAME, _SOURCE_PARSER_NAME]}
    return [directory / name for name in names[mode]]


def raise_max_phrase_length(config: MosesConfig, tables: TableSummary) -> MosesConfig:
    """Return `config` with a ``max-phrase-length`` that covers all phrases of `tables`; Moses ignores longer ones."""
    if tables.longest_source <= config.max_phrase_length:
        return config
    return config.with_sections({"max-phrase-length": [str(tables.longest_source)]})


def write_config(path: StrPath, config: MosesConfig) -> None:
    """Write `config` as a moses.ini at `path`."""
    write_lines(path, config.format_lines(Path(path).parent))


def commit_model(staging: StagingDirectory, config: MosesConfig) -> None:
    """Replace the model in an output directory with a staged one.

    The directory's moses.ini names a complete model at every moment: the old one, the staged one, then the new one.
    Unmodified files of the old model that the new one lacks are deleted.

    Args:
        staging: Holds all files of the new model except its moses.ini.
        config: The new configuration, with the paths of the staged files.
    """
    directory = staging.output.path.absolute()
    features = []
    for feature in config.features:
        path = Path(feature.arguments.get("path", ""))
        is_staged = path.parent == staging.path
        features.append(feature.with_arguments({"path": directory / path.name}) if is_staged else feature)
    write_lines(staging.path / CONFIG_NAME, replace(config, features=features).format_lines(directory))
    still_used = {file.name for file in config.list_files() if file.parent == directory}
    obsolete = sorted(staging.output.read_manifest().keys() - still_used)
    staging.commit(obsolete, index=CONFIG_NAME, interim=join_lines(config.format_lines(directory)))


@dataclass(frozen=True)
class ModelFiles:
    """The files of a stored model. Each group is validated when it is listed, so only a file that is used must exist.

    The moses.ini names the tables, language models and neural components. The text pipeline and the preorderer have
    fixed names in the directory of the first phrase table.

    Attributes:
        config: The model's moses.ini.
    """

    config: MosesConfig

    @property
    def directory(self) -> Path:
        """The directory of the files that the moses.ini does not name."""
        tables = self.config.tables
        return Path(tables[0].arguments.get("path", self.config.name) if tables else self.config.name).parent

    def list_existing_files(self) -> list[Path]:
        """Return every file that using the model may read, the moses.ini included, without validating any."""
        unnamed = (self.directory / name for name in (*PIPELINE_FILES, _PREORDERER_NAME, _SOURCE_PARSER_NAME))
        return [Path(self.config.name), *self.config.list_files(), *filter(Path.is_file, unnamed)]

    def list_preorderer_files(self) -> list[Path]:
        """Return the preorderer and its parser, even without their metadata, which Moses' tuning drops.

        Raises:
            ValidationError: The metadata names an unknown pre-ordering mode, or one of its files is missing.
        """
        if (mode := self.config.metadata.get(PREORDERING_METADATA_KEY)) is None:
            return list(takewhile(Path.is_file, _list_preorderer_paths(self.directory, "trees")))
        if mode not in PREORDERING_MODES:
            suggestion = suggest_choice(mode, PREORDERING_MODES)
            raise ValidationError(f"{self.config.name}: unknown {PREORDERING_METADATA_KEY} {mode!r}; {suggestion}")
        files = _list_preorderer_paths(self.directory, mode)
        return [self.get_required_file(file.name, "translates pre-ordered text") for file in files]

    def list_pipeline_files(self) -> list[Path]:
        """Return the files of the text pipeline, which a model from Moses' own training may lack altogether.

        Raises:
            ValidationError: The pipeline's configuration file is missing or corrupt, or a file that it needs is
                missing.
        """
        pipeline = self.read_pipeline()
        if pipeline and self._has_recaser():
            self.get_required_file(RECASER_FILE, "restores the case and typography of its output")
        if pipeline and pipeline.case == "true":
            self.get_required_file(TRUECASE_MODEL_FILE, "translates truecased text")
        return list(filter(Path.is_file, (self.directory / name for name in PIPELINE_FILES)))

    def read_pipeline_files(self) -> dict[str, bytes]:
        """Read the files of the text pipeline, in order to copy them beside another phrase table.

        Returns:
            File contents by name.

        Raises:
            ValidationError: A file is missing, or is a symbolic link that leads out of the model.
        """
        files = self.list_pipeline_files()
        case = restore_pipeline_metadata(self.config).metadata.get("case", "true")
        if case != "true":  # the model does not need a truecaser
            files = [file for file in files if file.name != TRUECASE_MODEL_FILE or is_inside(file, self.directory)]
        return {file.name: read_file_inside(file, self.directory) for file in files}

    def read_pipeline(self) -> TextPipeline | None:
        """Return the text pipeline that the model records, if any.

        Raises:
            ValidationError: The pipeline's configuration file is corrupt, or is in the metadata but missing.
        """
        if PIPELINE_METADATA_KEY not in self.config.metadata and not (self.directory / PIPELINE_CONFIG_FILE).is_file():
            return None
        self.get_required_file(PIPELINE_CONFIG_FILE, "reads raw text")
        return TextPipeline.read(self.directory, [self.directory / TRUECASE_MODEL_FILE])

    def get_required_file(self, name: str, reason: str) -> Path:
        """Return the path of a file that the model cannot do without.

        Args:
            name: The file's name in `directory`.
            reason: What the model does with it, for the error message.

        Raises:
            ValidationError: The file is missing.
        """
        path = self.directory / name
        if not path.is_file():
            raise ValidationError(f"{self.config.name} {reason}, and needs {path} beside its phrase table")
        return path

    def _has_recaser(self) -> bool:
        """Check whether the pipeline has a recaser, as it does unless a manifest lists the pipeline without one."""
        return not any(
            PIPELINE_CONFIG_FILE in names and RECASER_FILE not in names for names in read_manifests(self.directory)
        )


def load_text_pipeline(
    config: MosesConfig,
    source_lang: str | None = None,
    target_lang: str | None = None,
    case: str | None = None,
) -> TextPipeline:
    """Load the text pipeline that a model records, with the user's overrides.

    A model from another toolkit records none. Its token rules are inferred from the vocabulary of its phrase table, if
    that can be read.

    Args:
        config: The model's moses.ini.
        source_lang: Overrides the recorded source language.
        target_lang: Overrides the recorded target language.
        case: Overrides the recorded casing.

    Returns:
        The pipeline.

    Raises:
        ValidationError: A language or the casing is neither recorded nor given, or a file is missing or corrupt.
    """
    files = ModelFiles(config)
    files.list_pipeline_files()  # raises if one is missing
    recorded = files.read_pipeline()
    overrides = dict(zip(_PIPELINE_KEYS, (source_lang, target_lang, case), strict=True))
    metadata = {
        **restore_pipeline_metadata(config).metadata,
        **{key: overrides[key] for key in _PIPELINE_KEYS if overrides[key]},
    }
    if missing := [f"`{key.replace('-', '_')}`" for key in _PIPELINE_KEYS if key not in metadata]:
        raise ValidationError(f"{config.name} does not record its text preprocessing; give {', '.join(missing)}")
    languages = parse_language_code(str(metadata["source-lang"])), parse_language_code(str(metadata["target-lang"]))
    case = str(metadata["case"])
    if case == "true":
        files.get_required_file(TRUECASE_MODEL_FILE, "translates truecased text")
    if recorded:
        return replace(recorded, languages=languages, case=case)
    rules = TokenRules(TOKEN_RULES_V1) if _has_v1_metadata(config) else _infer_rules_from_table(config)
    return TextPipeline(languages, case, rules, [files.directory / TRUECASE_MODEL_FILE])


def restore_pipeline_metadata(config: MosesConfig) -> MosesConfig:
    """Return `config` with the languages and casing of its recorded pipeline, since Moses' tuning drops metadata."""
    files = ModelFiles(config)
    recorded = files.read_pipeline() if (files.directory / PIPELINE_CONFIG_FILE).is_file() else None
    return replace(config, metadata={**config.metadata, **recorded.metadata}) if recorded else config


def detect_token_rules(config: MosesConfig, source_words: Mapping[str, int]) -> TokenRules:
    """Determine how a model's corpus was tokenised.

    Args:
        config: The model's moses.ini.
        source_words: The frequency of each source word in the phrase table, for a model that records no pipeline.

    Returns:
        The recorded or inferred rules.
    """
    if recorded := ModelFiles(config).read_pipeline():
        return recorded.rules
    return TokenRules(TOKEN_RULES_V1) if _has_v1_metadata(config) else TokenRules.from_vocabulary(source_words)


def _has_v1_metadata(config: MosesConfig) -> bool:
    """Check for the languages and the casing in the metadata, which is all that version 0.1.0 recorded."""
    return all(key in config.metadata for key in _PIPELINE_KEYS)


def _infer_rules_from_table(config: MosesConfig) -> TokenRules:
    """Infer the token rules from the source vocabulary of the phrase table, or assume Moses' if it is binary."""
    try:
        config.validate_plain_text_tables()
    except ValueError:  # only Moses can read it
        return MOSES_TOKEN_RULES
    index = PhraseIndex(config)
    counts = dict.fromkeys(index.list_source_words(), 1)
    # A word's number of table entries approximates its frequency, which matters only for punctuation.
    punctuation = [word for word in counts if not has_alphanumeric(word) or "'" in word]
    matches = index.match_spans(Corpus.from_sentences([token] for token in punctuation))
    n_entries = index.group_offsets[matches.groups + 1] - index.group_offsets[matches.groups]
    counts.update(zip((punctuation[start] for start in matches.starts.tolist()), n_entries.tolist(), strict=True))
    return TokenRules.from_vocabulary(counts)
