"""The typed results of an experiment, collected from its stages, and their form in results.json."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from moses_integration.phrase_table.phrase_pairs import TableStatistics
from treephrase.defaults import SIDES, SideName
from treephrase.evaluation.results import ErrorAnalysis, EvaluationResults, EvaluationScores, MetricScore, SystemScores
from treephrase.evaluation.terms import TermAccuracy
from treephrase.experiment.directory import FORMAT_VERSION
from treephrase.experiment.layout import ExperimentLayout
from treephrase.experiment.pipeline import get_curve_subdirectory
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import StageResults, split_stage_name
from treephrase.experiment.stages import alignment, attribution, corpus, corpus_weights, evaluation, export, tables
from treephrase.experiment.stages.attribution import PhraseUsage, get_phrase_usage
from treephrase.experiment.stages.corpus_weights import CorpusShare
from treephrase.experiment.stages.decoding import TunedSystem, get_tuned_system
from treephrase.experiment.stages.distillation_gain import DistillationResults, collect_distillation_results
from treephrase.experiment.stages.glossary import get_term_accuracies
from treephrase.model_directory import CONFIG_NAME
from treephrase.systems import Recipe
from treephrase.training.language_model import TextScore
from treephrase.training.prepare import CorpusCounts
from treephrase.treebank.align import TreebankCounts
from treephrase.version import __version__

_LIBRARIES = ("numpy", "numba", "torch", "sacremoses", "sacrebleu")


@dataclass(frozen=True)
class SystemResults:
    """A system that the experiment trained.

    Attributes:
        name: Its name.
        scores: Its scores on the main test set, by metric.
        recipe: Its configuration.
        table: The statistics of its phrase table.
        tuned: Its tuning runs.
        usage: The provenance of the phrase pairs that it used on the main test set.
    """

    name: str
    scores: dict[str, MetricScore]
    recipe: Recipe
    table: TableStatistics
    tuned: TunedSystem
    usage: PhraseUsage

    def to_json(self) -> dict[str, Any]:
        """Return its entry in the list ``systems`` of results.json."""
        return SystemScores(self.name, self.scores).to_json() | {
            "dev_bleu": self.tuned.dev_bleu,
            "table": self.table.to_dict(),
            "recipe": asdict(self.recipe),
            "phrases_used": self.usage.phrases_used,
            "unknown_words": self.usage.unknown_words,
        }


@dataclass(frozen=True)
class TrainingSizeResults:
    """The results at one training size.

    Attributes:
        corpus: The sentence pair counts.
        systems: The trained systems by name, the baseline first.
        tests: The results on each test set, the main one first. These include external systems.
    """

    corpus: CorpusCounts
    systems: dict[str, SystemResults]
    tests: list[EvaluationResults]

    @property
    def evaluation(self) -> EvaluationScores:
        """The scores on the main test set."""
        return self.tests[0].evaluation

    @property
    def trained_systems(self) -> list[SystemResults]:
        """The values of `systems`, starting with the one that the others are tested against."""
        return [self.systems[system.name] for system in self.evaluation.systems if system.name in self.systems]

    @property
    def external_systems(self) -> list[SystemScores]:
        """The scores of the external systems on the main test set."""
        return [system for system in self.evaluation.systems if system.name not in self.systems]


@dataclass(frozen=True)
class ExperimentResults:
    """All results of an experiment.

    Attributes:
        layout: The experiment's settings and paths.
        main: The results at the full training size.
        analysis: The error analysis of the main test set.
        smaller: The results at the other training sizes of a learning curve, in increasing order.
        corpora: The part of the main corpus and of each extra corpus in the models, or none without extra corpora.
        treebank: The counts of the parallel treebank, if a system uses one.
        language_model: The score of the main test set's reference, if the language model can be read.
        gains: For each system with components or a teacher, the score gain of each step; see
            `attribution.compute_gains`.
        distillation: The text and the gains of each distilled system.
        models: The name of the exported system, by model directory.
        seconds: The wall time of each stage when it last ran.
        versions: The versions of treephrase, Python and the libraries that affect results.
        term_accuracy: The term accuracies by test set, if there is a glossary.
    """

    layout: ExperimentLayout
    main: TrainingSizeResults
    analysis: ErrorAnalysis
    smaller: list[TrainingSizeResults]
    corpora: list[CorpusShare]
    treebank: TreebankCounts | None
    language_model: TextScore | None
    gains: dict[str, dict[str, float]]
    distillation: dict[str, DistillationResults]
    models: dict[str, str]
    seconds: dict[str, float]
    versions: dict[str, str]
    term_accuracy: dict[str, TermAccuracy] = field(default_factory=dict)

    @property
    def curve(self) -> list[TrainingSizeResults]:
        """The points of the learning curve by increasing training size, or none if there is only one size."""
        return [*self.smaller, self.main] if self.smaller else []

    @property
    def omitted_systems(self) -> dict[str, str]:
        """The reason for each default system that was omitted."""
        return self.layout.experiment.chosen_systems.omitted

    @property
    def projected_side(self) -> SideName | None:
        """The side of the treebank whose trees are projected from the other side, if any."""
        sides = self.layout.experiment.sides_with_trees
        return SIDES[1 - sides[0]] if self.treebank and len(sides) == 1 else None

    @property
    def recommended(self) -> list[str]:
        """The keys of `models` whose dev BLEU is at least the baseline's, the best first."""
        baseline_bleu = next(iter(self.main.systems.values())).tuned.dev_bleu
        dev_bleu = {directory: self.main.systems[system].tuned.dev_bleu for directory, system in self.models.items()}
        return sorted(
            (directory for directory in dev_bleu if dev_bleu[directory] >= baseline_bleu),
            key=lambda directory: -dev_bleu[directory],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content of results.json."""
        main_test, *other_tests = (test.to_json() for test in self.main.tests)
        treebank = {"treebank": asdict(self.treebank) | {"projected": self.projected_side}} if self.treebank else {}
        terms = {name: asdict(accuracy) for name, accuracy in self.term_accuracy.items()}
        return {
            "version": FORMAT_VERSION,
            **main_test,
            "systems": [system.to_json() for system in self.main.trained_systems]
            + [system.to_json() for system in self.main.external_systems],
            "analysis": asdict(self.analysis),
            **({"term_accuracy": terms} if terms else {}),
            "left_out": self.omitted_systems,
            "other_tests": other_tests,
            "corpus": asdict(self.main.corpus),
            **({"corpora": list(map(asdict, self.corpora))} if self.corpora else {}),
            **treebank,
            "language_model": self.language_model and asdict(self.language_model),
            "gains": self.gains,
            "distillation": {name: distilled.to_json() for name, distilled in self.distillation.items()},
            "curve": [
                {"train": point.corpus.train, "systems": [system.to_json() for system in point.trained_systems]}
                for point in self.curve
            ],
            **{
                _get_json_key(directory): {"system": name, "config": f"{directory}/{CONFIG_NAME}"}
                for directory, name in self.models.items()
            },
            "recommended": list(map(_get_json_key, self.recommended)),
            "seconds": self.seconds,
        }


def collect_results(
    resolved: ResolvedExperiment, results: StageResults, seconds: Mapping[str, float]
) -> ExperimentResults:
    """Assemble the results of a completed pipeline.

    Args:
        resolved: The resolved experiment.
        results: The results of all stages.
        seconds: The wall time of each stage, by name.

    Returns:
        The typed results.
    """
    experiment = resolved.experiment
    main = _collect_size_results(resolved, results)
    sizes = [size for size in experiment.corpus.smaller_sizes if size < main.corpus.train]
    distillation = collect_distillation_results(resolved, results)
    return ExperimentResults(
        resolved.layout,
        main,
        evaluation.get_analysis(results),
        smaller=[
            _collect_size_results(resolved, results.with_subdirectory(get_curve_subdirectory(size))) for size in sizes
        ],
        corpora=corpus_weights.collect_shares(resolved, results),
        treebank=alignment.get_treebank_counts(results) if experiment.needs_treebank else None,
        language_model=evaluation.get_perplexity(results),
        gains=attribution.compute_gains(resolved, results)
        | {name: distilled.steps for name, distilled in distillation.items()},
        distillation=distillation,
        models={
            model.name: model.select_system(resolved, results) for model in export.list_best_model_exports(resolved)
        },
        seconds={name: wall_time for name, wall_time in seconds.items() if not split_stage_name(name)[0]},
        versions={"treephrase": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        term_accuracy=get_term_accuracies(resolved, results),
    )


def _collect_size_results(resolved: ResolvedExperiment, results: StageResults) -> TrainingSizeResults:
    tests = [
        EvaluationResults(
            evaluation.get_evaluation(results, name),
            test_name=name,
            test_in_training=corpus.get_training_overlap(results, name),
        )
        for name in resolved.experiment.test_files
    ]
    scores = {system.name: system.scores for system in tests[0].evaluation.systems}
    systems = {
        name: SystemResults(
            name,
            scores[name],
            recipe,
            tables.get_table_summary(results, name).statistics,
            get_tuned_system(resolved, name, results),
            get_phrase_usage(results, name),
        )
        for name, recipe in resolved.experiment.recipes.items()
    }
    return TrainingSizeResults(corpus.get_corpus_counts(results), systems, tests)


def _get_json_key(directory: str) -> str:
    return directory.replace("-", "_")
