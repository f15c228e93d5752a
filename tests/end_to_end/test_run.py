"""Whole experiments: results, exported models, caching, user-supplied inputs and the output directory."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import sacrebleu

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.io import read_lines
from tests.helpers import PHRASE_TABLE, assert_same_entries, read_results, run_and_get_executed_stages
from treephrase.io.output_directory import OutputDirectory
from treephrase.systems import build_recipes


def test_run_writes_results_and_exports_raw_text_model(cli, demo):
    results = read_results(demo)
    assert [system["name"] for system in results["systems"]] == ["baseline", "tree", "strict", "rewrite"]
    assert {system["recipe"]["smoothing"] for system in results["systems"]} == {"good-turing"}
    for system in results["systems"]:
        assert 40 < system["bleu"] < 90
        assert system["p"].keys() == {"bleu", "nist", "meteor", "chrf"}
    assert results["model"]["system"] == max(results["systems"][2::-1], key=lambda system: system["dev_bleu"])["name"]
    assert results["rewriting_model"] == {"system": "rewrite", "config": "rewriting-model/moses.ini"}
    output = cli(
        "translate", "--raw", "-f", demo / "model" / "moses.ini", text="The debate is closed.\n\n| 😀\n"
    ).stdout
    assert output.split("\n")[1:] == ["", "| 😀", ""]
    assert "El debate" in output


@pytest.mark.parametrize("key", ["model", "rewriting_model"])
def test_exported_model_matches_filtered_model(cli, demo, key):
    model = read_results(demo)[key]
    output = cli("translate", "--raw", "-f", demo / model["config"], demo / "corpus" / "test.raw.en").stdout
    runs = (demo / "systems" / model["system"]).glob("run-*/test.es")
    assert output.splitlines() in map(read_lines, runs)


def test_run_scores_detokenized_output(demo):
    results = read_results(demo)
    reference = read_lines(demo / "corpus" / "test.reference.es")
    runs = [read_lines(demo / "systems" / "tree" / f"run-{run}" / "test.es") for run in (1, 2, 3)]
    assert not results["tokenized"]
    assert reference[0][0].isupper() or reference[0][0] == "¿"
    assert not any(" ." in line for line in runs[0])
    scores = [sacrebleu.corpus_bleu(run, [reference]).score for run in runs]
    assert results["systems"][1]["runs"]["bleu"] == pytest.approx(scores)
    assert results["systems"][1]["bleu"] == pytest.approx(sum(scores) / 3)


def test_run_records_settings_and_is_independent_of_thread_count(demo, sample, tmp_path):
    record = json.loads((demo / "experiment.json").read_text())
    assert record["sha256"][str(sample[0])] == hashlib.sha256(sample[0].read_bytes()).hexdigest()
    assert (record["tuning_seeds"], record["versions"]["treephrase"]) == ([1, 2, 3], treephrase.__version__)
    assert record["settings"]["systems"]["strict"]["treebank_pairs"] == "strict"
    rerun_results = treephrase.run(
        treephrase.Experiment(*sample, "en", "es", systems=["tree", "strict", "rewrite"]),
        tmp_path,
        threads=3,
        memory="0.7G",
    )
    assert rerun_results["systems"] == read_results(demo)["systems"]


def test_rerun_executes_only_invalidated_stages(demo, sample, tmp_path):
    directory = shutil.copytree(demo, tmp_path / "moved with spaces #1")
    experiment = treephrase.Experiment(*sample, "en", "es", systems=["tree", "strict", "rewrite"])
    assert run_and_get_executed_stages(experiment, directory) == set()
    assert read_results(directory)["systems"] == read_results(demo)["systems"]
    assert all(directory in path.parents for path in read_config(directory / "model" / "moses.ini").list_files())

    (directory / "systems" / "tree" / "run-2" / "test.es").write_text("corrupt\n")
    assert run_and_get_executed_stages(experiment, directory) == {"translate tree run-2 test"}
    modified = replace(experiment, systems=["tree", "tree-only"], runs=1)
    new_stages = {"tables tree-only", "tune tree-only run-1", "translate tree-only run-1 test", "usage tree-only"}
    assert run_and_get_executed_stages(modified, directory) - {"model"} == new_stages | {
        "usage baseline",
        "usage tree",
        "evaluate test",
        "analyse",
    }
    assert {stage.split()[0] for stage in run_and_get_executed_stages(replace(modified, iterations=0), directory)} - {
        "model"
    } == {*("tune", "translate", "usage", "evaluate", "analyse")}


def test_changed_input_invalidates_cache(prepared, write, tmp_path):
    lines = read_lines(prepared.test[1])
    experiment = replace(prepared, systems=["baseline"], test=(prepared.test[0], write("reference", lines)))
    experiment = replace(experiment, trust_input=True)
    original_bleu = treephrase.run(experiment, tmp_path / "out")["systems"][0]["bleu"]
    write("reference", lines[::-1])
    scoring_stages = {"evaluate test", "analyse", "perplexity"}
    assert run_and_get_executed_stages(experiment, tmp_path / "out") == {
        "prepare",
        "check held-out sets",
        *scoring_stages,
    }
    assert read_results(tmp_path / "out")["systems"][0]["bleu"] < original_bleu / 2


def test_user_trees_and_alignment_stay_in_sync_with_dropped_pairs(demo, prepared, write, tmp_path):
    def prepend_line(path, first_line):
        return write(path.name, [first_line, *read_lines(path)])

    trees = [line.replace(") (", ")\n  (") for line in read_lines(demo / "treebank" / "source.mrg")]
    experiment = replace(
        prepared,
        source=prepend_line(prepared.source, "dropped"),
        target=prepend_line(prepared.target, ""),
        links=prepend_line(prepared.links, "9-9"),
        source_trees=write("indented", ["(X dropped)", *trees]),
        target_trees=prepend_line(demo / "treebank" / "target.mrg", "(())"),
        lm=demo / "lm.arpa",
        lex=demo / "systems" / "baseline" / "model" / "lex",
    )
    treephrase.run(experiment, tmp_path / "out")
    for name in ("treebank/train.jsonl", f"systems/tree/filtered/{PHRASE_TABLE}"):
        assert read_lines(tmp_path / "out" / name) == read_lines(demo / name)


def test_run_counts_failed_parses_and_rejects_mismatched_leaves(demo, prepared, write, tmp_path):
    trees = read_lines(demo / "treebank" / "source.mrg")
    results = treephrase.run(replace(prepared, source_trees=write("trees", ["(())", *trees[1:]])), tmp_path / "out")
    assert results["treebank"]["failed_parses"] == 1
    with pytest.raises(ValueError, match="trees, line 2: the leaves are not"):
        treephrase.run(replace(prepared, source_trees=write("trees", [trees[0], *trees[:-1]])), tmp_path / "out")
    assert read_results(tmp_path / "out") == results


@pytest.mark.parametrize("side", ["source_lang", "target_lang"])
def test_run_needs_one_parser_except_for_baseline(prepared, tmp_path, side):
    results = treephrase.run(replace(prepared, **{side: "mt"}, trust_input=True), tmp_path)
    assert results["systems"][1]["table"]["added_types"] > 1000
    unparsed_languages = {"source_lang": "mt", "target_lang": "lb", "trust_input": True}
    with pytest.raises(ValueError, match=r"no parser for mt or lb.*`source_trees`.*train-parser"):
        replace(prepared, **unparsed_languages)
    assert (
        treephrase.run(replace(prepared, systems=["baseline"], **unparsed_languages), tmp_path)["systems"][0]["bleu"]
        > 40
    )


def test_run_augments_and_retunes_existing_model(demo, prepared, tmp_path):
    baseline = demo / "systems" / "baseline" / "model" / "moses.ini"
    assert list(replace(prepared, baseline=baseline, systems=None).recipes.values()) == [
        treephrase.SYSTEMS[name] for name in ("baseline", "tree", "strict", "context")
    ]
    smoothed = build_recipes(["tree", "two-tables"], smoothing="good-turing")
    results = treephrase.run(replace(prepared, baseline=baseline, systems=smoothed), tmp_path)
    assert results["systems"][0]["dev_bleu"] >= read_results(demo)["systems"][0]["dev_bleu"] - 1e-9
    assert "language-model" not in results["seconds"]
    table = f"systems/tree/filtered/{PHRASE_TABLE}"
    assert_same_entries(read_lines(tmp_path / table), read_lines(demo / table))
    with pytest.raises(ValueError, match="give `dev` and `test`"):
        replace(prepared, baseline=baseline, test=None)


def test_lm_text_excludes_dev_and_test_references(demo, prepared, write, tmp_path):
    text = write("lm-text", ["Palabra Nueva", *read_lines(prepared.test[1]), *read_lines(prepared.dev[1])])
    treephrase.run(replace(prepared, systems=["baseline"], lm_text=text), tmp_path / "out")
    treephrase.train_lm(
        write("all", [*read_lines(demo / "corpus" / "train.es"), "palabra nueva"]), tmp_path / "expected"
    )
    assert read_lines(tmp_path / "out" / "lm.arpa") == read_lines(tmp_path / "expected")


def test_truecased_model_restores_initial_capital(cli, prepared, tmp_path):
    treephrase.run(replace(prepared, case="true", systems=["baseline"], iterations=0), tmp_path)
    assert "the" in {line.split()[0] for line in read_lines(tmp_path / "corpus" / "train.en")}
    assert (
        cli("translate", "--raw", "-f", tmp_path / "model" / "moses.ini", text="The Commission").stdout
        == "La Comisión\n"
    )


def test_run_rejects_baseline_inside_output_directory(demo, prepared, tmp_path):
    directory = shutil.copytree(demo, tmp_path / "out")
    baseline = directory / "systems" / "baseline" / "model" / "moses.ini"
    with pytest.raises(ValueError, match="is an input, but the experiment writes to that path"):
        treephrase.run(replace(prepared, baseline=baseline, systems=build_recipes(["two-tables"])), directory)
    assert baseline.exists()


def test_rerun_removes_stale_tables_from_exported_model(prepared, tmp_path):
    for system, table_count in (("two-tables", 2), ("tree", 1)):
        treephrase.run(replace(prepared, systems={"only": treephrase.recipe(system)}, target_parser="none"), tmp_path)
        assert len(list((tmp_path / "model").glob("phrase-table*"))) == table_count


def test_run_rejects_foreign_locked_or_newer_directory(prepared, write, tmp_path):
    user_file = write("foreign/model/moses.ini", "user content")
    with pytest.raises(ValueError, match="model already exists"):
        treephrase.run(prepared, tmp_path / "foreign")
    assert user_file.read_text() == "user content"
    with OutputDirectory(tmp_path / "locked", "run").stage(), pytest.raises(ValueError, match="another run"):
        treephrase.run(prepared, tmp_path / "locked")
    with pytest.raises(ValueError, match="upgrade"):
        treephrase.run(prepared, write("newer/experiment.json", '{"treephrase_format": 2}').parent)
