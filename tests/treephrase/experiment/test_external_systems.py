import json
import shutil

import pytest
import sacrebleu

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import read_results

DEMO_OPTIONS = "--source-lang", "en", "--target-lang", "es", "--systems", "tree,strict,rewrite", "--export", "baseline"


def test_evaluate_groups_runs_by_system_name(cli, sample, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = read_lines(sample[1])[:50]
    truncated = [line.partition(" ")[2] for line in lines]
    write("ref", lines)
    write("cut", truncated)
    write("lr=1", truncated)
    options = "--lang", "es", "--raw", "--lowercase", "--metrics", "chrf++", "--parser", "none", "--json"
    systems = json.loads(cli("evaluate", "ref", "a=cut", "lr=1", "a=ref", "b=lr=1", *options).stdout)["systems"]
    expected = sacrebleu.CHRF(word_order=2, lowercase=True).corpus_score(truncated, [lines]).score
    runs = {system["name"]: system["runs"]["chrf++"] for system in systems}
    assert list(runs.items()) == [("a", [expected, 100]), ("lr=1", [expected]), ("b", [expected])]
    assert "both a name and a file" in cli("evaluate", "ref", "cut", "cut=ref", *options, status=1).stderr
    assert "--runs groups" in cli("evaluate", "ref", "a=cut", "cut", "--runs", 2, *options, status=1).stderr


def test_run_adds_external_system_without_retuning(cli, demo, sample, write, tmp_path):
    directory = shutil.copytree(demo, tmp_path / "out")
    lines = read_lines(directory / "corpus" / "test.reference.es")
    arguments = "run", *sample, *DEMO_OPTIONS, "-o", directory, "--outside"
    assert "name the system" in cli(*arguments, write("short", lines[1:]), status=2).stderr
    error = cli(*arguments, f"nmt={tmp_path / 'short'}", "--dry-run", status=1).stderr
    assert f"Error: corpus/test.reference.es has 60 lines but {tmp_path / 'short'} has 59" in error

    result = cli(*arguments, f"nmt={write('nmt', lines)}")
    assert "tune tree run-1: up to date" in result.stderr
    assert "Each is the mean of 3 runs (nmt: 1)." in result.stdout
    results = read_results(directory)
    assert (results["systems"][-1]["name"], round(results["systems"][-1]["bleu"])) == ("nmt", 100)
    assert results["analysis"]["systems"][-1]["f1_by_tag"]["nc"] == 100
    page = (directory / "report.html").read_text("utf-8")
    assert "<h1>nmt scores best: 100.00 BLEU" in page
    assert "<details open><summary>nmt<" in page


def test_experiment_file_lists_external_translations_by_test_set(write, tmp_path):
    header = 'source = "a"\ntarget = "b"\nsource_lang = "en"\ntarget_lang = "es"\n'
    tables = '[tests]\nnews = ["c", "d"]\ntalks = ["e", "f"]\n[outside]\n'
    experiment = treephrase.read_experiment(write("x.toml", f'{header}{tables}one = "g"\ntwo.talks = ["h", "i"]'))
    assert experiment.get_external_translations("news") == {"one": [tmp_path / "g"]}
    assert experiment.get_external_translations("talks") == {"two": [tmp_path / "h", tmp_path / "i"]}
    for top_level_keys, external_entry, message in [
        ("", 'one.nevs = "g"', "did you mean 'news'"),
        ("", 'tree = "g"', "is a system of this experiment"),
        ("", "one = []", "needs a file"),
        ('significance = "randomization"\n', 'one = "g"', "same number of runs"),
    ]:
        with pytest.raises(ValueError, match=message):
            treephrase.read_experiment(write("x.toml", header + top_level_keys + tables + external_entry))
