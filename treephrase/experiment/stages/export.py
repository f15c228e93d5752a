"""Stages that export unfiltered, tuned models, with all files that ``translate --raw`` needs."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moses_integration.config.reader import MosesConfig, Weights
from treephrase.experiment.directory import (
    archive_results,
    back_up_edited_config,
    open_export_directory,
    update_exported_config,
)
from treephrase.experiment.layout import validate_managed_paths
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.settings import (
    CONTEXT_MODEL_DIRECTORY,
    MODEL_DIRECTORIES,
    PLAIN_MODEL_DIRECTORY,
    PREORDERING_MODEL_DIRECTORY,
)
from treephrase.experiment.stage import DeferredStage, Stage, StageResources, StageResults
from treephrase.experiment.stages import language_model, tables
from treephrase.experiment.stages.decoding import get_tuned_system
from treephrase.experiment.stages.tables import TableInputs, TableSettings
from treephrase.model_directory import CONFIG_NAME, TableSummary, commit_model, write_config
from treephrase.progress import Progress
from treephrase.text.pipeline import TextPipeline


class ModelExport(NamedTuple):
    """A model directory that receives the best of some systems.

    Attributes:
        name: The stage's name.
        directory: The model's directory.
        candidates: The names of the systems to select from.
    """

    name: str
    directory: Path
    candidates: list[str]

    def select_system(self, resolved: ResolvedExperiment, results: StageResults) -> str:
        """Return the candidate with the highest dev BLEU. The baseline loses a tie.

        Args:
            resolved: The resolved experiment.
            results: The stage results, including those of tuning.
        """
        baseline = next(iter(resolved.experiment.recipes))
        return max(
            self.candidates, key=lambda name: (get_tuned_system(resolved, name, results).dev_bleu, name != baseline)
        )


@dataclass(frozen=True)
class ExportSettings:
    """The settings of an exported model.

    Only `tables` and the copied files enter the cache key, so new weights do not rebuild the tables; `write_configs`
    updates the moses.ini instead.

    Attributes:
        tables: The settings of the unfiltered tables.
        copies: The names of the files that are copied into the model's directory, such as a trained language model.
        language_model: The language model's path and order, or None with an existing model. The path of a copied one is
            relative to the model's directory.
        added_models: The file name in the model's directory and the order of each further language model.
        weights: The weights of the best tuning run.
        metadata: The text pipeline's metadata for the moses.ini.
    """

    tables: TableSettings
    copies: list[str]
    language_model: tuple[Path, int] | None
    added_models: list[tuple[str, int]]
    weights: Weights
    metadata: Mapping[str, str]

    def to_cache_key(self) -> object:
        """Return the cache key."""
        return self.tables

    def with_directory(self, path: Path) -> ExportSettings:
        """Return the same settings with the model's files in the directory `path`."""
        return replace(self, tables=replace(self.tables, model=replace(self.tables.model, path=path)))

    def build_config(self, summary: TableSummary) -> MosesConfig:
        """Return the tuned configuration, given the `summary` of the tables that were written."""
        lm = self.language_model and (self.tables.model.path / self.language_model[0], self.language_model[1])
        added_models = [(self.tables.model.path / name, order) for name, order in self.added_models]
        config = self.tables.build_config(summary, lm, added_models).with_weights(self.weights)
        return replace(config, metadata={**config.metadata, **self.metadata})


class ExportInputs(NamedTuple):
    """The input files of an exported model.

    Attributes:
        tables: The inputs of the tables.
        originals: The file to copy for each name in `ExportSettings.copies`.
    """

    tables: TableInputs
    originals: list[Path]


def build_stages(resolved: ResolvedExperiment) -> Iterator[DeferredStage]:
    """Yield a stage for each model that `resolved` exports: the best of each type, and the requested ones."""
    for export in _list_exports(resolved):
        yield DeferredStage(export.name, partial(_build_export_stage, resolved, export))


def list_best_model_exports(resolved: ResolvedExperiment) -> list[ModelExport]:
    """Group the systems by model type: plain, pre-ordering or context.

    Only a plain model can be used by any Moses on ordinary text.

    Args:
        resolved: The resolved experiment.

    Returns:
        An export for each type that has a system.
    """
    systems: dict[str, list[str]] = {directory: [] for directory in MODEL_DIRECTORIES}
    for name, recipe in resolved.experiment.recipes.items():
        if recipe.rewrite != "none":
            systems[PREORDERING_MODEL_DIRECTORY].append(name)
        else:
            systems[CONTEXT_MODEL_DIRECTORY if recipe.component_names else PLAIN_MODEL_DIRECTORY].append(name)
    return [
        ModelExport(directory, resolved.directory / directory, names) for directory, names in systems.items() if names
    ]


def write_configs(resolved: ResolvedExperiment, results: StageResults, progress: Progress) -> None:
    """Update each exported and filtered moses.ini with the best weights and the experiment's current location.

    Args:
        resolved: The resolved experiment.
        results: The results of all stages.
        progress: Receives a note for each moses.ini that the user has edited.

    Raises:
        ValidationError: A symbolic link redirects a moses.ini outside the experiment's files.
    """
    for export in _list_exports(resolved):
        model, _ = _configure_export(resolved, export, results)
        config = model.build_config(results.get_result(export.name, TableSummary))
        update_exported_config(resolved.directory, open_export_directory(export.directory), config, progress)
    for system in resolved.experiment.recipes:
        config = tables.build_filtered_config(resolved, system, results)
        weights = get_tuned_system(resolved, system, results).weights
        path = resolved.layout.get_filtered_directory(system) / CONFIG_NAME
        validate_managed_paths(resolved.directory, [path])
        write_config(path, config.with_weights(weights))


def build_unrequested_stages(resolved: ResolvedExperiment, results: StageResults) -> list[Stage]:
    """Build the export stages of the systems that `Experiment.export` does not request.

    An earlier run may have exported them. Such a model is outdated if its stage is not up to date.

    Args:
        resolved: The resolved experiment.
        results: The results of all stages.

    Returns:
        The stages, for comparison with the cache.
    """
    exports = [_get_system_export(resolved, system) for system in resolved.experiment.recipes]
    return [
        _build_export_stage(resolved, export, results) for export in exports if export not in _list_exports(resolved)
    ]


def _list_exports(resolved: ResolvedExperiment) -> list[ModelExport]:
    experiment = resolved.experiment
    requested = [system for system in experiment.recipes if {system, "all"} & set(experiment.export)]
    return [*list_best_model_exports(resolved), *(_get_system_export(resolved, system) for system in requested)]


def _get_system_export(resolved: ResolvedExperiment, system: str) -> ModelExport:
    return ModelExport(
        f"export {system}", resolved.layout.get_system_directory(system) / PLAIN_MODEL_DIRECTORY, [system]
    )


def _configure_export(
    resolved: ResolvedExperiment, export: ModelExport, results: StageResults
) -> tuple[ExportSettings, ExportInputs]:
    """Return the settings and inputs of the best candidate of `export`."""
    system = export.select_system(resolved, results)
    copies = resolved.layout.corpus.get_model_files(resolved.case)
    copies |= {path.name: path for path in tables.get_filtered_model(resolved, system).component_files.values()}
    lm = language_model.get_path_and_order(resolved)
    if lm and resolved.experiment.training.lm:
        lm = lm[0].absolute(), lm[1]
    elif lm:
        copies[lm[0].name] = lm[0]
        lm = Path(lm[0].name), lm[1]
    added_models = language_model.list_added_models(resolved, system)
    copies |= {path.name: path for path, _ in added_models}
    model = ExportSettings(
        tables.get_table_settings(resolved, tables.get_model_directory(resolved, system, export.directory)),
        list(copies),
        lm,
        [(path.name, order) for path, order in added_models],
        weights=get_tuned_system(resolved, system, results).weights,
        metadata=TextPipeline(resolved.experiment.languages, resolved.case).metadata,
    )
    return model, ExportInputs(tables.get_table_inputs(resolved, system), list(copies.values()))


def _build_export_stage(resolved: ResolvedExperiment, export: ModelExport, results: StageResults) -> Stage:
    settings, inputs = _configure_export(resolved, export, results)
    model = settings.tables.model
    copies = [model.path / name for name in settings.copies]
    outputs = [*model.tables, *model.lexicons, *model.preorderer_files, *copies]
    return Stage(
        export.name, tables.TABLES_VERSION, settings, inputs, outputs, partial(_export_model, resolved.directory)
    )


def _export_model(
    experiment_directory: Path,
    settings: ExportSettings,
    inputs: ExportInputs,
    outputs: object,
    resources: StageResources,
) -> TableSummary:
    """Stage and commit a model, so that the directory's moses.ini names a complete model at every moment."""
    output = open_export_directory(settings.tables.model.path)
    with output.stage() as staging:
        staged = settings.with_directory(staging.path)
        summary = tables.build_tables(staged.tables, inputs.tables, (), resources)
        for name, original in zip(settings.copies, inputs.originals, strict=True):
            shutil.copyfile(original, staging.path / name)
        back_up_edited_config(output, resources.progress)
        archive_results(experiment_directory)
        commit_model(staging, staged.build_config(summary))
    return summary
