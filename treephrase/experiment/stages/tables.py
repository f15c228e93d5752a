"""Stages that build each system's tables, filtered for the dev and test sets.

`TrainingFiles` is the training input of these and other stages. Stages with equal files share the loaded corpus.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.lexicon import LEXICON_SUFFIXES, find_lexicon_files
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reader import MosesConfig
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.corpus import Corpus
from treephrase.defaults import Side
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources, StageResults
from treephrase.experiment.stages import language_model
from treephrase.model_directory import CONFIG_NAME, ModelDirectory, TableSummary
from treephrase.neural.registry import get_component_fields
from treephrase.systems import Recipe
from treephrase.text.prepared_corpus import read_corpus_sizes
from treephrase.training import distill
from treephrase.training.build import add_language_models, build_config, write_tables
from treephrase.training.existing_model import ExistingModel
from treephrase.training.phrase_sources import AlignedCorpus, validate_source_names
from treephrase.treebank.compatibility import read_validated_lexicon
from treephrase.treebank.formats import iter_treebank, iter_trees

TABLES_VERSION = 1
"""The version of the table and export stages. If preorderer training changes, increment that in preordering.py too."""


class TrainingFiles(NamedTuple):
    """The files that a system is trained from.

    Attributes:
        source: The source side of the training corpus.
        target: The target side.
        alignment: The word alignment.
        treebank: The parallel treebank, if the system needs it.
        lexicons: The user's lexical translation tables, if any.
        syntax: The source trees and their parser if the system pre-orders by trees, and otherwise empty.
    """

    source: Path
    target: Path
    alignment: Path
    treebank: Path | None
    lexicons: tuple[str, ...]
    syntax: tuple[Path, ...]

    def read_corpus(self, resources: StageResources) -> AlignedCorpus:
        """Load the corpus once per run, through `resources`, so that systems share its extraction and pre-ordering."""
        without_trees = self._replace(treebank=None, syntax=())
        corpus = resources.load_once(without_trees, self._read_aligned_corpus)
        return resources.load_once(self, partial(self._attach_trees, corpus))

    def _read_aligned_corpus(self) -> AlignedCorpus:
        source, target, alignment = AlignedTextFiles(self.source, self.target, self.alignment).read_text()
        lexicon = read_validated_lexicon(get_lexicon_prefix(self.lexicons), [source, target])
        return AlignedCorpus(source, target, alignment, lexicon=lexicon)

    def _attach_trees(self, corpus: AlignedCorpus) -> AlignedCorpus:
        blocks = iter_treebank(self.treebank) if self.treebank else []
        node_pairs = PhraseInstances.concatenate([block.node_pairs for block in blocks])
        if not self.syntax:
            return corpus.attach_trees(node_pairs, tuple, None)
        trees, parser = self.syntax
        return corpus.attach_trees(node_pairs, partial(iter_trees, trees), parser)


@dataclass(frozen=True)
class BaselineSetting:
    """An existing model as a stage setting.

    Attributes:
        model: The existing model.
    """

    model: ExistingModel

    def to_cache_key(self) -> int:
        """Return the cache key. The model's tables count as inputs, and its weights do not affect the new tables."""
        return self.model.config.max_phrase_length


@dataclass(frozen=True)
class TableSettings:
    """The settings of one system's tables.

    Attributes:
        model: The output files and the recipe.
        baseline: The existing model to augment, or None to build the tables from the corpus.
    """

    model: ModelDirectory
    baseline: BaselineSetting | None

    def to_cache_key(self) -> object:
        """Return the cache key. Components change no entry, but a filtered table must cover their substitutions."""
        excluded = get_component_fields()
        recipe = {name: value for name, value in self.model.recipe.to_cache_key().items() if name not in excluded}
        substitutions = [component.substitution_key for component in self.model.component_files]
        pruning = [distill.SETTINGS.pruning] if self.model.recipe.teacher else []
        return (recipe, self.baseline, *filter(None, substitutions), *pruning)

    def build_config(
        self,
        summary: TableSummary,
        language_model: tuple[Path, int] | None,
        added_models: Sequence[tuple[Path, int]] = (),
    ) -> MosesConfig:
        """Return the model's configuration before tuning.

        Args:
            summary: The summary of the tables that were written.
            language_model: The language model's path and order. An existing model keeps its own.
            added_models: The path and order of each further language model.
        """
        if self.baseline:
            return add_language_models(self.baseline.model.build_config(self.model, summary), added_models)
        return add_language_models(build_config(self.model, summary, language_model), added_models)


class AlignedTextFiles(NamedTuple):
    """The files of a word-aligned text.

    Attributes:
        source: The source side, tokenised and cased for the models.
        target: The target side.
        alignment: The word alignment.
    """

    source: Path
    target: Path
    alignment: Path

    def read_text(self) -> tuple[Corpus, Corpus, WordAlignment]:
        """Return the source side, the target side and the word alignment."""
        source = Corpus.read(self.source)
        target = Corpus.read(self.target)
        return source, target, WordAlignment.read(self.alignment, source.lengths, target.lengths)


class TableInputs(NamedTuple):
    """The input files of one system's tables.

    Attributes:
        training: The training corpus, or None if an existing table is only filtered.
        existing_tables: The tables of the existing model, if any.
        filter_for: The decoder inputs to filter the tables for, or none for unfiltered tables.
        added_texts: The synthetic text of a distilled system, whose extracted pairs are a further phrase source.
        corpus_weights: With extra corpora, the files with the size and with the weight of each corpus in `training`.
    """

    training: TrainingFiles | None
    existing_tables: Sequence[StrPath]
    filter_for: Sequence[Path]
    added_texts: Sequence[AlignedTextFiles] = ()
    corpus_weights: Sequence[Path] = ()


def get_training_files(resolved: ResolvedExperiment, recipe: Recipe | None = None) -> TrainingFiles:
    """Return the training corpus of `resolved` with its word alignment, and the trees that `recipe` needs, if any."""
    layout = resolved.layout
    parser = resolved.experiment.find_parser(Side.SOURCE)
    return TrainingFiles(
        *layout.corpus.get_text_paths("train"),
        layout.alignment,
        treebank=layout.treebank if recipe and recipe.needs_subtree_alignment else None,
        lexicons=tuple(find_lexicon_files(resolved.experiment.training.lex)),
        syntax=(layout.get_trees_path(Side.SOURCE), parser) if recipe and recipe.needs_source_trees and parser else (),
    )


def needs_training_corpus(recipe: Recipe) -> bool:
    """Return whether a system with `recipe` needs the training corpus even when it augments an existing table."""
    return recipe.needs_subtree_alignment or recipe.adds_pairs or bool(recipe.component_names)


def get_lexicon_prefix(lexicons: Sequence[StrPath]) -> str | None:
    """Return the path prefix from which `find_lexicon_files` derived `lexicons`, or None if there are none."""
    return str(lexicons[0]).rpartition(f".{LEXICON_SUFFIXES[0]}")[0] if lexicons else None


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Build the stages that write each system's filtered tables.

    Args:
        resolved: The resolved experiment.

    Yields:
        One stage per system, whose result is a `TableSummary`.

    Raises:
        ValidationError: A recipe names an unknown phrase source.
    """
    layout = resolved.layout
    for system, recipe in resolved.experiment.recipes.items():
        validate_source_names(recipe)
        model = get_filtered_model(resolved, system)
        settings = get_table_settings(resolved, model)
        inputs = get_table_inputs(resolved, system, [layout.get_input_path(system, text) for text in layout.sources])
        outputs = [*model.tables, *model.lexicons, *model.preorderer_files]
        tuned_config = [model.path / CONFIG_NAME]
        yield Stage(
            f"tables {system}", TABLES_VERSION, settings, inputs, outputs, build_tables, invalidates=tuned_config
        )


def get_model_directory(resolved: ResolvedExperiment, system: str, path: Path) -> ModelDirectory:
    """Return the files that the model of `system`, a system of `resolved`, has in the directory `path`."""
    recipe = resolved.experiment.recipes[system]
    if resolved.existing_model:
        return resolved.existing_model.get_output_directory(path, recipe)
    return ModelDirectory(path, recipe)


def get_filtered_model(resolved: ResolvedExperiment, system: str) -> ModelDirectory:
    """Return the files of the filtered model of `system`, a system of `resolved`, with a provenance table."""
    return replace(
        get_model_directory(resolved, system, resolved.layout.get_filtered_directory(system)), has_provenance_table=True
    )


def get_table_settings(resolved: ResolvedExperiment, model: ModelDirectory) -> TableSettings:
    """Return the settings for writing `model`, which augments the existing model of `resolved` if it has one."""
    return TableSettings(model, BaselineSetting(resolved.existing_model) if resolved.existing_model else None)


def get_table_inputs(resolved: ResolvedExperiment, system: str, filter_for: Sequence[Path] = ()) -> TableInputs:
    """Return the input files of a system's tables.

    Args:
        resolved: The resolved experiment.
        system: The system's name.
        filter_for: The decoder inputs to filter the tables for, or none for unfiltered tables.
    """
    recipe = resolved.experiment.recipes[system]
    existing_model = resolved.existing_model
    training = get_training_files(resolved, recipe) if needs_training_corpus(recipe) or not existing_model else None
    corpus = resolved.layout.corpus
    corpus_weights = (corpus.sizes_path, corpus.weights_path) if resolved.experiment.corpus.extra_corpus else ()
    synthetic = distill.DistillationDirectory(resolved.layout.get_system_directory(system))
    added_texts = [AlignedTextFiles(synthetic.source, synthetic.target, synthetic.alignment)] if recipe.teacher else []
    return TableInputs(
        training, existing_model.table_files if existing_model else [], filter_for, added_texts, corpus_weights
    )


def get_table_summary(results: StageResults, system: str) -> TableSummary:
    """Return the summary of the filtered tables of `system` from the stage `results`."""
    return results.get_result(f"tables {system}", TableSummary)


def build_filtered_config(resolved: ResolvedExperiment, system: str, results: StageResults) -> MosesConfig:
    """Return the untuned configuration of a system's filtered model.

    Args:
        resolved: The resolved experiment.
        system: The system's name.
        results: The stage results, including that of the system's tables.
    """
    settings = get_table_settings(resolved, get_filtered_model(resolved, system))
    return settings.build_config(
        get_table_summary(results, system),
        language_model.get_path_and_order(resolved),
        language_model.list_added_models(resolved, system),
    )


def build_tables(
    settings: TableSettings, inputs: TableInputs, outputs: object, resources: StageResources
) -> TableSummary:
    """Write one system's tables, lexicons and preorderer.

    Args:
        settings: The output files, the recipe and the existing model, if any.
        inputs: The training corpus and the text to filter for.
        outputs: Unused, since `settings` names the output files.
        resources: The workspace, the progress listener and the shared corpus.

    Returns:
        The summary of the tables.
    """
    training = inputs.training.read_corpus(resources) if inputs.training else AlignedCorpus.empty()
    if inputs.corpus_weights:
        sizes, weights = inputs.corpus_weights
        sentence_weights = np.repeat(np.array(read_lines(weights), np.float32), read_corpus_sizes(sizes))
        training = replace(training, sentence_weights=sentence_weights)
    for files in inputs.added_texts:
        training = distill.add_synthetic_text(training, AlignedCorpus(*files.read_text()), settings.model.recipe)
    text = Corpus.read(*inputs.filter_for) if inputs.filter_for else None
    if settings.baseline:
        return settings.baseline.model.write_tables(
            training, settings.model, text, resources.workspace, resources.progress
        )
    return write_tables(training, settings.model, text, resources.workspace, resources.progress, is_preordered=True)
