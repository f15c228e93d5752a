"""Context models in an experiment."""

from dataclasses import replace

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import read_results, run_and_get_executed_stages

FAST_SETTINGS = {"iterations": 1, "resamples": 10, "metrics": ["bleu"], "pop_limit": 20}


def build_systems(**overrides_by_system):
    return {
        name: treephrase.recipe("baseline", **overrides)
        for name, overrides in {"baseline": {}, **overrides_by_system}.items()
    }


def test_run_trains_context_model_once_exports_it_and_attributes_gains(prepared, tmp_path):
    context = {"context": "words", "context_epochs": 1}
    systems = build_systems(context=context, smoothed={**context, "smoothing": "good-turing"})
    experiment = replace(prepared, systems=systems, **FAST_SETTINGS)
    results = treephrase.run(experiment, tmp_path, threads=1)

    assert [list(steps) for steps in results["gains"].values()] == [
        *(["columns", "rescoring"], ["table and columns", "rescoring"])
    ]
    for system in results["systems"][1:]:
        assert sum(results["gains"][system["name"]].values()) == pytest.approx(system["difference"]["bleu"])
    assert "<span>table and columns</span>" in (tmp_path / "report.html").read_text("utf-8")
    network_paths = (
        tmp_path / "systems" / name / "filtered" / "context.safetensors" for name in ("context", "smoothed")
    )
    assert len({path.read_bytes() for path in network_paths}) == 1

    assert results["model"]["system"] == "baseline"
    model = results["context_model"]
    treephrase.translate(tmp_path / model["config"], prepared.test[0], tmp_path / "translated", pop_limit=20, threads=1)
    assert read_lines(tmp_path / "translated") == read_lines(
        tmp_path / "systems" / model["system"] / "run-1" / "test.es"
    )
    assert run_and_get_executed_stages(experiment, tmp_path) == set()


def test_preordering_system_shares_context_model_and_exports_it(prepared, tmp_path):
    context = {"context": "words", "context_epochs": 1}
    systems = build_systems(context=context, preordered={**context, "rewrite": "words"})
    model = treephrase.run(replace(prepared, systems=systems, **FAST_SETTINGS), tmp_path, threads=1)["rewriting_model"]
    network_paths = (
        tmp_path / "systems" / name / "filtered" / "context.safetensors" for name in ("context", "preordered")
    )
    assert len({path.read_bytes() for path in network_paths}) == 1
    assert read_lines(tmp_path / "systems" / "preordered" / "input" / "test.en") != read_lines(prepared.test[0])
    treephrase.translate(tmp_path / model["config"], prepared.test[0], tmp_path / "translated", pop_limit=20, threads=1)
    assert read_lines(tmp_path / "translated") == read_lines(tmp_path / "systems" / "preordered" / "run-1" / "test.es")


def test_run_adds_context_model_to_existing_model_without_treebank(plain_model, prepared, tmp_path):
    systems = build_systems(context={"context": "words", "context_epochs": 1})
    experiment = replace(prepared, baseline=plain_model, systems=systems, **FAST_SETTINGS)
    stages = run_and_get_executed_stages(experiment, tmp_path)
    assert {"align-words", "context context"} <= stages
    assert "treebank" not in read_results(tmp_path)
    assert read_lines(tmp_path / "context-model" / "phrase-table.gz") == read_lines(
        plain_model.with_name("phrase-table.gz")
    )
