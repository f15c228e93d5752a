from functools import partial

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import unescape
from treephrase.evaluation.results import MIN_BOOTSTRAP_SENTENCES
from treephrase.evaluation.significance import (
    apply_holm_correction,
    bootstrap_scores,
    compute_bootstrap_p,
    compute_randomization_p,
    resample_sentences,
)

SENTENCE_COUNT = 150
RESAMPLES = 400
TRIALS = 1000


def compute_precision(totals):
    return totals[0] / totals[1]


def simulate_systems(rng, runs, optimizer_std, true_gain=0.0, size=SENTENCE_COUNT):
    """Return two systems' [runs, sentences, (matches, words)]. Optimiser noise shifts all sentences of a run."""
    lengths = rng.integers(5, 31, size)
    base_rates = rng.uniform(0.3, 0.7, size)
    systems = []
    for gain in (true_gain, 0):
        match_rates = base_rates + gain + rng.normal(0, 0.05, size) + rng.normal(0, optimizer_std, (runs, 1))
        systems.append(
            np.stack(np.broadcast_arrays(rng.binomial(lengths, match_rates.clip(0, 1)), lengths), axis=-1) * 1.0
        )
    return systems


def run_bootstrap(systems, seed):
    system, baseline = resample_sentences(systems, compute_precision, RESAMPLES, seed)
    return compute_bootstrap_p(system.mean - baseline.mean, bootstrap_scores(system, baseline, seed))


def run_randomization(systems, seed):
    return compute_randomization_p(*systems, compute_precision, RESAMPLES, seed)


def estimate_rejection_rate(compute_p, trials=TRIALS, **simulation_options):
    sample_systems = partial(simulate_systems, np.random.default_rng(0), **simulation_options)
    return np.mean([compute_p(sample_systems(), seed) < 0.05 for seed in range(trials)])


@pytest.mark.parametrize("compute_p", [run_bootstrap, run_randomization])
def test_false_positive_rate_matches_significance_level(compute_p):
    assert 0.03 <= estimate_rejection_rate(compute_p, runs=1, optimizer_std=0) <= 0.07


@pytest.mark.parametrize(("runs", "optimizer_std"), [(3, 0.005), (3, 0.015), (3, 0.05), (2, 0.015), (5, 0.05)])
def test_bootstrap_accounts_for_optimizer_variance(runs, optimizer_std):
    """For comparison, test set sampling gives the difference a standard deviation of about 0.014."""
    assert estimate_rejection_rate(run_bootstrap, runs=runs, optimizer_std=optimizer_std) <= 0.07


def test_single_run_inflates_false_positives_and_three_runs_detect_true_gain():
    assert estimate_rejection_rate(run_bootstrap, 200, runs=1, optimizer_std=0.015) > 0.15
    assert estimate_rejection_rate(run_bootstrap, 200, runs=3, optimizer_std=0.005, true_gain=0.05) > 0.85


def test_bootstrap_is_calibrated_at_min_sentence_count():
    assert estimate_rejection_rate(run_bootstrap, runs=1, optimizer_std=0, size=MIN_BOOTSTRAP_SENTENCES) <= 0.07
    assert estimate_rejection_rate(run_bootstrap, 300, runs=1, optimizer_std=0, size=5) > 0.1
    assert estimate_rejection_rate(run_randomization, 300, runs=1, optimizer_std=0, size=5) <= 0.05


@pytest.fixture
def compute_degraded_p(sample, write):
    """A function that returns p for a copy of a perfect baseline with a word appended to its first sentences."""

    def compute_p(n_sentences, n_degraded, **settings):
        lines = read_lines(sample[1])[:n_sentences]
        good = write("good", lines)
        degraded = write("degraded", [f"{line} X" for line in lines[:n_degraded]] + lines[n_degraded:])
        _, system = treephrase.evaluate(good, [good, degraded], lang="es", metrics=["bleu"], **settings)["systems"]
        assert system["p"] == system["p_uncorrected"]
        return system["p"]["bleu"]

    return compute_p


def test_bootstrap_gives_no_p_for_small_test_set(compute_degraded_p):
    assert compute_degraded_p(1, 1) is compute_degraded_p(49, 49) is None
    assert compute_degraded_p(50, 50) < 0.002
    assert compute_degraded_p(1, 1, significance="randomization") == 1


def test_few_differing_sentences_fall_back_to_randomization(compute_degraded_p):
    """The exact p of four differences with the same sign is 2 / 2**4. The bootstrap alone would give 0.04."""
    assert compute_degraded_p(200, 4) == pytest.approx(1 / 8, abs=0.02)


def test_holm_correction_is_step_down():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert apply_holm_correction([0.6, 0.7]) == [1, 1]


def test_randomization_matches_sacrebleu(shared):
    paths = [shared / "reference" / "metrics" / f"{name}.es.xz" for name in ("ref", "base", "tree", "strict")]
    reference, *outputs = (list(map(unescape, read_lines(path))) for path in paths)
    metrics = {"BLEU": BLEU(force=True, references=[reference]), "chrF2": CHRF(references=[reference])}
    _, expected = PairedTest(list(enumerate(outputs)), metrics, None, test_type="ar", n_samples=3000)()
    results = treephrase.evaluate(
        paths[0], paths[1:], lang="es", metrics=["bleu", "chrf"], significance="randomization", resamples=3000
    )
    for key, name in (("bleu", "BLEU"), ("chrf", "chrF2")):
        actual = [system["p_uncorrected"][key] for system in results["systems"][1:]]
        assert actual == pytest.approx([result.p_value for result in expected[name][1:]], abs=0.04)
