"""Per-input phrase tables, with which an unmodified Moses searches a model that has components.

Moses gives a phrase pair the same scores wherever it occurs. So each input token is identified by its index in the
text, and each translation option becomes a table entry whose scores include those of the components.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import override

import numpy as np

from moses_integration.config.reader import LEXICAL_REORDERING, TEXT_TABLE, FeatureFunction, MosesConfig, Weights
from moses_integration.decoder.external_moses import is_model_escaped
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.decoder.phrase_index import format_scores, hash_phrases
from moses_integration.decoder.source import OverlapPolicy, SourceBatch
from moses_integration.decoder.translation_options import TranslationOptions
from moses_integration.decoder.xml_writer import validate_forced_lengths
from moses_integration.phrase_table.reader import SCORES_FIELD, read_entries
from moses_integration.runtime.hashing import build_index, find_rows, hash_pairs, hash_spans
from moses_integration.runtime.string_array import StringArray, format_phrases, join_columns, join_lines
from moses_integration.text.corpus import Corpus
from treephrase.io.atomic import open_output
from treephrase.model_directory import format_table_name
from treephrase.neural.registry import get_option_features, remove_components

_MERGED_TABLE_FILE = "phrase-table.gz"
_MERGED_TABLE_NAME = "Options0"
_UNKNOWN_WORD_PENALTY = "UnknownWordPenalty"

type _EntryFormatter = Callable[[TranslationOptions], tuple[np.ndarray | slice, StringArray]]
"""Returns the indices of the options that belong in one table, and their entries without the source field."""


@dataclass(frozen=True)
class InputTables(ABC):
    """The tables, input and configuration with which Moses translates one text. A subclass defines the table format.

    Attributes:
        model: The configuration of a model with components.
        directory: The directory of the table files.
    """

    model: MosesConfig
    directory: Path

    @staticmethod
    def from_model(model: MosesConfig, directory: Path) -> InputTables:
        """Select the table format for a model.

        Args:
            model: The configuration of a model with components.
            directory: The directory of the table files.

        Returns:
            Factored tables if `model` has a feature that the built-in decoder lacks, or else a merged table.
        """
        table_format = _FactoredTables if list_unsupported_settings(remove_components(model)) else _MergedTables
        return table_format(model, directory)

    @property
    @abstractmethod
    def file_names(self) -> list[str]:
        """The names of the files that `write_tables` creates."""

    @abstractmethod
    def build_config(self) -> MosesConfig:
        """Return the Moses configuration that uses these tables."""

    @abstractmethod
    def build_option_config(self, candidate_count: int) -> MosesConfig:
        """Return the configuration with which the built-in decoder collects the options for these tables.

        Args:
            candidate_count: The number of options for each span that the components score.
        """

    @abstractmethod
    def select_markup(self, text: SourceBatch) -> SourceBatch:
        """Return a text with only the constraints that its tables do not express, which Moses gets as XML input.

        Args:
            text: The text that was passed to `write_tables`.

        Raises:
            ValidationError: If a forced translation is too long for Moses.
        """

    def format_input(self, text: Corpus) -> bytes:
        """Return Moses' input for the tables of a text.

        Args:
            text: The text that was passed to `write_tables`.
        """
        indices = np.arange(len(text.ids), dtype=np.int32)
        return join_lines(format_phrases(self._format_tokens(text), indices, text.offsets[:-1], text.offsets[1:]))

    def write_tables(self, text: Corpus, batches: Iterable[TranslationOptions]) -> None:
        """Write an entry for each translation option of a text.

        Args:
            text: The source text.
            batches: Its scored options, whose sentence indices refer to `text`.
        """
        tokens = self._format_tokens(text)
        indices = np.arange(len(text.ids), dtype=np.int32)
        formatters = self._create_formatters(text)
        with ExitStack() as stack:
            streams = [stack.enter_context(open_output(self.directory / name)) for name in self.file_names]
            for options in filter(len, batches):
                sources = format_phrases(tokens, indices, *_get_token_spans(text, options))
                for stream, format_entries in zip(streams, formatters, strict=True):
                    option_indices, entries = format_entries(options)
                    stream.write(join_lines(sources[option_indices], b" ||| ", entries))

    def split_feature_values(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Convert the feature values of Moses' n-best lists to those of `model`.

        Args:
            values: Arrays [hypotheses, scores] by feature name in `build_config`.

        Returns:
            Arrays by feature name in `model`. A feature that several tables include is summed over them.
        """
        model_values: dict[str, np.ndarray] = {}
        for table_name, features in self._table_features.items():
            bounds = np.cumsum([self.model.get_score_count(feature) for feature in features])[:-1]
            for feature, columns in zip(features, np.split(values[table_name], bounds, axis=1), strict=True):
                if feature.feature_type != _UNKNOWN_WORD_PENALTY:
                    model_values[feature.name] = (
                        model_values[feature.name] + columns if feature.name in model_values else columns
                    )
        return {name: array for name, array in values.items() if name != _MERGED_TABLE_NAME} | model_values

    @property
    def _component_features(self) -> list[FeatureFunction]:
        return list(get_option_features(self.model).values())

    @property
    def _table_weights(self) -> Weights:
        """The weights of each written phrase table, by its feature name."""
        return {
            name: [weight for feature in features for weight in self.model.get_weights(feature)]
            for name, features in self._table_features.items()
        }

    @property
    @abstractmethod
    def _table_features(self) -> dict[str, list[FeatureFunction]]:
        """The features of `model` whose scores each written phrase table concatenates, by its feature name."""

    @abstractmethod
    def _format_tokens(self, text: Corpus) -> StringArray:
        """Return a unique string for each token of `text`."""

    @abstractmethod
    def _create_formatters(self, text: Corpus) -> list[_EntryFormatter]:
        """Return the formatter of each of `file_names`."""


def _get_token_spans(text: Corpus, options: TranslationOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the end of each option as indices into ``text.ids``."""
    sentence_starts = text.offsets[options.sentences]
    return sentence_starts + options.starts, sentence_starts + options.ends


def _format_token_indices(text: Corpus) -> StringArray:
    return StringArray.from_strings(map(str, range(len(text.ids))))


class _MergedTables(InputTables):
    """Each token is replaced by its index. One table has the scores of all tables, the components and unknown words."""

    @property
    @override
    def file_names(self) -> list[str]:
        return [_MERGED_TABLE_FILE, *self._reordering_files]

    @override
    def build_config(self) -> MosesConfig:
        base_config = remove_components(self.model)
        factors = {"input-factor": 0, "output-factor": 0}
        directory = self.directory.absolute()
        table_weights = self._table_weights
        arguments = {"num-features": len(table_weights[_MERGED_TABLE_NAME]), "table-limit": 0, **factors}
        table = FeatureFunction(TEXT_TABLE, _MERGED_TABLE_NAME).with_arguments(
            {**arguments, "path": directory / _MERGED_TABLE_FILE}
        )
        overrides = {}
        for name, feature in self._reordering_files.items():  # each option has an entry, even for the condition "f"
            reordering_type = replace(self.model.get_reordering_type(feature), condition="fe")
            overrides[feature.name] = {"type": reordering_type.name, **factors, "path": directory / name}
        non_table_config = base_config.without_feature_types({TEXT_TABLE})
        features = [
            table,
            *(feature.with_arguments(overrides.get(feature.name, {})) for feature in non_table_config.features),
        ]
        config = replace(non_table_config, features=features, metadata={})
        return config.with_weights(table_weights).with_sections({"mapping": ["0 T 0"]})

    @override
    def build_option_config(self, candidate_count: int) -> MosesConfig:
        return remove_components(self.model)

    @override
    def select_markup(self, text: SourceBatch) -> SourceBatch:
        if not text.constraints:
            return text
        validate_forced_lengths(text.constraints, self.model.max_phrase_length)
        return text.with_constraints([replace(constraints, translations=()) for constraints in text.constraints])

    @property
    @override
    def _table_features(self) -> dict[str, list[FeatureFunction]]:
        penalties = self.model.get_features(_UNKNOWN_WORD_PENALTY)
        return {_MERGED_TABLE_NAME: [*self.model.tables, *self._component_features, *penalties]}

    @property
    def _reordering_files(self) -> dict[str, FeatureFunction]:
        features = self.model.get_features(LEXICAL_REORDERING)
        return {format_table_name("reordering-table", index): feature for index, feature in enumerate(features)}

    @override
    def _format_tokens(self, text: Corpus) -> StringArray:
        return _format_token_indices(text)

    @override
    def _create_formatters(self, text: Corpus) -> list[_EntryFormatter]:
        escaped = is_model_escaped(self.model)

        def format_entries(
            features: Sequence[FeatureFunction], options: TranslationOptions
        ) -> tuple[slice, StringArray]:
            log_scores = np.hstack([options.get_feature_values(feature.name) for feature in features], dtype=np.float64)
            return slice(None), join_columns(
                options.targets.format_lines(escaped)[options.pair_indices], b" ||| ", format_scores(log_scores)
            )

        feature_groups = [*self._table_features.values(), *([line] for line in self._reordering_files.values())]
        return [partial(format_entries, features) for features in feature_groups]


class _FactoredTables(InputTables):
    """Each token keeps its word, for features such as an operation sequence model, and has its index as a factor.

    Each table keeps its name, alignments and sparse features, and has the components' scores after its own. Moses
    scores all other features itself, and copies an unknown word without component scores.
    """

    @property
    @override
    def file_names(self) -> list[str]:
        return [format_table_name("phrase-table", index) for index in range(len(self.model.tables))]

    @override
    def build_config(self) -> MosesConfig:
        base_config = remove_components(self.model)
        table_weights = self._table_weights
        features = list(base_config.features)
        for table, name in zip(base_config.tables, self.file_names, strict=True):
            overrides = {"num-features": len(table_weights[table.name]), "input-factor": "0,1", "output-factor": 0}
            overrides["tuneable"] = "true"  # Moses omits other features from n-best lists
            path = self.directory.absolute() / name
            features[features.index(table)] = table.with_arguments({**overrides, "path": path})
        config = replace(base_config, features=features, metadata={}).with_weights(table_weights)
        return config.with_sections({"input-factors": ["0", "1"], "factor-delimiter": [self._delimiter]})

    @override
    def build_option_config(self, candidate_count: int) -> MosesConfig:
        model = self.model
        tables = []
        for table in model.tables:
            limit = model.get_table_limit(table)
            arguments = {"path": model.get_file(table), "num-features": model.get_score_count(table)}
            arguments["table-limit"] = limit and max(limit, candidate_count)
            tables.append(replace(table, arguments={}).with_arguments(arguments))
        sections = {name: lines for name, lines in model.sections.items() if name in ("mapping", "max-phrase-length")}
        weights = {table.name: model.get_weights(table) for table in model.tables}
        return MosesConfig(tables, weights, sections, name=model.name)

    @override
    def select_markup(self, text: SourceBatch) -> SourceBatch:
        if not text.constraints:
            return text
        policy = OverlapPolicy.INCLUSIVE  # the tables already lack the entries that other policies exclude
        return text.with_constraints(
            [
                replace(sentence, translations=[forced._replace(policy=policy) for forced in sentence.translations])
                for sentence in text.constraints
            ]
        )

    @property
    @override
    def _table_features(self) -> dict[str, list[FeatureFunction]]:
        return {table.name: [table, *self._component_features] for table in self.model.tables}

    @property
    def _delimiter(self) -> str:
        return next((line for line in self.model.sections.get("factor-delimiter", ()) if line != "none"), "|")

    @override
    def _format_tokens(self, text: Corpus) -> StringArray:
        words = text.format_vocabulary(is_model_escaped(self.model))[text.ids]
        return join_columns(words, self._delimiter.encode(), _format_token_indices(text))

    @override
    def _create_formatters(self, text: Corpus) -> list[_EntryFormatter]:
        token_hashes = text.hash_tokens()
        source_filter = text.build_phrase_index(self.model.max_phrase_length)

        def format_entries(
            table_index: int, entries: _OriginalEntries, batch: TranslationOptions
        ) -> tuple[np.ndarray, StringArray]:
            indices = np.flatnonzero(batch.table_indices == table_index)
            options = batch.select_options(indices)
            entry_indices = entries.find_entries(hash_spans(token_hashes, *_get_token_spans(text, options)), options)
            fields: list[StringArray | bytes] = []
            for feature in self._component_features:
                fields += [b" ", format_scores(options.get_feature_values(feature.name))]
            return indices, join_columns(entries.prefixes[entry_indices], *fields, entries.suffixes[entry_indices])

        return [
            partial(format_entries, index, _OriginalEntries.from_file(self.model.get_file(table), source_filter))
            for index, table in enumerate(self.model.tables)
        ]


@dataclass(frozen=True)
class _OriginalEntries:
    """The text of entries of a model's phrase table, split at the point where the components' scores are inserted.

    Attributes:
        prefixes: Each entry from its target phrase to the end of its scores.
        suffixes: The remaining fields of each entry, such as its alignment and its sparse features.
        entries_by_pair: A hash index of the entries' phrase pairs.
    """

    prefixes: StringArray
    suffixes: StringArray
    entries_by_pair: np.ndarray

    @classmethod
    def from_file(cls, path: Path, source_filter: np.ndarray) -> _OriginalEntries:
        """Read the entries of the table at `path` whose source phrase is in the hash index `source_filter`."""
        empty = StringArray.from_strings([])
        prefixes = [empty]
        suffixes = [empty]
        pair_hashes = [np.empty(0, np.uint64)]
        for block in read_entries(path, source_filter):
            score_ends = block.fields[SCORES_FIELD].ends
            prefixes.append(join_columns(StringArray(block.lines.data, block.target.starts, score_ends)))
            suffixes.append(join_columns(StringArray(block.lines.data, score_ends, block.lines.ends)))
            pair_hashes.append(hash_pairs(block.source.compute_hashes(), block.target.compute_hashes()))
        return cls(
            StringArray.concatenate(prefixes),
            StringArray.concatenate(suffixes),
            build_index(np.concatenate(pair_hashes)),
        )

    def find_entries(self, source_hashes: np.ndarray, options: TranslationOptions) -> np.ndarray:
        """Return the index of the entry of each of `options`, whose source phrases have `source_hashes`."""
        target_hashes = hash_phrases(options.targets)
        return find_rows(self.entries_by_pair, hash_pairs(source_hashes, target_hashes[options.pair_indices]))
