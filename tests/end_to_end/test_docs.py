"""The examples in the manual run."""

import shlex
import shutil

from moses_integration.runtime.io import read_lines
from tests.conftest import ROOT
from tests.helpers import DOCS, extract_release, read_code_blocks, read_without_segmentation


def test_python_examples_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(read_code_blocks(DOCS / "python.md", "python")), names)
    assert [system["name"] for system in names["results"]["systems"]] == ["baseline", "strict-twice"]
    assert all(system["bleu"] > 40 for system in names["comparison"]["systems"])
    assert len(read_lines("translated.es")) == 600
    assert len(read_lines("terms.tsv")) == 1 + names["n_terms"] > 5


def test_python_examples_include_those_of_release_76af95d(tmp_path):
    released = read_code_blocks(extract_release("76af95d", tmp_path) / "python.md", "python")
    assert released
    assert set(released) <= set(read_code_blocks(DOCS / "python.md", "python"))


def test_treebank_examples_run(cli, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo / "treebank" / "train.jsonl", "treebank.jsonl")
    commands = read_code_blocks(DOCS / "treebank.md", "sh")[0].splitlines()
    _, matches, _ = (cli(*shlex.split(command)[1:]).stdout for command in commands)
    assert "the report" in matches.lower()
    assert read_lines("terms.tsv")[1].split("\t")[2] == "NP"


def test_single_commands_reproduce_run(cli, demo, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in sample:
        shutil.copy(path, f"corpus{path.suffix}")
    for command in read_code_blocks(DOCS / "experiments.md", "sh")[-1].splitlines():
        cli(*shlex.split(command)[1:])
    assert read_lines("treebank.jsonl") == read_lines(demo / "treebank" / "train.jsonl")
    assert read_lines("tuned.es") == read_without_segmentation(demo / "systems" / "tree" / "run-1" / "test.trace")
