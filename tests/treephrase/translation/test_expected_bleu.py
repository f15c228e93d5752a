"""Optimisation of rescoring weights for expected BLEU."""

import numpy as np
import pytest

from moses_integration.tuning.nbest_pool import NBestPool
from treephrase.translation.tuning import maximize_expected_bleu

SENTENCE_LENGTH = 20


def make_pool(features, precisions, offsets):
    """Return a pool whose hypotheses have the given n-gram `precisions` for all orders."""
    totals = np.tile(SENTENCE_LENGTH - np.arange(4), (len(precisions), 1))
    statistics = np.column_stack([totals * precisions[:, None], totals, np.full(len(precisions), SENTENCE_LENGTH)])
    return NBestPool(np.float32(features), np.float32(statistics), offsets)


@pytest.mark.parametrize("seed", range(3))
def test_expected_bleu_recovers_true_weights_at_any_feature_scale(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(1, 30, 200)])
    true_weights = np.array([1.0, -2.0, 0.0])
    scales = np.array([1.0, 100.0, 0.01])
    features = rng.normal(size=(offsets[-1], 3))
    precisions = 1 / (1 + np.exp(-0.2 * features @ true_weights))
    actual = scales * maximize_expected_bleu(make_pool(features * scales, precisions, offsets))
    assert actual / np.linalg.norm(actual) == pytest.approx(true_weights / np.linalg.norm(true_weights), abs=0.1)


def test_expected_bleu_gives_constant_feature_zero_weight():
    features = [[0.1, 0], [0.1, 1], [0.1, 0], [0.7, 1]]
    constant_weight, varying_weight = maximize_expected_bleu(
        make_pool(features, np.array([0.2, 0.9, 0.2, 0.5]), np.array([0, 3, 4]))
    )
    assert constant_weight == 0
    assert varying_weight > 0


def test_expected_bleu_returns_zero_weights_without_matches():
    weights = maximize_expected_bleu(make_pool([[0], [1]], np.zeros(2), np.array([0, 2])))
    assert weights.tolist() == pytest.approx([0])
