"""The stage pipeline, the default systems, and the summary of a run."""

import ast
import json
from dataclasses import replace

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.conftest import ROOT
from tests.helpers import read_results, run_and_get_executed_stages
from treephrase.defaults import Side
from treephrase.experiment.experiment_file import make_experiment
from treephrase.experiment.stage import Stage
from treephrase.experiment.stages import attribution
from treephrase.io.atomic import write_lines

LANGUAGES = "--source-lang", "en", "--target-lang", "es"
FAST_OPTIONS = "--runs", 1, "--iterations", 0, "--resamples", 10, "--metrics", "bleu"


def test_new_stage_is_planned_run_cached_and_removed(prepared, tmp_path, monkeypatch):
    experiment = replace(prepared, systems=["baseline"], iterations=0, resamples=10)
    output = tmp_path / "corpus" / "first-lines"
    build_usage_stages = attribution.build_usage_stages

    def copy_first_lines(n_lines, text, output, resources):
        write_lines(output, read_lines(text)[:n_lines])

    def build_stages_with_extra_stage(resolved):
        return [
            *build_usage_stages(resolved),
            Stage(
                "first-lines",
                1,
                2,
                resolved.layout.corpus.get_text_path("train", Side.SOURCE),
                output,
                copy_first_lines,
            ),
        ]

    treephrase.run(experiment, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(attribution, "build_usage_stages", build_stages_with_extra_stage)
        assert treephrase.plan(experiment, tmp_path)["first-lines"] == "to run"
        assert run_and_get_executed_stages(experiment, tmp_path) == {"first-lines"}
        assert set(treephrase.plan(experiment, tmp_path).values()) == {"up to date"}
    assert len(read_lines(output)) == 2
    treephrase.run(replace(experiment, train_sizes=[100]), tmp_path)
    assert not output.exists()


def test_experiment_package_imports_neither_report_nor_top_level_package():
    imported = set()
    for path in (ROOT / "treephrase" / "experiment").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert "treephrase.systems" in imported
    assert not [name for name in imported if name == "treephrase" or name.startswith("treephrase.report")]


def test_preordering_parses_only_source_and_needs_no_treebank(prepared, tmp_path):
    stages = treephrase.plan(replace(prepared, systems=["rewrite"]), tmp_path)
    assert [stage for stage in stages if stage.startswith(("parse", "align-trees"))] == ["parse source"]


def test_parse_stage_is_outdated_when_precision_changes(prepared, tmp_path, monkeypatch):
    experiment = replace(prepared, target_parser="none", train_sizes=[50], iterations=0, resamples=10)
    monkeypatch.setattr("parser.common.devices.has_fast_bfloat16", lambda device: False)
    treephrase.run(experiment, tmp_path, device="cpu")
    assert treephrase.plan(experiment, tmp_path, device="cpu")["parse source"] == "up to date"
    monkeypatch.setattr("parser.common.devices.has_fast_bfloat16", lambda device: True)
    assert treephrase.plan(experiment, tmp_path, device="cpu")["parse source"] == "to run"


def test_combination_applies_only_to_systems_with_several_sources():
    corpus = {"source": "a", "target": "b", "source_lang": "en", "target_lang": "es"}
    recipes = make_experiment(**corpus, combination="fill-up").recipes
    assert [recipes[name].combination for name in ("baseline", "tree", "strict", "rewrite-context")] == [
        "counts",
        "fill-up",
        "fill-up",
        "counts",
    ]
    with pytest.raises(ValueError, match="fill-up needs both"):
        make_experiment(**corpus, combination="fill-up", systems=["rewrite"])
    with pytest.raises(ValueError, match="`weight` must be greater than 0"):
        make_experiment(**corpus, weight=-1)
    assert "needs phrase pairs" in make_experiment(**corpus, extract_from="none").chosen_systems.omitted["context"]


def test_default_systems_fall_back_to_best_buildable(write, plain_model):
    def get_default_systems(languages, **settings):
        return list(
            make_experiment(
                source="a", target="b", source_lang=languages[:2], target_lang=languages[3:], **settings
            ).recipes
        )

    moses = write("moses", "")
    moses2 = write("moses2", "")
    for program in (moses, moses2):
        program.chmod(0o755)
    assert get_default_systems("en-es") == ["baseline", "tree", "strict", "rewrite-context"]
    assert get_default_systems("mt-es") == ["baseline", "tree", "strict", "context"]
    assert get_default_systems("mt-lb") == ["baseline", "context"]
    assert get_default_systems("en-es", moses=moses2) == ["baseline", "tree", "strict", "rewrite"]
    existing = {"moses": moses, "dev": ("c", "d"), "test": ("e", "f")}
    assert get_default_systems("en-es", baseline=plain_model, **existing)[-1] == "context"
    with_osm = plain_model.read_text("utf-8").replace("[feature]", "[feature]\nOpSequenceModel")
    assert get_default_systems("en-es", baseline=write("osm.ini", with_osm), **existing)[-1] == "context"


def test_run_reports_dropped_pairs_omitted_systems_and_projection(cli, sample, write, tmp_path):
    source, target = (read_lines(path)[:200] for path in sample)
    corpus = write("f", [*source, "", "word " * 101, "word " * 101]), write("e", [*target, "algo", "a", "b"])
    options = "--source-parser", "none", "--context-epochs", 1, "--trust-input", "-o", tmp_path / "out"
    printed = cli("run", *corpus, *LANGUAGES, *FAST_OPTIONS, *options).stdout
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    for sentence in (
        "Dropped 3 of the 203 pairs (an empty side: 1; longer than --max-tokens: 2).",
        "The default system rewrite-context is left out: it parses its input, and there is no parser for en",
        "The source side was not parsed: its trees are only projected",
    ):
        assert sentence in printed
        assert sentence in report


def test_run_does_not_recommend_model_below_baseline(cli, sample, write, tmp_path):
    custom = {"thin": "min_count = 5", "thin-rewritten": 'min_count = 5\nrewrite = "words"'}
    lines = [f"source = {json.dumps(str(sample[0]))}", f"target = {json.dumps(str(sample[1]))}"]
    lines += [f'[custom.{name}]\nlike = "baseline"\n{recipe}' for name, recipe in custom.items()]
    printed = cli("run", write("x.toml", lines), *LANGUAGES, *FAST_OPTIONS).stdout
    results = read_results(tmp_path / "x")
    baseline, *others = (system["dev_bleu"] for system in results["systems"])
    assert max(others) < baseline
    assert (results["model"]["system"], results["recommended"]) == ("baseline", ["model"])
    assert "Translate with the system baseline" in printed
    assert "rewriting-model" not in printed


def test_language_region_selects_tmx_variant(sample, write, tmp_path):
    units = (
        f'<tu><tuv xml:lang="en"><seg>{source}</seg></tuv><tuv xml:lang="es-ES"><seg>{target} Vale.</seg></tuv>'
        f'<tuv xml:lang="es-MX"><seg>{target} Órale.</seg></tuv></tu>'
        for source, target in zip(*(read_lines(path)[:100] for path in sample), strict=True)
    )
    tmx_file = write("memory.tmx", ["<tmx><body>", *units, "</body></tmx>"])
    for language, word in (("es-MX", "órale"), ("es-ES", "vale")):
        experiment = treephrase.Experiment(tmx_file, None, "en", language, systems=["baseline"], runs=1, iterations=0)
        treephrase.run(experiment, tmp_path / "out")
        assert {line.split()[-2] for line in read_lines(tmp_path / "out" / "corpus" / "train.es")} == {word}


def test_preflight_rejects_mismatched_files_unless_trusted(demo, prepared, tmp_path):
    experiment = replace(prepared, systems=["baseline"])
    treephrase.train_lm(demo / "corpus" / "train.en", tmp_path / "english.arpa")
    invalid_inputs = [
        {"source_lang": "es", "target_lang": "en"},
        {"dev": prepared.test},
        {"tests": {"swapped": prepared.test[::-1]}},
        {"tests": {"again": prepared.dev}},
        {"lm": tmp_path / "english.arpa"},
        {"lm_text": prepared.source},
    ]
    for changes in invalid_inputs:
        with pytest.raises(ValueError, match="`trust_input`"):
            treephrase.plan(replace(experiment, **changes), tmp_path / "out")
        assert treephrase.plan(replace(experiment, **changes, trust_input=True), tmp_path / "out")["model"] == "to run"
    tuned_on_test = replace(experiment, dev=prepared.test, iterations=0, resamples=10)
    treephrase.run(replace(tuned_on_test, trust_input=True), tmp_path / "out")
    with pytest.raises(ValueError, match="`trust_input`"):
        treephrase.run(tuned_on_test, tmp_path / "out")
