import json
import re
from dataclasses import replace

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import read_results


def test_learning_curve_uses_nested_training_subsets(cli, demo, sample, tmp_path):
    options = "--source-lang", "en", "--target-lang", "es", "--systems", "tree", "--runs", 1, "-o", tmp_path
    command = "run", *sample, *options, "--train-sizes", "200,1k,60"
    statuses = json.loads(cli(*command, "--dry-run", "--json").stdout)
    assert statuses["curve/60: tune tree run-1"] == "to run"
    assert "BLEU by training pairs" in cli(*command).stdout
    assert json.loads(cli(*command, "--dry-run", "--json").stdout)["curve/200: evaluate test"] == "up to date"

    curve = read_results(tmp_path)["curve"]
    assert [point["train"] for point in curve] == [60, 200, 480]
    scores = [point["systems"][0]["bleu"] for point in curve]
    assert scores[0] < scores[1] < scores[2] == read_results(demo)["systems"][0]["runs"]["bleu"][0]
    corpora = [directory / "corpus" for directory in (tmp_path / "curve" / "60", tmp_path / "curve" / "200", tmp_path)]
    small, medium, full = (set(read_lines(directory / "train.lines")) for directory in corpora)
    assert small < medium < full
    assert len({(directory / "test.en").read_text() + (directory / "dev.en").read_text() for directory in corpora}) == 1

    y_coordinates = re.findall(
        r'<circle class="\w*" cx="[\d.]+" cy="([\d.]+)" r="3.5"', (tmp_path / "report.html").read_text()
    )
    differences = [point["systems"][1]["difference"]["bleu"] for point in curve]
    assert sorted(range(3), key=lambda index: float(y_coordinates[index])) == sorted(
        range(3), key=lambda index: -differences[index]
    )


def test_single_train_size_subsamples_user_alignment_without_curve(prepared, tmp_path):
    results = treephrase.run(replace(prepared, systems=["baseline"], train_sizes=[100]), tmp_path)
    assert (results["corpus"]["train"], results["corpus"]["unused"], results["curve"]) == (100, 380, [])
    alignment = read_lines(prepared.links)
    expected = [alignment[int(line) - 1] for line in read_lines(tmp_path / "corpus" / "train.lines")]
    assert read_lines(tmp_path / "corpus" / "train.links") == expected


def test_train_sizes_rejects_invalid_values(cli, prepared):
    assert "'000' is not a number of pairs" in cli("run", "a", "b", "--train-sizes", "5,000", status=2).stderr
    with pytest.raises(ValueError, match="`train_sizes` must be between 1 and"):
        replace(prepared, train_sizes=[0])
    with pytest.raises(ValueError, match="no learning curve"):
        replace(prepared, train_sizes=[10], baseline="moses.ini")
