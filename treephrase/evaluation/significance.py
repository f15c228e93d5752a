"""Two-sided paired significance tests for systems with one or several tuning runs (Clark et al. 2011).

A system is represented by a metric's sufficient statistics, float64 [runs, sentences, statistics]. Its score is the
mean of its runs' scores.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import validate_choice, validate_range
from treephrase.defaults import (
    DEFAULT_METRICS,
    DEFAULT_RESAMPLES,
    DEFAULT_SIGNIFICANCE_TEST,
    MAX_RESAMPLES,
    MAX_SEED,
    METRICS,
    SIGNIFICANCE_TESTS,
    MetricName,
    SignificanceTest,
)
from treephrase.errors import ValidationError
from treephrase.evaluation.results import SIGNIFICANCE_LEVEL, ConfidenceInterval

ScoreFunction = Callable[[np.ndarray], float]
"""Maps sufficient statistics, summed over sentences, to a metric's score."""

_WeightSampler = Callable[[int, int], np.ndarray]
"""Maps a number of resamples and a number of sentences to random weights, float64 [resamples, sentences]."""

_WEIGHTS_PER_BATCH = 2_000_000
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """How systems are scored and compared.

    Attributes:
        metrics: The metrics to compute. Systems are ranked by the first.
        significance: The significance test: ``bootstrap`` or ``randomization``.
        compare_with: The name of the baseline, against which the other systems are tested; by default the first.
        resamples: The number of resamples for the test and the confidence intervals.
        wordnet: A WordNet directory, with which METEOR matches English synonyms.
        seed: The seed of the resampling.

    Raises:
        ValidationError: `metrics` is empty, or a value is unknown or out of range.
    """

    metrics: Sequence[MetricName] = DEFAULT_METRICS
    significance: SignificanceTest = DEFAULT_SIGNIFICANCE_TEST
    compare_with: str | None = None
    resamples: int = DEFAULT_RESAMPLES
    wordnet: StrPath | None = None
    seed: int = 1

    def __post_init__(self) -> None:
        """Validate the fields."""
        if not self.metrics:
            raise ValidationError(f"`metrics` is empty; choose from {', '.join(METRICS)}")
        for metric in self.metrics:
            validate_choice("metrics", metric, METRICS)
        validate_choice("significance", self.significance, SIGNIFICANCE_TESTS)
        validate_range("resamples", self.resamples, 1, MAX_RESAMPLES)
        validate_range("seed", self.seed, 0, MAX_SEED)

    def validate_run_counts(self, run_counts: Iterable[int]) -> None:
        """Check that the significance test can compare systems with these numbers of runs.

        Args:
            run_counts: The number of runs of each system.

        Raises:
            ValidationError: The test is approximate randomisation, and the numbers differ.
        """
        if self.significance == "randomization" and len(distinct_counts := set(run_counts)) > 1:
            raise ValidationError(
                "`significance`=randomization swaps translations between paired runs, so all systems need the same "
                f"number of runs, got {' and '.join(map(str, sorted(distinct_counts)))}"
            )

    def move_baseline_first[Value](self, systems: Mapping[str, Value]) -> dict[str, Value]:
        """Return a copy of `systems` that starts with the baseline.

        Args:
            systems: Any values, by system name.

        Raises:
            ValidationError: `compare_with` is not in `systems`.
        """
        if self.compare_with is None:
            return dict(systems)
        validate_choice("compare_with", self.compare_with, systems)
        return {self.compare_with: systems[self.compare_with], **systems}


@dataclass(frozen=True)
class ResampledScores:
    """One system's scores on a test set and on bootstrap resamples of it.

    Attributes:
        run_scores: [runs], the score of each run on the test set.
        resample_scores: [resamples], the mean score of the runs on each resample of the sentences.
    """

    run_scores: np.ndarray
    resample_scores: np.ndarray

    @property
    def mean(self) -> float:
        """The system's score: the mean of `run_scores`."""
        return float(self.run_scores.mean())


def resample_sentences(
    systems: Sequence[np.ndarray], compute_score: ScoreFunction, resamples: int, seed: int
) -> list[ResampledScores]:
    """Score all systems on the same bootstrap resamples of the sentences (Koehn 2004).

    Args:
        systems: The statistics of each system, float64 [runs, sentences, statistics].
        compute_score: The metric.
        resamples: The number of resamples.
        seed: The random seed.

    Returns:
        The scores of each system.
    """
    rng = np.random.default_rng(seed)

    def sample_sentence_counts(n_resamples: int, n_sentences: int) -> np.ndarray:
        indexes = rng.integers(n_sentences, size=(n_resamples, n_sentences))
        flat_indexes = indexes + n_sentences * np.arange(n_resamples)[:, None]
        return np.bincount(flat_indexes.ravel(), minlength=indexes.size).reshape(indexes.shape).astype(float)

    totals = _sum_weighted_statistics(np.concatenate(systems), resamples, sample_sentence_counts)
    run_offsets = np.cumsum([len(system) for system in systems])[:-1]
    return [
        ResampledScores(
            np.array([compute_score(run.sum(axis=0)) for run in system]),
            _compute_mean_scores(system_totals, compute_score),
        )
        for system, system_totals in zip(systems, np.split(totals, run_offsets, axis=1), strict=True)
    ]


def bootstrap_scores(system: ResampledScores, baseline: ResampledScores | None, seed: int) -> np.ndarray:
    """Sample the distribution of a system's score, or of its difference from a baseline, with optimiser variance.

    The runs are resampled as well as the sentences. A plain bootstrap of three runs would underestimate their variance,
    so n - 1 of the n runs are drawn, which makes it unbiased. Since that variance is only an estimate, the deviations
    are then scaled to Student's t distribution, with Welch's degrees of freedom.

    Args:
        system: The system's scores from `resample_sentences`.
        baseline: The baseline's scores from the same call, or None to sample the score itself.
        seed: The random seed.

    Returns:
        The scores or differences, float64 [resamples].
    """
    rng = np.random.default_rng([seed, 1])
    resamples = len(system.resample_scores)
    values = system.resample_scores
    optimizer_noise = _resample_runs(system, resamples, rng)
    if baseline:
        values = values - baseline.resample_scores
        optimizer_noise -= _resample_runs(baseline, resamples, rng)
    if degrees_of_freedom := _compute_welch_degrees_of_freedom([system, baseline] if baseline else [system]):
        optimizer_noise *= np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, resamples))
    return values + optimizer_noise


def _resample_runs(system: ResampledScores, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Return, for each resample, the mean score of n - 1 runs drawn with replacement minus the mean of all n."""
    if len(system.run_scores) == 1:
        return np.zeros(resamples)
    return rng.choice(system.run_scores, (resamples, len(system.run_scores) - 1)).mean(axis=1) - system.mean


def _compute_welch_degrees_of_freedom(systems: Sequence[ResampledScores]) -> float:
    """Apply the Welch-Satterthwaite equation to the variances of the systems' means. Return 0 if all are 0."""
    samples = [system.run_scores for system in systems if len(system.run_scores) > 1]
    variances = [runs.var(ddof=1) / len(runs) for runs in samples]
    denominator = sum(variance**2 / (len(runs) - 1) for variance, runs in zip(variances, samples, strict=True))
    return sum(variances) ** 2 / denominator if denominator else 0.0


def compute_bootstrap_p(difference: float, resampled_differences: np.ndarray) -> float:
    """Compute the two-sided p-value of the paired bootstrap.

    >>> compute_bootstrap_p(1.0, np.array([-1, 1, 1, 1, 2, 2, 2, 3, 3]))  # 2 * (1 + 1) / (9 + 1)
    0.4

    Args:
        difference: The observed difference between two systems' scores.
        resampled_differences: The differences from `bootstrap_scores`.

    Returns:
        Twice the add-one smoothed fraction of the resamples in the smaller tail, where a difference of 0 counts in
        both tails. It is 1 if `difference` is 0.
    """
    if abs(difference) <= _TIE_TOLERANCE:
        return 1.0
    tail_count = min(
        np.count_nonzero(resampled_differences <= _TIE_TOLERANCE),
        np.count_nonzero(resampled_differences >= -_TIE_TOLERANCE),
    )
    return min(1.0, 2 * (int(tail_count) + 1) / (len(resampled_differences) + 1))


def compute_randomization_p(
    system: np.ndarray, baseline: np.ndarray, compute_score: ScoreFunction, trials: int, seed: int
) -> float:
    """Compute the two-sided p-value of approximate randomisation.

    Each trial swaps the two systems' translations of each sentence with probability 1/2.

    Args:
        system: The system's statistics, float64 [runs, sentences, statistics].
        baseline: The baseline's statistics, of the same shape.
        compute_score: The metric.
        trials: The number of trials.
        seed: The random seed.

    Returns:
        The add-one smoothed fraction of trials whose absolute score difference is at least the observed one.
    """
    rng = np.random.default_rng([seed, 2])

    def sample_swap_mask(n_trials: int, n_sentences: int) -> np.ndarray:
        return rng.integers(2, size=(n_trials, n_sentences)).astype(float)

    deltas = _sum_weighted_statistics(system - baseline, trials, sample_swap_mask)
    deltas = np.concatenate([np.zeros_like(deltas[:1]), deltas])  # trial 0 swaps nothing: it is the observed result
    system_scores = _compute_mean_scores(system.sum(axis=1) - deltas, compute_score)
    baseline_scores = _compute_mean_scores(baseline.sum(axis=1) + deltas, compute_score)
    differences = np.abs(system_scores - baseline_scores)
    return float(np.mean(differences >= differences[0] - _TIE_TOLERANCE))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` corrected for multiple comparisons (Holm 1979), in their original order.

    The smallest of n values is multiplied by n, the next by n - 1, and so on.

    >>> apply_holm_correction([0.25, 0.125, 0.5])
    [0.5, 0.375, 0.5]
    """
    order = np.argsort(p_values, kind="stable")
    multiplied = np.take(p_values, order) * np.arange(len(order), 0, -1)
    corrected = np.minimum(np.maximum.accumulate(multiplied), 1)
    return corrected[np.argsort(order)].tolist()


def compute_confidence_interval(values: np.ndarray) -> ConfidenceInterval:
    """Return the 95% percentile interval of the resampled `values`."""
    return ConfidenceInterval(*np.percentile(values, [50 * SIGNIFICANCE_LEVEL, 100 - 50 * SIGNIFICANCE_LEVEL]).tolist())


def _sum_weighted_statistics(statistics: np.ndarray, resamples: int, sample_weights: _WeightSampler) -> np.ndarray:
    """Return weighted sums over sentences, [resamples, runs, statistics]. Weights are sampled in batches."""
    n_runs, n_sentences, n_statistics = statistics.shape
    by_sentence = statistics.transpose(1, 0, 2).reshape(n_sentences, n_runs * n_statistics)
    batch_size = 1 + _WEIGHTS_PER_BATCH // n_sentences
    totals = [
        sample_weights(min(batch_size, resamples - start), n_sentences) @ by_sentence
        for start in range(0, resamples, batch_size)
    ]
    return np.vstack(totals).reshape(resamples, n_runs, n_statistics)


def _compute_mean_scores(totals: np.ndarray, compute_score: ScoreFunction) -> np.ndarray:
    """Return the mean score of the runs on each resample, from `totals` [resamples, runs, statistics]."""
    return np.array([sum(map(compute_score, runs)) / len(runs) for runs in totals])
