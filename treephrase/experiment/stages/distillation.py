"""Stages that make a distilled system's synthetic text and second language model, between two rounds of tuning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from moses_integration.config.reader import MosesConfig
from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus
from treephrase.defaults import Side
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, PipelineStage, Stage, StageResources, StageResults
from treephrase.experiment.stages import language_model, tables
from treephrase.experiment.stages.alignment import WordAlignmentSettings
from treephrase.experiment.stages.corpus import PipelineFiles, TextSettings, get_pipeline_files, get_text_settings
from treephrase.experiment.stages.decoding import DecoderSettings, get_tuned_system
from treephrase.experiment.stages.tables import TrainingFiles
from treephrase.io.atomic import write_blocks
from treephrase.model_directory import CONFIG_NAME, ModelDirectory, TableSummary
from treephrase.neural.registry import add_components
from treephrase.training import distill
from treephrase.training.distill import DistillationDirectory, DistillationSettings
from treephrase.training.teacher_input import SelectionCounts, SentenceSelector, validate_source_text
from treephrase.translation.teacher import Teacher
from treephrase.treebank.formats import iter_trees


@dataclass(frozen=True)
class SelectionSettings:
    """The settings for selecting the teacher's input.

    Attributes:
        text: The languages, and how the user's text is preprocessed and validated.
        source_limit: The maximum number of sentences, or None for the default.
        seed: The random seed.
        distillation: The hyperparameters.
    """

    text: TextSettings
    source_limit: int | None
    seed: int
    distillation: DistillationSettings

    def to_cache_key(self) -> object:
        """Return the cache key, with only the hyperparameters that selection reads."""
        return [self.text, self.source_limit, self.seed, self.distillation.selection_key]


class SelectionInputs(NamedTuple):
    """The inputs for selecting the teacher's input.

    Attributes:
        source_text: The user's monolingual text, or none to make text from `trees`.
        trees: The source trees of the training corpus, or None with `source_text`.
        training: The source side of the training corpus.
        held_out: The dev and test sources before preprocessing.
        pipeline: The text pipeline.
    """

    source_text: Sequence[StrPath]
    trees: Path | None
    training: Path
    held_out: Sequence[Path]
    pipeline: PipelineFiles


class TeacherSettings(NamedTuple):
    """The settings of the teacher's translation.

    Attributes:
        decoder: The teacher's unfiltered model with its tuned weights, and the pop limit.
        rescore: Whether n-best lists are rescored.
    """

    decoder: DecoderSettings
    rescore: bool


class TeacherInputs(NamedTuple):
    """The inputs of the teacher's translation.

    Attributes:
        source: The selected sentences in the model's case.
        cased_source: The same sentences in their original case.
        model: The teacher's files.
        moses: The Moses executable, or None for the built-in decoder.
    """

    source: Path
    cased_source: Path
    model: Sequence[Path]
    moses: Path | None


def list_students(resolved: ResolvedExperiment) -> list[str]:
    """Return the names of the distilled systems of `resolved`."""
    return [system for system, recipe in resolved.experiment.recipes.items() if recipe.teacher]


def get_directory(resolved: ResolvedExperiment, system: str) -> DistillationDirectory:
    """Return the intermediate files of `system`, a distilled system of `resolved`."""
    return DistillationDirectory(resolved.layout.get_system_directory(system))


def get_selection_counts(results: StageResults, system: str) -> SelectionCounts:
    """Return, from the stage `results`, how many sentences were selected and dropped for the distilled `system`."""
    return results.get_result(f"source-text {system}", SelectionCounts)


def build_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Build the stages from each tuned teacher to the inputs of its student's tables.

    Args:
        resolved: The resolved experiment.

    Yields:
        For each distilled system, the stages that select the source text, write the teacher's unfiltered tables,
        translate the text, align it, and train the second language model. The user's text is selected in preflight.
    """
    experiment = resolved.experiment
    corpus = resolved.layout.corpus
    for system in list_students(resolved):
        directory = get_directory(resolved, system)
        yield from _build_selection_stages(resolved, system)

        teacher = experiment.recipes[system].teacher
        model = tables.get_model_directory(resolved, teacher, directory.teacher)
        yield Stage(
            f"teacher-tables {system}",
            tables.TABLES_VERSION,
            tables.get_table_settings(resolved, model),
            tables.get_table_inputs(resolved, teacher),
            [*model.tables, *model.lexicons, *model.preorderer_files],
            tables.build_tables,
        )
        name = f"teacher-translate {system}"
        yield DeferredStage(name, partial(_build_teacher_stage, name, resolved, system, model))

        yield Stage(
            f"align-synthetic {system}",
            1,
            WordAlignmentSettings(experiment.training.heuristic, experiment.seed),
            (tables.get_training_files(resolved), directory.source, directory.target),
            directory.alignment,
            _align_synthetic_text,
        )
        yield Stage(
            f"second-language-model {system}",
            1,
            distill.SETTINGS.lm_order,
            (corpus.get_text_path("train", Side.TARGET), directory.target),
            directory.language_model,
            _train_second_lm,
            invalidates=[resolved.layout.get_filtered_directory(system) / CONFIG_NAME],
        )


def _build_selection_stages(resolved: ResolvedExperiment, system: str) -> Iterator[Stage]:
    """Yield the stage that selects the text. If that must wait for the trees, a preflight stage states the time."""
    experiment = resolved.experiment
    layout = resolved.layout
    source_text = experiment.training.source_text
    settings = SelectionSettings(
        get_text_settings(resolved), experiment.training.source_limit, experiment.seed, distill.SETTINGS
    )
    inputs = SelectionInputs(
        source_text,
        None if source_text else layout.get_trees_path(Side.SOURCE),
        layout.corpus.get_text_path("train", Side.SOURCE),
        layout.raw_sources,
        get_pipeline_files(resolved),
    )
    if not source_text:
        yield Stage(f"estimate-time {system}", 1, settings, inputs.training, (), _report_expected_time, preflight=True)
    directory = get_directory(resolved, system)
    outputs = directory.source, directory.cased_source
    yield Stage(f"source-text {system}", 1, settings, inputs, outputs, _select_text, preflight=bool(source_text))


def _report_expected_time(settings: SelectionSettings, training: Path, _: object, resources: StageResources) -> None:
    limit = settings.distillation.resolve_limit(settings.source_limit, len(Corpus.read(training)))
    resources.progress.note(distill.describe_expected_time(limit, resources.threads))


def _select_text(
    settings: SelectionSettings, inputs: SelectionInputs, outputs: tuple[Path, Path], resources: StageResources
) -> SelectionCounts:
    progress = resources.progress
    training = Corpus.read(inputs.training)
    sources = [inputs.pipeline.read_source(path, not settings.text.tokenized) for path in inputs.held_out]
    selector = SentenceSelector(
        training,
        [text for source in sources for text in (source.tokens, source.merge_by_line(source.tokens))],
        inputs.pipeline.read_pipeline(),
        settings.distillation.resolve_limit(settings.source_limit, len(training)),
        settings.seed,
        settings.distillation,
    )
    if inputs.trees:
        selection = selector.select_from_trees(chain.from_iterable(iter_trees(inputs.trees)), progress)
    else:
        if not settings.text.trust_input:
            validate_source_text(inputs.source_text, settings.text.languages[Side.SOURCE], settings.text.tokenized)
        selection = selector.select_from_files(inputs.source_text, settings.text.tokenized, progress)
        progress.note(distill.describe_expected_time(selection.counts.selected, resources.threads))
    for path, text in zip(outputs, (selection.tokens, selection.cased), strict=True):
        write_blocks(path, [text.to_bytes()])
    return selection.counts


def _build_teacher_config(
    resolved: ResolvedExperiment, system: str, model: ModelDirectory, results: StageResults
) -> MosesConfig:
    """Return the teacher of `system` with the tables in `model`, and its filtered model's components and weights."""
    teacher = resolved.experiment.recipes[system].teacher
    config = tables.get_table_settings(resolved, model).build_config(
        results.get_result(f"teacher-tables {system}", TableSummary),
        language_model.get_path_and_order(resolved),
        language_model.list_added_models(resolved, teacher),
    )
    config = add_components(config, tables.get_filtered_model(resolved, teacher).component_files)
    return config.with_weights(get_tuned_system(resolved, teacher, results).weights)


def _build_teacher_stage(
    name: str, resolved: ResolvedExperiment, system: str, model: ModelDirectory, results: StageResults
) -> Stage:
    directory = get_directory(resolved, system)
    config = _build_teacher_config(resolved, system, model, results)
    settings = TeacherSettings(DecoderSettings(config, distill.SETTINGS.pop_limit), distill.SETTINGS.rescore)
    files = [*config.list_files(), *model.preorderer_files]
    inputs = TeacherInputs(directory.source, directory.cased_source, files, resolved.moses)
    return Stage(name, 1, settings, inputs, directory.target, _translate_text)


def _translate_text(settings: TeacherSettings, inputs: TeacherInputs, output: Path, resources: StageResources) -> None:
    decoder = settings.decoder
    threads = resources.workspace.workers.threads
    teacher = Teacher(decoder.config, decoder.pop_limit, settings.rescore, inputs.moses, resources.device, threads)
    teacher.write_translations(
        Corpus.read(inputs.source),
        Corpus.read(inputs.cased_source),
        output,
        resources.resuming_workers,
        resources.progress,
    )


def _align_synthetic_text(
    settings: WordAlignmentSettings, inputs: tuple[TrainingFiles, Path, Path], output: Path, resources: StageResources
) -> None:
    training, source, target = inputs
    alignment = distill.align_synthetic_text(
        training.read_corpus(resources),
        Corpus.read(source),
        Corpus.read(target),
        settings.heuristic,
        settings.seed,
        resources.threads,
        resources.progress,
    )
    write_blocks(output, [alignment.to_bytes()])


def _train_second_lm(order: int, inputs: tuple[Path, Path], output: Path, resources: StageResources) -> list[int]:
    target, translations = map(Corpus.read, inputs)
    return distill.write_second_lm(target, translations, output, order, resources.workspace, resources.progress)
