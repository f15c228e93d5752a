"""A user-supplied Moses model, and the tables and the moses.ini that a recipe derives from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.config.reader import LEXICAL_REORDERING, MosesConfig, build_default_config, read_config
from moses_integration.phrase_table.builder import count_table
from moses_integration.phrase_table.format_detection import (
    TableFormat,
    detect_table_format,
    find_text_table,
    substitute_text_tables,
)
from moses_integration.phrase_table.phrase_pairs import N_STANDARD_SCORES, TableStatistics
from moses_integration.phrase_table.reader import is_binarized, is_table, read_entries
from moses_integration.phrase_table.settings import PhraseScoring
from moses_integration.phrase_table.sources import ReorderingTable, TableSource
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.string_array import join_lines
from moses_integration.text.corpus import Corpus
from treephrase.io.atomic import write_blocks
from treephrase.model_directory import ModelDirectory, ModelFiles, TableSummary, raise_max_phrase_length
from treephrase.neural.registry import add_components
from treephrase.progress import Progress, resolve_thread_count
from treephrase.systems import MAX_PHRASE_LENGTH, Recipe
from treephrase.training import compatibility
from treephrase.training.build import write_counted_table, write_tables
from treephrase.training.compatibility import Incompatibility
from treephrase.training.phrase_sources import AlignedCorpus, create_sources
from treephrase.treebank.compatibility import validate_vocabulary_match

_ADDED_TABLE_PREFIX = "TreebankModel"


@dataclass(frozen=True)
class ExistingModel:
    """An existing Moses model, which is only read.

    Attributes:
        config: Its configuration, with binarised tables replaced by their text tables. A phrase table without a
            moses.ini gets Moses' default configuration, with no lexicalised reordering.
        table: The format of its first phrase table, to which pairs are added.
    """

    config: MosesConfig
    table: TableFormat

    @classmethod
    def read(
        cls,
        path: StrPath,
        recipes: Mapping[str, Recipe],
        threads: int | None,
        progress: Progress,
        find_extra_incompatibilities: Callable[[MosesConfig], Iterable[Incompatibility]] = lambda _: (),
    ) -> ExistingModel:
        """Read a model, scan its first phrase table, and validate that it supports some systems.

        Args:
            path: The model's moses.ini, or a phrase table.
            recipes: The systems to derive from it, each by the name to use in error messages.
            threads: The number of threads, or None for all cores.
            progress: Receives progress updates, and a message for each way in which a recipe is adapted.
            find_extra_incompatibilities: An additional check of the configuration.

        Returns:
            The model.

        Raises:
            ValueError: A file is malformed, or there are incompatibilities, which are all reported in one error.
        """
        incompatibilities = list(compatibility.find_recipe_incompatibilities(recipes))
        config = None
        table_path = Path(path)
        try:
            if is_binarized(path):
                table_path = find_text_table(table_path) or table_path
            elif not is_table(path):
                config = _read_with_text_tables(path, progress)
                incompatibilities += [
                    *compatibility.find_model_incompatibilities(config, recipes),
                    *find_extra_incompatibilities(config),
                ]
                table_path = config.get_file(config.tables[0]) if config.tables else table_path
            with progress.task("read phrase table"):
                table_format = detect_table_format(
                    table_path, resolve_thread_count(threads), first_block_only=bool(incompatibilities)
                )
        except OSError, ValueError:
            compatibility.raise_incompatibilities(incompatibilities)  # they explain the error, or must be fixed first
            raise
        if not config:
            config = build_default_config([table_path], table_format.n_scores, None, None)
            incompatibilities += compatibility.find_preordering_incompatibilities(config, str(table_path))
        compatibility.raise_incompatibilities(
            [*incompatibilities, *compatibility.find_count_incompatibilities(table_format, recipes)]
        )
        model = cls(config, table_format)
        for message in dict.fromkeys(
            message for recipe in recipes.values() for message in model._describe_adaptations(recipe)
        ):
            progress.note(message)
        return model

    @property
    def reordering_tables(self) -> list[ReorderingTable]:
        """The lexicalised reordering tables."""
        config = self.config
        return [
            ReorderingTable(config.get_file(feature), config.get_reordering_type(feature))
            for feature in config.get_features(LEXICAL_REORDERING)
        ]

    @property
    def other_tables(self) -> list[Path]:
        """The phrase tables after the first, to which no pairs are added."""
        return [self.config.get_file(feature) for feature in self.config.tables[1:]]

    @property
    def table_files(self) -> list[StrPath]:
        """The files of all phrase tables and reordering tables."""
        return [self.table.path, *(table.path for table in self.reordering_tables), *self.other_tables]

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe`, with fill-up instead of summed counts if the table's counts cannot be recovered."""
        return replace(recipe, combination="fill-up") if self.table.count_error and _sums_counts(recipe) else recipe

    def _describe_adaptations(self, recipe: Recipe) -> Iterator[str]:
        """Yield messages about how the pairs of `recipe` are combined with this particular model."""
        path = self.table.path
        if self.adapt_recipe(recipe) != recipe:
            yield f"new pairs are added to {path} by fill-up, which keeps its entries, since {self.table.count_error}"
        elif self.table.discount_factors and _sums_counts(recipe):
            yield f"{path} is smoothed, so the added counts are discounted by the same factors"
        if self.other_tables and recipe.adds_pairs:
            yield f"pairs are added to the first of {len(self.config.tables)} phrase tables, {path}"

    def get_output_directory(self, path: Path, recipe: Recipe) -> ModelDirectory:
        """Return the layout of the directory `path` for the model that `recipe` derives from this one."""
        reordering_types = tuple(table.reordering_type for table in self.reordering_tables)
        return ModelDirectory(
            path,
            self.adapt_recipe(recipe),
            existing_reordering_types=reordering_types,
            n_copied_tables=len(self.other_tables),
        )

    def read_pipeline_files(self) -> dict[str, bytes]:
        """Return the text pipeline's files, such as the truecaser, by name. A derived table needs a copy of them."""
        return ModelFiles(self.config).read_pipeline_files()

    def validate_vocabulary(self, corpora: Sequence[Corpus]) -> None:
        """Raise `ValueError` if the source and target `corpora` do not match the table's vocabulary."""
        validate_vocabulary_match(
            [corpus.count_words() for corpus in corpora], self.table.word_counts, str(self.table.path)
        )

    def write_tables(
        self,
        training_corpus: AlignedCorpus,
        model_directory: ModelDirectory,
        filter_text: Corpus | None,
        workspace: Workspace,
        progress: Progress,
    ) -> TableSummary:
        """Write the augmented tables, and copy the other phrase tables.

        Args:
            training_corpus: The corpus of the added phrase sources.
            model_directory: The directory to write to, from `get_output_directory`.
            filter_text: If not None, only the entries whose source phrase occurs in this text are written.
            workspace: The workers, the temporary directory and the memory limit.
            progress: Receives progress updates.

        Returns:
            The augmented table's statistics and the length of the longest added source phrase.
        """
        extended_filter_text = training_corpus.add_oov_substitutes(filter_text, model_directory.recipe)
        if model_directory.recipe.extract_from == "none":
            table_summary = write_tables(
                training_corpus, model_directory, filter_text, workspace, progress, self.table.escaped
            )
        else:
            table_summary = self._write_merged_tables(
                training_corpus, model_directory, extended_filter_text, workspace, progress
            )
        for original, path in zip(self.other_tables, model_directory.copied_tables, strict=True):
            blocks = read_entries(
                original, self._build_source_filter(extended_filter_text, table_summary.longest_source)
            )
            write_blocks(path, (join_lines(block.lines) for block in blocks))
        return table_summary

    def _write_merged_tables(
        self,
        training_corpus: AlignedCorpus,
        model_directory: ModelDirectory,
        filter_text: Corpus | None,
        workspace: Workspace,
        progress: Progress,
    ) -> TableSummary:
        """Merge the recipe's added phrase sources into the first phrase table and the reordering tables."""
        with progress.task("count phrases"):
            inputs = training_corpus.prepare_source_inputs(model_directory.recipe)
            sources = create_sources(inputs, TableSource(self.table, self.reordering_tables, bool(self.other_tables)))
            max_added_length = max((source.max_source_length for source in sources[1:]), default=0)
            table = count_table(
                sources,
                model_directory.recipe,
                workspace,
                source_filter=self._build_source_filter(filter_text, max_added_length),
                escaped=self.table.escaped,
                max_length=min(self.table.max_source_length, MAX_PHRASE_LENGTH),
            )
        return write_counted_table(
            table, model_directory, inputs.text.lexicon if len(training_corpus.source) else None, None, progress
        )

    def _build_source_filter(self, filter_text: Corpus | None, max_added_length: int) -> np.ndarray | None:
        """Return a hash index of the phrases of `filter_text` up to the model's maximum phrase length."""
        max_length = min(max(max_added_length, self.config.max_phrase_length), MAX_ALIGNED_TOKENS)
        return None if filter_text is None else filter_text.build_phrase_index(max_length)

    def build_config(self, model_directory: ModelDirectory, table_summary: TableSummary) -> MosesConfig:
        """Build the augmented model's configuration from the existing one.

        Provenance scores get a weight of 0, and a separate table of added pairs gets the weights of the first table.

        Args:
            model_directory: The augmented model's files and recipe.
            table_summary: The result of `write_tables`.

        Returns:
            The configuration, which names the new tables.
        """
        config = self.config
        old_tables = self.config.tables
        n_weights = N_STANDARD_SCORES if model_directory.recipe.extract_from == "none" else None
        weights = list(config.get_weights(old_tables[0]))[:n_weights]
        weights += [0.0] * model_directory.recipe.n_provenance_scores
        first_path, *added_paths = model_directory.scored_tables
        table_features = [*old_tables, *config.get_features(LEXICAL_REORDERING)]
        paths = zip(
            table_features,
            [first_path, *model_directory.copied_tables, *model_directory.reordering_tables],
            strict=True,
        )
        new_arguments: dict[str, dict[str, object]] = {
            feature.name: {"path": path.absolute()} for feature, path in paths
        }
        new_arguments[old_tables[0].name]["num-features"] = len(weights)
        features = [feature.with_arguments(new_arguments.get(feature.name, {})) for feature in config.features]
        config = replace(config, features=features).with_weights({old_tables[0].name: weights})
        if len(old_tables) == 1:
            config = config.with_sections({"mapping": ["0 T 0"]})
        for path in added_paths:
            config = _append_table(config, path)
        config = raise_max_phrase_length(config, table_summary)
        return add_components(config, model_directory.component_files)

    def compute_statistics(self, workspace: Workspace) -> TableStatistics:
        """Compute the statistics of the unchanged table.

        Args:
            workspace: Gives the number of threads.

        Returns:
            The statistics.
        """
        return count_table([TableSource(self.table)], PhraseScoring(), workspace).statistics


def _read_with_text_tables(path: StrPath, progress: Progress) -> MosesConfig:
    """Read the moses.ini at `path`, and report each binarised table that is replaced by its text table."""
    original = read_config(path)
    config = substitute_text_tables(original)
    for old_feature, new_feature in zip(original.features, config.features, strict=True):
        if old_feature != new_feature:
            progress.note(
                f"{old_feature.name} is binarised, so its text table is used: {new_feature.arguments['path']}"
            )
    return config


def _append_table(config: MosesConfig, path: Path) -> MosesConfig:
    """Append the phrase table `path` with the first table's settings and weights, on a separate decoding path."""
    tables = config.tables
    name = f"{_ADDED_TABLE_PREFIX}{sum(table.name.startswith(_ADDED_TABLE_PREFIX) for table in tables)}"
    features = list(config.features)
    feature = replace(tables[0], name=name).with_arguments({"path": path.absolute()})
    features.insert(features.index(tables[-1]) + 1, feature)
    mapping = [*config.sections["mapping"], f"{len(tables)} T {len(tables)}"]
    config = replace(config, features=features).with_sections({"mapping": mapping})
    return config.with_weights({name: config.get_weights(tables[0])})


def _sums_counts(recipe: Recipe) -> bool:
    """Return whether `recipe` adds counts to the table's, and assumes that its scores follow from those counts."""
    return recipe.combines_sources and recipe.combination == "counts" and recipe.smoothing == "none"
