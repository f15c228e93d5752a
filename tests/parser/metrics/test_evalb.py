import json

import pytest

from parser.metrics.evalb import read_evalb_parameters, score_trees
from parser.trees.bracket_reader import read_tree_batch

JSON_KEY_BY_SUMMARY_LABEL = {
    "Number of sentence": "sentences",
    "Number of Error sentence": "errors",
    "Number of Skip  sentence": "skipped",
    "Number of Valid sentence": "valid",
    "Bracketing Recall": "recall",
    "Bracketing Precision": "precision",
    "Complete match": "complete_match",
    "Average crossing": "average_crossing",
    "No crossing": "no_crossing",
    "2 or less crossing": "two_or_less_crossing",
    "Tagging accuracy": "tagging_accuracy",
}


def test_evalb_matches_reference_summary(cli, shared):
    directory = shared / "reference" / "evalb"
    result = cli(
        "evalb", directory / "sample.gld", directory / "sample.tst", "--params", directory / "sample.prm", "--json"
    )
    actual = json.loads(result.stdout)
    summaries = (directory / "sample.rsl").read_text().partition("-- All --")[2].split("-- len<=40 --")
    for scores, summary in zip((actual, actual["within_cutoff"]), summaries, strict=True):
        lines = [line.split("=") for line in summary.strip().splitlines()]
        assert {JSON_KEY_BY_SUMMARY_LABEL[name.strip()]: float(value) for name, value in lines} == {
            key: round(scores[key], 2) for key in JSON_KEY_BY_SUMMARY_LABEL.values()
        }


def test_score_trees_ignores_roots_and_mistagged_punctuation():
    gold = read_tree_batch(b"( (S (NP (N a)) (VP (V b) (N c)) (. .)))")
    test = read_tree_batch(b"(ROOT (S (NP (N a)) (V b) (NP (N c) (N .))))")
    scores = score_trees(gold, test).all
    assert (scores.valid, scores.recall, scores.precision) == (1, pytest.approx(200 / 3), pytest.approx(200 / 3))


def test_read_evalb_parameters_rejects_unknown_parameter():
    with pytest.raises(ValueError, match=r"my\.prm, line 3: 'LABELLED 1'"):
        read_evalb_parameters(["# note", "", "LABELLED 1"], "my.prm")
