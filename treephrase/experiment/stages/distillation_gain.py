"""Stages that divide a distilled system's gain between its table and its second language model.

The system is tuned again without that language model, once per tuning run, and translates the main test set.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from moses_integration.tuning.loop import TuningResult
from treephrase.evaluation.results import EvaluationScores
from treephrase.evaluation.significance import EvaluationSettings
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, PipelineStage, Stage, StageResults, split_stage_name
from treephrase.experiment.stages import decoding, evaluation, language_model, tables
from treephrase.experiment.stages.distillation import get_directory, get_selection_counts, list_students
from treephrase.training.teacher_input import SelectionCounts

_TUNING_STAGE = "tune-table-only"
_EVALUATION_STAGE = "evaluate-table-only"


@dataclass(frozen=True)
class DistillationResults:
    """What distillation gave one system. Gains are over the first system, by the first metric on the main test set.

    Attributes:
        teacher: The teacher's name.
        from_trees: Whether the text was made by subtree substitution.
        sentences: The number of selected and dropped sentences.
        teacher_gain: The teacher's gain, with rescoring and the experiment's pop limit.
        table_gain: The system's gain when it is tuned without the second language model.
        language_model_gain: What the second language model adds to that.
    """

    teacher: str
    from_trees: bool
    sentences: SelectionCounts
    teacher_gain: float
    table_gain: float
    language_model_gain: float

    @property
    def gain(self) -> float:
        """The system's whole gain."""
        return self.table_gain + self.language_model_gain

    @property
    def steps(self) -> dict[str, float]:
        """The gain by step, in the form of `ExperimentResults.gains`."""
        return {"table": self.table_gain, "second language model": self.language_model_gain}

    def to_json(self) -> dict[str, Any]:
        """Return its entry under ``distillation`` in results.json."""
        return asdict(self) | {"gain": self.gain}


def build_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Yield the stages that tune, translate and score each distilled system of `resolved` with its table alone."""
    experiment = resolved.experiment
    systems = list_students(resolved)
    runs = experiment.tuning.run_numbers
    for original in decoding.build_tuning_stages(resolved):
        _, _, detail = split_stage_name(original.name)
        if (system := detail.partition(" ")[0]) in systems:
            name = f"{_TUNING_STAGE} {detail}"
            yield DeferredStage(name, partial(_build_tuning_stage, name, resolved, system, original))
    for system in systems:
        for run in runs:
            name = f"translate-table-only {system} run-{run}"
            yield DeferredStage(name, partial(_build_translation_stage, name, resolved, system, run))
    if systems:
        outputs = {system: [_get_translation_path(resolved, system, run) for run in runs] for system in systems}
        settings = EvaluationSettings(
            metrics=experiment.comparison.metrics[:1], resamples=1, wordnet=experiment.comparison.wordnet
        )
        yield evaluation.build_evaluation_stage(
            _EVALUATION_STAGE, resolved, resolved.layout.test_sets[0], outputs, settings
        )


def collect_distillation_results(resolved: ResolvedExperiment, results: StageResults) -> dict[str, DistillationResults]:
    """Return the results of each distilled system of `resolved` by name, from the `results` of all stages."""
    if not (systems := list_students(resolved)):
        return {}
    experiment = resolved.experiment
    scores, table_scores = (
        {system.name: system.scores[experiment.comparison.metrics[0]].value for system in evaluated.systems}
        for evaluated in (
            evaluation.get_evaluation(results, resolved.layout.test_sets[0].name),
            results.get_result(_EVALUATION_STAGE, EvaluationScores),
        )
    )
    baseline_score = scores[next(iter(experiment.recipes))]
    return {
        system: DistillationResults(
            experiment.recipes[system].teacher,
            from_trees=not experiment.training.source_text,
            sentences=get_selection_counts(results, system),
            teacher_gain=scores[experiment.recipes[system].teacher] - baseline_score,
            table_gain=table_scores[system] - baseline_score,
            language_model_gain=scores[system] - table_scores[system],
        )
        for system in systems
    }


def _get_translation_path(resolved: ResolvedExperiment, system: str, run: int) -> Path:
    translation = resolved.layout.get_translation_path(system, run, resolved.layout.test_sets[0].name)
    return translation.parent / "table-only" / translation.name


def _remove_second_lm(stage: Stage, resolved: ResolvedExperiment, system: str, results: StageResults) -> Stage:
    """Return `stage`, which tunes or translates with `system`, with the untuned model that lacks the second LM."""
    second_lm = get_directory(resolved, system).language_model
    config = tables.get_table_settings(resolved, tables.get_filtered_model(resolved, system)).build_config(
        tables.get_table_summary(results, system),
        language_model.get_path_and_order(resolved),
        [model for model in language_model.list_added_models(resolved, system) if model[0] != second_lm],
    )
    return replace(stage, settings=replace(stage.settings, decoder=replace(stage.settings.decoder, config=config)))


def _build_tuning_stage(
    name: str, resolved: ResolvedExperiment, system: str, original: DeferredStage, results: StageResults
) -> Stage:
    stage = original.build(results)
    assert stage
    return replace(_remove_second_lm(stage, resolved, system, results), name=name)


def _build_translation_stage(
    name: str, resolved: ResolvedExperiment, system: str, run: int, results: StageResults
) -> Stage:
    stage = decoding.build_translation_stage(name, resolved, system, run, resolved.layout.test_sets[0], results)
    stage = _remove_second_lm(stage, resolved, system, results)
    weights = results.get_result(f"{_TUNING_STAGE} {system} run-{run}", TuningResult).weights
    outputs = decoding.TranslationFiles.from_text_path(_get_translation_path(resolved, system, run))
    return replace(stage, settings=replace(stage.settings, weights=weights), outputs=outputs)
