"""Measure the false positive rate of the paired bootstrap as a function of the number of sentences.

    python -m scripts.experiments.bootstrap_calibration REFERENCE OUTPUT OUTPUT --lang es

The two outputs are tokenized. Each trial samples sentences on which they differ, and assigns the two translations of
each to two systems at random, so that the null hypothesis holds.
"""

import click
import numpy as np

from treephrase.evaluation import significance
from treephrase.evaluation.metrics import Metric, ReferenceSet, build_metric
from treephrase.evaluation.reader import read_reference
from treephrase.evaluation.results import SIGNIFICANCE_LEVEL


def measure_false_positive_rate(
    metric: Metric, statistics: np.ndarray, differing_count: int, equal_count: int, trial_count: int, resamples: int
) -> float:
    """Run the paired bootstrap on pairs of systems that differ only by chance.

    Args:
        metric: The metric to test.
        statistics: [2 outputs, sentences, statistics], its sufficient statistics.
        differing_count: The number of sentences in a trial that the systems translate differently.
        equal_count: The number of further sentences that they translate identically.
        trial_count: The number of trials.
        resamples: The number of bootstrap resamples in a trial.

    Returns:
        The fraction of trials whose p-value is below `SIGNIFICANCE_LEVEL`.
    """
    rng = np.random.default_rng(differing_count)
    differing_indices = np.flatnonzero((statistics[0] != statistics[1]).any(axis=1))
    rejection_count = 0
    for seed in range(trial_count):
        indices = rng.choice(differing_indices, differing_count, replace=False)
        assignment = rng.integers(2, size=differing_count)
        equal_statistics = statistics[0, rng.choice(statistics.shape[1], equal_count, replace=False)]
        systems = [
            np.concatenate([statistics[output, indices], equal_statistics])[None]
            for output in (assignment, 1 - assignment)
        ]
        system, baseline = significance.resample_sentences(systems, metric.compute_score, resamples, seed)
        differences = significance.bootstrap_scores(system, baseline, seed)
        rejection_count += (
            significance.compute_bootstrap_p(system.mean - baseline.mean, differences) < SIGNIFICANCE_LEVEL
        )
    return rejection_count / trial_count


@click.command(help=__doc__)
@click.argument("reference")
@click.argument("outputs", nargs=2)
@click.option("--lang", required=True, help="The target language code.")
@click.option("--metrics", default="bleu,nist,meteor,chrf", help="The metrics, separated by commas.")
@click.option("--sizes", default="1,5,10,20,30,50,100", help="The numbers of sentences on which the systems differ.")
@click.option("--equal", default=0, help="The number of further sentences that both translate identically.")
@click.option("--trials", default=2_000, help="The number of trials for each metric and size.")
@click.option("--resamples", default=400, help="The number of bootstrap resamples in a trial.")
def main(
    reference: str,
    outputs: tuple[str, str],
    lang: str,
    metrics: str,
    sizes: str,
    equal: int,
    trials: int,
    resamples: int,
) -> None:
    """Print the false positive rate for each metric and size."""
    references = ReferenceSet([read_reference(reference, raw=False)], lang, raw=False, lowercase=False)
    texts = [read_reference(output, raw=False) for output in outputs]
    for metric_name in metrics.split(","):
        metric = build_metric(metric_name, references)
        statistics = np.array(
            [[metric.compute_statistics(index, line) for index, line in enumerate(text)] for text in texts], float
        )
        for size in map(int, sizes.split(",")):
            rate = measure_false_positive_rate(metric, statistics, size, equal, trials, resamples)
            click.echo(f"{metric_name}\t{size}\t{rate:.1%}")


if __name__ == "__main__":
    main()
