"""The typed results of a comparison of systems and of an error analysis, and their JSON form."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Protocol

SIGNIFICANCE_LEVEL = 0.05
"""A difference is significant if its corrected p-value is below this."""

MIN_BOOTSTRAP_SENTENCES = 50
"""On fewer sentences, the bootstrap has too many false positives: see scripts/experiments/bootstrap_calibration.py."""


class ConfidenceInterval(NamedTuple):
    """A 95% confidence interval, from `low` to `high`."""

    low: float
    high: float


@dataclass(frozen=True)
class MetricScore:
    """A system's score by one metric, and its significance test against the baseline.

    Attributes:
        metric: The metric's name.
        value: The score, which is the mean of `runs`.
        runs: The score of each tuning run.
        interval: The confidence interval of `value`.
        difference: `value` minus the baseline's score.
        difference_interval: The confidence interval of `difference`.
        p: The p-value, corrected for the number of systems, or None if the test set is too small for the test.
        p_uncorrected: The same before that correction.
    """

    metric: str
    value: float
    runs: list[float]
    interval: ConfidenceInterval
    difference: float
    difference_interval: ConfidenceInterval
    p: float | None
    p_uncorrected: float | None

    @property
    def gain(self) -> float:
        """`difference`, negated for TER so that a positive value is always an improvement."""
        return -self.difference if self.metric == "ter" else self.difference

    @property
    def verdict(self) -> Literal["better", "worse", ""]:
        """``better`` or ``worse`` if the difference is significant after correction, and otherwise an empty string."""
        if self.p is None or self.p >= SIGNIFICANCE_LEVEL:
            return ""
        return "better" if self.gain > 0 else "worse"


@dataclass(frozen=True)
class SystemScores:
    """One system's scores.

    Attributes:
        name: The system's name.
        scores: Its scores, by metric name.
    """

    name: str
    scores: dict[str, MetricScore]

    def to_json(self) -> dict[str, Any]:
        """Return the system's entry in the JSON list ``systems``."""
        scores = self.scores.values()
        return {
            "name": self.name,
            **{score.metric: score.value for score in scores},
            "p": {score.metric: score.p for score in scores},
            "p_uncorrected": {score.metric: score.p_uncorrected for score in scores},
            "interval": {score.metric: list(score.interval) for score in scores},
            "difference": {score.metric: score.difference for score in scores},
            "difference_interval": {score.metric: list(score.difference_interval) for score in scores},
            "runs": {score.metric: score.runs for score in scores},
        }


@dataclass(frozen=True)
class EvaluationScores:
    """The scores of all systems on one test set.

    Attributes:
        systems: The scores of each system, the baseline first.
        signatures: The settings of each metric in sacrebleu's format, by metric name.
        sentences: The number of test sentences.
        tokenized: Whether the scored text was tokenised.
        significance: The name of the significance test.
        resamples: The number of resamples.
    """

    systems: list[SystemScores]
    signatures: dict[str, str]
    sentences: int
    tokenized: bool
    significance: str
    resamples: int

    @property
    def baseline(self) -> SystemScores:
        """The system that the others are tested against."""
        return self.systems[0]

    @property
    def other_systems(self) -> list[SystemScores]:
        """All systems except the baseline."""
        return self.systems[1:]

    @property
    def primary_metric(self) -> str:
        """The first metric, by which systems are ranked."""
        return next(iter(self.signatures))

    @property
    def run_counts(self) -> dict[str, int]:
        """The number of tuning runs, by system name."""
        return {system.name: len(system.scores[self.primary_metric].runs) for system in self.systems}

    @property
    def has_p_values(self) -> bool:
        """Whether there are systems to compare, and enough sentences for p-values."""
        return bool(self.other_systems) and self.other_systems[0].scores[self.primary_metric].p is not None

    def to_json(self) -> dict[str, Any]:
        """Return the JSON form, which ``evaluate --json`` prints."""
        return {
            "systems": [system.to_json() for system in self.systems],
            "signatures": self.signatures,
            "sentences": self.sentences,
            "tokenized": self.tokenized,
            "significance": self.significance,
            "resamples": self.resamples,
        }


Breakdown = dict[str, float]
"""A percentage for each bucket of sentences, words or constituents that occurs in the reference."""


@dataclass(frozen=True)
class NgramChange:
    """An n-gram that a system matches more or less often than the baseline does.

    Attributes:
        ngram: Its words, separated by spaces.
        baseline: The baseline's number of matches with the reference, averaged over its runs.
        system: The same for the system.
    """

    ngram: str
    baseline: float
    system: float


@dataclass(frozen=True)
class SentenceChange:
    """A sentence that a system translates better or worse than the baseline does.

    Attributes:
        line: Its line number, counted from 1.
        gain: The system's sentence BLEU minus the baseline's.
        reference: The first reference.
        baseline: The translation by the baseline's first run.
        system: The translation by the system's first run.
    """

    line: int
    gain: float
    reference: str
    baseline: str
    system: str


@dataclass(frozen=True)
class SystemAnalysis:
    """The error analysis of one system. Statistics are averaged over its runs.

    Attributes:
        name: The system's name.
        precisions: N-gram precision, by order.
        length_ratio: The length of the output divided by that of the reference.
        ribes: RIBES, a word order metric, in per cent.
        bleu_by_length: BLEU, by the length of the reference sentence.
        f1_by_frequency: Word F1, by frequency in the training text.
        f1_by_tag: Word F1, by part of speech.
        recall_by_label: The recall of the reference's constituents, by label.
        gained: The n-grams with the largest gain in matches over the baseline.
        lost: The n-grams with the largest loss.
        changes: The sentences with the largest gains over the baseline, then those with the largest losses.
    """

    name: str
    precisions: Breakdown
    length_ratio: float
    ribes: float
    bleu_by_length: Breakdown
    f1_by_frequency: Breakdown
    f1_by_tag: Breakdown
    recall_by_label: Breakdown
    gained: list[NgramChange]
    lost: list[NgramChange]
    changes: list[SentenceChange]


@dataclass(frozen=True)
class ErrorAnalysis:
    """The error analysis of all systems on one test set.

    Attributes:
        systems: The analysis of each system, the baseline first.
        sizes: The number of the reference's items in each bucket, by field of `SystemAnalysis` and bucket name.
    """

    systems: list[SystemAnalysis]
    sizes: dict[str, dict[str, int]]


@dataclass(frozen=True)
class EvaluationResults:
    """All results on one test set.

    Attributes:
        evaluation: The scores and significance tests.
        analysis: The error analysis, if it was requested.
        test_name: The name of the test set in an experiment, or None outside one.
        test_in_training: The number of test sentences whose source also occurs in the experiment's training data.
    """

    evaluation: EvaluationScores
    analysis: ErrorAnalysis | None = None
    test_name: str | None = None
    test_in_training: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the JSON form, which ``evaluate --json`` prints and results.json has for each test set."""
        data = self.evaluation.to_json()
        if self.test_name is not None:
            data |= {"test": self.test_name, "test_in_training": self.test_in_training}
        if self.analysis is not None:
            data["analysis"] = asdict(self.analysis)
        return data


class _JsonSerializable(Protocol):
    def to_json(self) -> dict[str, Any]: ...


class JsonResults[Record: _JsonSerializable](dict[str, Any]):
    """The result of a public function: a dictionary in the documented JSON form that also keeps the typed record.

    Args:
        record: The typed results, which stay available as the attribute `record`.
    """

    def __init__(self, record: Record) -> None:
        super().__init__(record.to_json())
        self.record = record
