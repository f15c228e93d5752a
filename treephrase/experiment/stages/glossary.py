"""Stages that validate the glossary, and measure each system's term accuracy on each test set."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from moses_integration.runtime.io import StrPath
from treephrase.corpus.terms import read_terms
from treephrase.evaluation.reader import read_scored_texts
from treephrase.evaluation.terms import TermAccuracy, compute_term_accuracy
from treephrase.experiment.layout import TestSet
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources, StageResults
from treephrase.experiment.stages.corpus import PipelineFiles, get_pipeline_files
from treephrase.text.glossary import Glossary


class GlossarySettings(NamedTuple):
    """The settings with which a glossary is read.

    Attributes:
        languages: The source and target language codes, with their regions.
        raw: Whether the user's text is untokenised.
    """

    languages: tuple[str, str]
    raw: bool

    @classmethod
    def from_experiment(cls, resolved: ResolvedExperiment) -> GlossarySettings:
        """Return the settings of `resolved`."""
        corpus = resolved.experiment.corpus
        return cls((corpus.source_lang, corpus.target_lang), not corpus.tokenized)

    def load_glossary(self, path: StrPath, pipeline: PipelineFiles, resources: StageResources) -> Glossary:
        """Read a glossary, once for all stages of a run.

        Args:
            path: The glossary file.
            pipeline: The text pipeline.
            resources: Stores the result.
        """
        return resources.load_once(
            (path, "glossary", pipeline.config),
            lambda: Glossary.read(path, self.languages, pipeline.read_pipeline(), self.raw),
        )


class TermAccuracyInputs(NamedTuple):
    """The files for measuring term accuracy on one test set.

    Attributes:
        glossary: The glossary file.
        pipeline: The text pipeline.
        raw_source: The source text before preprocessing.
        reference: The first reference.
        translations: For each system, one file per tuning run.
        test_files: The user's source and reference, if other files must match their segment IDs; otherwise empty.
    """

    glossary: StrPath
    pipeline: PipelineFiles
    raw_source: Path
    reference: StrPath
    translations: Sequence[Sequence[StrPath]]
    test_files: Sequence[StrPath]


def build_stages(resolved: ResolvedExperiment, test_files: dict[str, Sequence[StrPath]]) -> Iterator[Stage]:
    """Yield the glossary's stages, of which there are none without a glossary.

    Args:
        resolved: The resolved experiment.
        test_files: `TermAccuracyInputs.test_files` by test set.
    """
    if not (path := resolved.experiment.glossary):
        return
    settings = GlossarySettings.from_experiment(resolved)
    yield Stage("check glossary", 1, settings, path, (), _validate_glossary, preflight=True)
    for test in resolved.layout.test_sets:
        translations = resolved.layout.get_translations_by_system(test.name)
        inputs = TermAccuracyInputs(
            path,
            get_pipeline_files(resolved),
            test.raw_source,
            test.references[0],
            list(translations.values()),
            test_files[test.name],
        )
        yield Stage(_get_stage_name(test), 1, (settings, list(translations)), inputs, (), _measure_term_accuracy)


def get_term_accuracies(resolved: ResolvedExperiment, results: StageResults) -> dict[str, TermAccuracy]:
    """Return the term accuracies of `resolved` by test set, from the stage `results`, or none without a glossary."""
    tests = resolved.layout.test_sets if resolved.experiment.glossary else ()
    return {test.name: results.get_result(_get_stage_name(test), TermAccuracy) for test in tests}


def _get_stage_name(test: TestSet) -> str:
    return f"terms {test.name}"


def _validate_glossary(settings: GlossarySettings, path: StrPath, *_: object) -> None:
    read_terms(path, settings.languages)


def _measure_term_accuracy(
    settings: tuple[GlossarySettings, list[str]], inputs: TermAccuracyInputs, outputs: object, resources: StageResources
) -> TermAccuracy:
    glossary_settings, systems = settings
    source = inputs.pipeline.read_source(inputs.raw_source, glossary_settings.raw)
    terms = glossary_settings.load_glossary(inputs.glossary, inputs.pipeline, resources).find_line_terms(source)
    if not any(terms):
        return TermAccuracy(0, None, {})
    runs = dict(zip(systems, inputs.translations, strict=True))
    texts = read_scored_texts([inputs.reference], runs, glossary_settings.raw, inputs.test_files)
    return TermAccuracy(
        sum(map(len, terms)),
        compute_term_accuracy(terms, texts.references[0].lines),
        {name: fmean(compute_term_accuracy(terms, run.lines) for run in texts.runs[name]) for name in systems},
    )
