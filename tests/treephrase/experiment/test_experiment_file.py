import json
import shutil
from dataclasses import replace

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import read_results, run_and_get_executed_stages

CORPUS = 'source = "a.en"\ntarget = "a.es"\nsource_lang = "EN"\ntarget_lang = "es-ES"\n'


def test_experiment_file_defines_custom_systems_and_test_sets(cli, sample, write, tmp_path):
    source, target = map(read_lines, sample)
    for suffix, lines in (("en", source), ("es", target)):
        write(f"study/a.{suffix}", lines[60:])
        write(f"study/new.{suffix}", lines[:60])
        write(f"study/old.{suffix}", lines[-20:])
    settings = 'target_parser = "none"\nruns = 2\niterations = 1\noptimizer = "mert"\nsmoothing = "good-turing"\n'
    settings += "trust_input = true\n"  # the set `old` is part of the corpus
    tables = '[tests]\nnew = ["new.en", "new.es", "new.en"]\nold = ["old.en", "old.es"]\n'
    tables += '[custom.mine]\nlike = "strict"\nweight = 2\n'
    file = write("study/x.toml", "\ufeff" + (CORPUS + settings + tables).replace("\n", "\r\n"))
    statuses = json.loads(cli("run", file, "--dry-run", "--json").stdout)
    assert set(statuses.values()) == {"to run"}
    assert not (tmp_path / "study" / "x").exists()

    assert "Test set: old" in cli("run", file).stdout
    results = read_results(tmp_path / "study" / "x")
    assert list(statuses) == list(results["seconds"])
    assert (results["test"], results["sentences"], results["corpus"]["test"]) == ("new", 60, 0)
    assert results["signatures"]["bleu"].startswith("nrefs:2")
    assert results["other_tests"][0]["test_in_training"] > 10 > results["test_in_training"]
    recipes = [system["recipe"] for system in results["systems"]]
    assert [(recipe["treebank_pairs"], recipe["weight"], recipe["smoothing"]) for recipe in recipes] == [
        ("none", 1, "good-turing"),
        ("strict", 2, "good-turing"),
    ]
    statuses = json.loads(cli("run", file, "--runs", 3, "--dry-run", "--json").stdout)
    selected_statuses = [statuses[stage] for stage in ("tune baseline run-2", "tune baseline run-3", "tables mine")]
    assert statuses["evaluate new"] == "to check"
    assert selected_statuses == ["up to date", "to run", "up to date"]


def test_plan_writes_nothing(demo, sample, tmp_path):
    directory = shutil.copytree(demo, tmp_path / "out")
    experiment = treephrase.Experiment(*sample, "en", "es", systems=["tree", "strict", "rewrite"])
    mtimes = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    assert treephrase.plan(replace(experiment, seed=2), directory)["prepare"] == "to run"
    assert treephrase.plan(experiment, directory)["evaluate test"] == "up to date"
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == mtimes
    assert run_and_get_executed_stages(experiment, directory) == set()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("iteratons = 3", "line 5: unknown key 'iteratons'; did you mean 'iterations'"),
        ("pop-limit = 3", "did you mean 'pop_limit'"),
        ("[custom.a]\nwieght = 2", "line 6: unknown key 'wieght'; did you mean 'weight'"),
        ("[custom.a]\nruns = 2", "line 6: .*belongs above the first"),
        ("[tests]\nruns = 2", "line 6: .*belongs above the first"),
        ('runs = "3"', "line 5: the key 'runs' has the wrong type"),
        ("runs = 0", "`runs` must be between 1 and 100, got 0"),
        ('systems = ["stricct"]', "did you mean 'strict'"),
        ('[custom.a]\nlike = "oak"', "custom system a: unknown `like` 'oak'"),
        ("[custom.tree]", "is a named system"),
        ('[custom."../a"]', "invalid system or test set name"),
        ('[tests]\na = ["x"]', "at least one reference"),
        ('compare_with = "tre"', "did you mean 'tree'"),
        ('metrics = ["blue"]', "did you mean 'bleu'"),
        ("runs = ", "not valid TOML.*line 5"),
    ],
)
def test_read_experiment_rejects_invalid_file_with_suggestion(write, text, message):
    with pytest.raises(ValueError, match=f"x.toml.*{message}"):
        treephrase.read_experiment(write("x.toml", CORPUS + text))


def test_run_rejects_missing_key_or_file_before_writing(cli, write, tmp_path):
    assert "--source-lang is required" in cli("run", write("x.toml", 'source = "a"'), status=1).stderr
    assert "a.en: No such file" in cli("run", write("x.toml", CORPUS), status=1).stderr
    assert not (tmp_path / "x").exists()
