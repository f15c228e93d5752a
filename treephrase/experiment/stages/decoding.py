"""Stages that tune each system once per tuning run, and translate each test set with each run's weights.

They decode in jobs, which may run on other machines, and keep the model loaded for the next job.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from moses_integration.config.reader import MosesConfig, Weights
from moses_integration.decoder.constrained_order import apply_input_constraints
from moses_integration.decoder.nbest_lists import TracePhrase, format_trace
from moses_integration.decoder.settings import SearchSettings
from moses_integration.decoder.source import SourceBatch
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.jit import make_slices
from moses_integration.text.corpus import Corpus
from moses_integration.tuning.loop import TuningResult
from treephrase.defaults import Optimizer
from treephrase.experiment.layout import TestSet, get_trace_path
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, Stage, StageResources, StageResults
from treephrase.experiment.stages.corpus import PipelineFiles, get_pipeline_files
from treephrase.experiment.stages.glossary import GlossarySettings
from treephrase.experiment.stages.preordering import get_permutation_path, read_preordered
from treephrase.experiment.stages.tables import build_filtered_config
from treephrase.io.atomic import write_lines
from treephrase.neural.registry import GUARD_FEATURE_TYPE
from treephrase.translation.decoder import ModelDecoder, open_decoder
from treephrase.translation.tuning import Tuner

_SENTENCES_PER_JOB = 1_000


class DecoderFiles(NamedTuple):
    """The files that determine the decoder's output.

    Attributes:
        model: The files that the moses.ini names.
        moses: The Moses executable, or None for the built-in decoder.
        source: The decoder's input text.
        original: The text before pre-ordering, if `source` is pre-ordered and the model has components, which read it.
        permutation: One file with the permutation if there is an `original`, and otherwise none.
    """

    model: Sequence[Path]
    moses: Path | None
    source: Path
    original: Path | None
    permutation: Sequence[Path] = ()


@dataclass(frozen=True)
class DecoderSettings:
    """The settings that determine the decoder's output.

    Attributes:
        config: The configuration of the filtered model, before tuning.
        pop_limit: The cube pruning pop limit.
    """

    config: MosesConfig
    pop_limit: int

    def to_cache_key(self) -> list[object]:
        """Return the cache key, without the file paths and the guard feature, which affect no translation."""
        config = self.config.without_feature_types({GUARD_FEATURE_TYPE})
        features = [
            [feature.feature_type, feature.name, {**feature.arguments, "path": None}] for feature in config.features
        ]
        return [features, config.weights, config.sections, self.pop_limit]


@dataclass(frozen=True)
class DecodingSession:
    """A model and a source text, each loaded on first use. Jobs call its methods, possibly on a cluster's workers.

    Attributes:
        config: The model's configuration.
        source: The decoder's input text, for which the model is filtered when it is loaded.
        original: The text before pre-ordering, if components read it.
        moses: The Moses executable, or None for the built-in decoder.
        pop_limit: The cube pruning pop limit.
        threads: The number of threads per job.
    """

    config: MosesConfig
    source: Path
    original: Path | None
    moses: Path | None
    pop_limit: int
    threads: int

    @staticmethod
    def get_or_create(settings: DecoderSettings, files: DecoderFiles, resources: StageResources) -> DecodingSession:
        """Return a session, which the tuning runs of one system share so that its model is loaded once.

        Args:
            settings: The model's configuration and the pop limit.
            files: The decoder's files.
            resources: Stores the previous stage's session.
        """
        threads = resources.workspace.workers.threads
        session = DecodingSession(
            settings.config, files.source, files.original, files.moses, settings.pop_limit, threads
        )
        return resources.reuse_equal(session)

    @cached_property
    def _text(self) -> Corpus:
        if self.original:
            return read_preordered(self.source, get_permutation_path(self.source), Corpus.read(self.original))
        return Corpus.read(self.source)

    @cached_property
    def _decoder(self) -> ModelDecoder:
        return open_decoder(self.config, self.moses, filter_text=self._text)

    @cached_property
    def _tuners(self) -> dict[Path, Tuner]:
        return {}

    def tune(self, reference: Path, optimizer: Optimizer, iterations: int, seed: int) -> TuningResult:
        """Perform one tuning run on the source text.

        Args:
            reference: The tokenised reference file.
            optimizer: The tuning algorithm.
            iterations: The maximum number of iterations.
            seed: The random seed.

        Returns:
            The tuned weights and their BLEU score.
        """
        if reference not in self._tuners:
            references = Corpus.read(reference)
            search = SearchSettings(self.pop_limit)
            self._tuners[reference] = Tuner(self._decoder, self._text, references, search, self.threads)
        return self._tuners[reference].tune(optimizer, iterations, seed)

    def translate(self, job: tuple[Weights, Corpus]) -> Sequence[list[TracePhrase]]:
        """Translate a part of the source text.

        Args:
            job: The feature weights and the sentences.

        Returns:
            The phrases of each sentence's best translation.
        """
        weights, sentences = job
        search = SearchSettings(self.pop_limit)
        return self._decoder.translate(sentences, search, weights=weights, threads=self.threads).get_best_traces()


@dataclass(frozen=True)
class TuningStageSettings:
    """The settings of one tuning run.

    Attributes:
        decoder: The decoder's settings.
        optimizer: The tuning algorithm.
        iterations: The maximum number of iterations.
        seed: The run's random seed.
    """

    decoder: DecoderSettings
    optimizer: Optimizer
    iterations: int
    seed: int

    def to_cache_key(self) -> list[object]:
        """Return the cache key."""
        return [*self.decoder.to_cache_key(), self.optimizer, self.iterations, self.seed]


class TuningInputs(NamedTuple):
    """The inputs of a tuning run.

    Attributes:
        decoder: The model and the dev set's source.
        reference: The dev set's tokenised reference.
    """

    decoder: DecoderFiles
    reference: Path


@dataclass(frozen=True)
class TunedSystem:
    """The tuning results of one system.

    Attributes:
        runs: The result of each tuning run.
    """

    runs: list[TuningResult]

    @property
    def dev_bleu(self) -> float:
        """The mean BLEU score of the runs on the dev set."""
        return sum(run.bleu for run in self.runs) / len(self.runs)

    @property
    def best_run(self) -> int:
        """The index in `runs` of the run with the highest dev BLEU."""
        return max(range(len(self.runs)), key=lambda index: self.runs[index].bleu)

    @property
    def weights(self) -> Weights:
        """The weights of the best run."""
        return self.runs[self.best_run].weights


@dataclass(frozen=True)
class TranslationStageSettings:
    """The settings for translating a test set.

    Attributes:
        decoder: The decoder's settings.
        weights: The weights of one tuning run.
        raw: Whether the user's text is untokenised.
        is_preordered: Whether the decoder's input is pre-ordered.
        glossary: The settings of the glossary, if there is one.
    """

    decoder: DecoderSettings
    weights: Weights
    raw: bool
    is_preordered: bool
    glossary: GlossarySettings | None = None

    def to_cache_key(self) -> dict[str, object]:
        """Return the cache key, which stores `is_preordered` as ``is_rewritten``."""
        key = {"decoder": self.decoder, "weights": self.weights, "raw": self.raw, "is_rewritten": self.is_preordered}
        return key | ({"glossary": self.glossary} if self.glossary else {})


class TranslationInputs(NamedTuple):
    """The inputs for translating a test set.

    Attributes:
        decoder: The model and the decoder's input, which has one line per line of `raw_source`.
        raw_source: The source text before preprocessing. A line may have several sentences.
        pipeline: The text pipeline.
        recaser: The recaser for post-processing.
        permutation: One file with the permutation if the input is pre-ordered, and otherwise none.
        glossary: The glossary file if there is one, and otherwise no file.
    """

    decoder: DecoderFiles
    raw_source: Path
    pipeline: PipelineFiles
    recaser: Path
    permutation: Sequence[Path]
    glossary: Sequence[StrPath] = ()


class TranslationFiles(NamedTuple):
    """The outputs of translating a test set.

    Attributes:
        text: The post-processed translation.
        trace: Its phrase segmentation.
    """

    text: Path
    trace: Path

    @classmethod
    def from_text_path(cls, text: Path) -> TranslationFiles:
        """Return the translation at `text` with the trace file beside it."""
        return cls(text, get_trace_path(text))


def _configure_decoder(
    resolved: ResolvedExperiment, system: str, source: Path, results: StageResults
) -> tuple[DecoderSettings, DecoderFiles]:
    """Return the settings and files with which the filtered model of `system` translates the prepared `source`."""
    config = build_filtered_config(resolved, system, results)
    input_path = resolved.layout.get_input_path(system, source)
    files = DecoderFiles(config.list_files(), resolved.moses, input_path, original=None)
    if input_path != source and resolved.experiment.recipes[system].component_names:
        files = files._replace(original=source, permutation=[get_permutation_path(input_path)])
    return DecoderSettings(config, resolved.experiment.tuning.pop_limit), files


def build_tuning_stages(resolved: ResolvedExperiment) -> Iterator[DeferredStage]:
    """Yield a stage for each tuning run of each system of `resolved`."""
    for system in resolved.experiment.recipes:
        for run in resolved.experiment.tuning.run_numbers:
            yield DeferredStage(
                _get_tuning_stage_name(system, run), partial(_build_tuning_stage, resolved, system, run)
            )


def _get_tuning_result(results: StageResults, system: str, run: int) -> TuningResult:
    return results.get_result(_get_tuning_stage_name(system, run), TuningResult)


def get_tuned_system(resolved: ResolvedExperiment, system: str, results: StageResults) -> TunedSystem:
    """Collect the tuning runs of `system`, a system of `resolved`, from the stage `results`."""
    return TunedSystem([_get_tuning_result(results, system, run) for run in resolved.experiment.tuning.run_numbers])


def _get_tuning_stage_name(system: str, run: int) -> str:
    return f"tune {system} run-{run}"


def _build_tuning_stage(resolved: ResolvedExperiment, system: str, run: int, results: StageResults) -> Stage:
    experiment = resolved.experiment
    source, reference = resolved.layout.corpus.get_text_paths("dev")
    decoder, files = _configure_decoder(resolved, system, source, results)
    settings = TuningStageSettings(
        decoder, experiment.tuning.optimizer, experiment.tuning.iterations, experiment.tuning_seeds[run - 1]
    )
    return Stage(
        _get_tuning_stage_name(system, run),
        4,
        settings,
        TuningInputs(files, reference),
        (),
        _tune_weights,
        concurrent=True,
    )


def _tune_weights(
    settings: TuningStageSettings, dev: TuningInputs, outputs: object, resources: StageResources
) -> TuningResult:
    session = DecodingSession.get_or_create(settings.decoder, dev.decoder, resources)
    job = partial(session.tune, dev.reference, settings.optimizer, settings.iterations)
    with resources.progress.task("tune"):
        (tuned,) = resources.workspace.workers.map(job, [settings.seed], multithreaded=True)
    return tuned


def build_translation_stages(resolved: ResolvedExperiment) -> Iterator[DeferredStage]:
    """Yield a translation stage for each system, test set and tuning run of `resolved`."""
    for system in resolved.experiment.recipes:
        for test in resolved.layout.test_sets:
            for run in resolved.experiment.tuning.run_numbers:
                name = f"translate {system} run-{run} {test.name}"
                yield DeferredStage(name, partial(build_translation_stage, name, resolved, system, run, test))


def build_translation_stage(
    name: str, resolved: ResolvedExperiment, system: str, run: int, test: TestSet, results: StageResults
) -> Stage:
    """Build the stage that translates a test set with the weights of one tuning run.

    Args:
        name: The stage's name.
        resolved: The resolved experiment.
        system: The system's name.
        run: The 1-based number of the tuning run.
        test: The test set.
        results: The results of the earlier stages.

    Returns:
        The stage.

    Raises:
        MissingResultError: The system's tables are not built, or the tuning run is not completed.
    """
    decoder, files = _configure_decoder(resolved, system, test.source, results)
    weights = _get_tuning_result(results, system, run).weights
    is_preordered = files.source != test.source
    settings = TranslationStageSettings(decoder, weights, not resolved.experiment.corpus.tokenized, is_preordered)
    permutation = [get_permutation_path(files.source)] if is_preordered else []
    recaser = resolved.layout.corpus.recaser_path
    inputs = TranslationInputs(files, test.raw_source, get_pipeline_files(resolved), recaser, permutation)
    if glossary := resolved.experiment.glossary:
        settings = replace(settings, glossary=GlossarySettings.from_experiment(resolved))
        inputs = inputs._replace(glossary=[glossary])
    output = resolved.layout.get_translation_path(system, run, test.name)
    return Stage(
        name, 2, settings, inputs, TranslationFiles.from_text_path(output), _translate_test_set, concurrent=True
    )


def _translate_test_set(
    settings: TranslationStageSettings, inputs: TranslationInputs, outputs: TranslationFiles, resources: StageResources
) -> None:
    """Translate sentence by sentence, and post-process as `treephrase.translate` does."""
    pipeline = resources.load_once(inputs.pipeline, inputs.pipeline.read_pipeline)
    source = resources.load_once(
        (inputs.raw_source,), partial(inputs.pipeline.read_source, inputs.raw_source, settings.raw)
    )
    sentences = source.tokens
    if settings.is_preordered:
        sentences = read_preordered(inputs.decoder.source, inputs.permutation[0], source.tokens)
    if settings.glossary:
        source = settings.glossary.load_glossary(inputs.glossary[0], inputs.pipeline, resources).constrain_source(
            source
        )
        sentences = apply_input_constraints(SourceBatch.from_corpus(sentences), source.constraints)

    session = DecodingSession.get_or_create(settings.decoder, inputs.decoder, resources)
    job_size = len(sentences) if inputs.decoder.moses else _SENTENCES_PER_JOB  # Moses loads its model for each job
    jobs = [(settings.weights, sentences[job_slice]) for job_slice in make_slices(len(sentences), job_size)]
    traces: list[list[TracePhrase]] = []
    with resources.progress.task("translate", len(sentences)) as advance:
        for job_traces in resources.workspace.workers.map(session.translate, jobs, multithreaded=True):
            traces += job_traces
            advance(len(job_traces))
    write_lines(outputs.trace, map(format_trace, source.merge_traces_by_line(traces)))
    write_lines(outputs.text, pipeline.postprocess(source, sentences, traces))
