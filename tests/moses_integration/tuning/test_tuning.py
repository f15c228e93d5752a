from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.tuning import mert, mira
from moses_integration.tuning.loop import tune_weights
from moses_integration.tuning.nbest_pool import NBestPool, compute_bleu, compute_sentence_statistics

UNSMOOTHED_BLEU = BLEU(tokenize="none", smooth_method="none", force=True)


@given(st.lists(st.tuples(*[st.lists(st.sampled_from("ab"), max_size=12)] * 2), min_size=1))
def test_compute_bleu_matches_sacrebleu(pairs):
    hypotheses, references = (Corpus.from_sentences(side) for side in zip(*pairs, strict=True))
    statistics = compute_sentence_statistics(hypotheses, np.arange(len(pairs) + 1), references)
    actual = compute_bleu(statistics.sum(axis=0, dtype=float))
    expected = UNSMOOTHED_BLEU.corpus_score(
        hypotheses.format_lines().to_strings(), [references.format_lines().to_strings()]
    )
    assert 100 * actual == pytest.approx(expected.score)


@pytest.mark.parametrize("optimizer", [mira, mert])
def test_optimizer_finds_predictive_feature(optimizer):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, 3)).astype(np.float32)
    matches = np.clip(np.rint(10 - 3 * features[:, [1]]), 1, 20).repeat(4, axis=1)
    pool = NBestPool(features, np.hstack([matches, np.full((2000, 5), 20)], dtype=np.float32), np.arange(0, 2001, 20))
    weights = optimizer.optimize_weights(pool, np.array([0.4, 0.3, 0.3]), rng, 2)
    assert -weights[1] > 5 * max(abs(weights[0]), abs(weights[2]))
    assert len(pool + pool) == len(pool)


def test_mira_handles_correlated_and_constant_features():
    """Only the small difference between two large features predicts quality."""
    rng = np.random.default_rng(0)
    shared_term, quality = rng.normal(size=(2, 400, 1))
    features = np.hstack(
        [20 * shared_term + 0.3 * quality, 20 * shared_term, np.ones_like(shared_term)], dtype=np.float32
    )
    matches = np.clip(np.rint(10 + 3 * quality), 1, 20).repeat(4, axis=1)
    pool = NBestPool(features, np.hstack([matches, np.full((400, 5), 20)], dtype=np.float32), np.arange(0, 401, 20))
    weights = mira.optimize_weights(pool, np.array([-0.4, 0.4, 0.2]), rng, 1)
    assert np.corrcoef(features @ weights, quality[:, 0])[0, 1] > 0.9
    assert weights[2] == pytest.approx(0.2)


# The score, slope, match count and length of a hypothesis.
HYPOTHESES = st.tuples(st.integers(-3, 3), st.integers(-2, 2), st.integers(1, 9), st.integers(9, 12))


@given(st.lists(st.lists(HYPOTHESES, min_size=1, max_size=6, unique_by=lambda row: row[:2]), min_size=1, max_size=4))
def test_mert_line_search_matches_grid_search(nbest_lists):
    scores, slopes, matches, lengths = np.array([row for rows in nbest_lists for row in rows], np.float32).T.copy()
    statistics = np.column_stack([*[matches] * 4, *[lengths] * 4, np.full_like(lengths, 11)])
    offsets = np.cumsum([0, *map(len, nbest_lists)])

    def compute_bleu_at(step):
        rows = [start + np.argmax(scores[start:end] + step * slopes[start:end]) for start, end in pairwise(offsets)]
        return compute_bleu(statistics[rows].sum(axis=0, dtype=float))

    order = np.concatenate([start + np.argsort(slopes[start:end]) for start, end in pairwise(offsets)]).astype(np.int32)
    step, best_bleu = mert.run_line_search(scores.astype(float), slopes, order, statistics, offsets)
    assert best_bleu == pytest.approx(compute_bleu_at(step))
    assert best_bleu == pytest.approx(max(map(compute_bleu_at, np.arange(-7, 7, 1 / 12) + 0.01)))


def test_tune_weights_keeps_initial_weights_without_gain(demo):
    config = read_config(demo / "systems" / "baseline" / "model" / "moses.ini")
    decoder = BuiltinDecoder(config)
    source = Corpus.read(demo / "corpus" / "dev.en")
    searches = []

    def decode(weights, search):
        searches.append(search)
        return decoder.translate(source, search, weights=weights)

    tuned = tune_weights(
        decode, config, decoder.translate(source).get_best_text(), SearchSettings(), "mira", 12, seed=1
    )
    assert tuned.bleu == pytest.approx(100)
    assert tuned.weights.items() <= config.weights.items()
    first, *reduced, last = (search.pop_limit for search in searches)
    assert first == last == SearchSettings().pop_limit > max(reduced)


@pytest.mark.parametrize("optimizer", ["mira", "mert"])
def test_tune_is_deterministic_and_improves_bleu(demo, tmp_path, optimizer):
    config = read_config(demo / "systems" / "baseline" / "model" / "moses.ini")
    config = config.with_weights({"WordPenalty0": [1.0], "LM0": [0.0]})
    (tmp_path / "bad.ini").write_text("\n".join(config.format_lines(tmp_path)))
    dev = demo / "corpus" / "dev.en", demo / "corpus" / "dev.es"
    tuned, repeated = (
        treephrase.tune(tmp_path / "bad.ini", *dev, tmp_path / "tuned.ini", optimizer=optimizer, threads=threads)
        for threads in (1, 2)
    )
    assert tuned == repeated
    assert tuned.bleu > tuned.history[0] + 5
    treephrase.translate(tmp_path / "tuned.ini", dev[0], tmp_path / "output")
    assert UNSMOOTHED_BLEU.corpus_score(read_lines(tmp_path / "output"), [read_lines(dev[1])]).score == pytest.approx(
        tuned.bleu
    )
    assert read_config(tmp_path / "tuned.ini").metadata == config.metadata != {}
