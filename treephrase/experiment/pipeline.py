"""The ordered list of an experiment's stages, which runs, dry runs and the removal of outdated files all use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import (
    DeferredStage,
    PipelineStage,
    Stage,
    StageResults,
    qualify_stage_name,
    resolve_stage,
    split_stage_name,
)
from treephrase.experiment.stages import (
    alignment,
    attribution,
    components,
    corpus,
    corpus_weights,
    decoding,
    distillation,
    distillation_gain,
    evaluation,
    export,
    language_model,
    preordering,
    tables,
    validation,
)


def build_pipeline(resolved: ResolvedExperiment) -> list[PipelineStage]:
    """List the stages of an experiment.

    Args:
        resolved: The resolved experiment.

    Returns:
        The stages in execution order, except that the preflight stages among them run first.
    """
    return [
        *corpus.build_stages(resolved),
        *validation.build_stages(resolved),
        *_build_training_and_scoring_stages(resolved),
        *evaluation.build_analysis_stages(resolved),
        *attribution.build_gain_stages(resolved),
        *distillation_gain.build_stages(resolved),
        *_build_curve_stages(resolved),
        *export.build_stages(resolved),
    ]


def _build_training_and_scoring_stages(resolved: ResolvedExperiment) -> list[PipelineStage]:
    """Return the stages from the prepared corpus to the scores, which each training size repeats."""
    students = distillation.list_students(resolved)
    model_stages: list[PipelineStage] = [
        *tables.build_stages(resolved),
        *components.build_stages(resolved),
        *decoding.build_tuning_stages(resolved),
    ]

    def is_student_stage(stage: PipelineStage) -> bool:
        """Return whether `stage` belongs to a distilled system, and so must wait until its teacher is tuned."""
        _, _, detail = split_stage_name(stage.name)
        return detail.partition(" ")[0] in students

    return [
        *language_model.build_stages(resolved),
        *alignment.build_word_alignment_stages(resolved),
        *corpus_weights.build_stages(resolved),
        *alignment.build_treebank_stages(resolved),
        *preordering.build_stages(resolved),
        *(stage for stage in model_stages if not is_student_stage(stage)),
        *distillation.build_stages(resolved),
        *filter(is_student_stage, model_stages),
        *decoding.build_translation_stages(resolved),
        *attribution.build_usage_stages(resolved),
        *evaluation.build_scoring_stages(resolved),
    ]


def get_curve_subdirectory(size: int) -> str:
    """Return the relative directory of the learning curve's point with `size` training pairs."""
    return f"curve/{size}"


def _build_curve_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Repeat the stages for each smaller training size, without external systems, which cannot be retrained."""
    without_external = replace(resolved, experiment=replace(resolved.experiment, outside={}))
    for size in resolved.experiment.corpus.smaller_sizes:
        subdirectory = get_curve_subdirectory(size)
        point = without_external.with_train_size(size, subdirectory)
        for stage in [*corpus.build_stages(point), *_build_training_and_scoring_stages(point)]:
            yield DeferredStage(
                qualify_stage_name(subdirectory, stage.name), partial(_resolve_curve_stage, size, stage)
            )


def _resolve_curve_stage(size: int, item: PipelineStage, results: StageResults) -> Stage | None:
    """Resolve `item` for a point of the learning curve, or return None if the corpus has at most `size` pairs."""
    if size >= corpus.get_corpus_counts(results).train:
        return None
    stage = resolve_stage(item, results.with_subdirectory(get_curve_subdirectory(size)))
    return stage and replace(stage, name=qualify_stage_name(get_curve_subdirectory(size), stage.name))
