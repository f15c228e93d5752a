import json
import re
import subprocess

import pytest

from moses_integration.runtime.io import read_lines
from tests.helpers import PROGRAM
from treephrase.io.atomic import write_lines


def test_parse_writes_one_tree_per_line(cli):
    trees = cli("parse", "-", "--model", "en", text="We support the report.\n\na(b)c\n").stdout.splitlines()
    assert trees[:2] == ["(ROOT (S (NP (PRP We)) (VP (VBP support) (NP (DT the) (NN report))) (. .)))", "(ROOT)"]
    assert len(trees) == 3
    assert " a-LRB-b-RRB-c)" in cli("parse", "-", "--model", "es", "--tokenized", text="a(b)c").stdout


def test_train_parser_dev_f1_matches_evalb(cli, demo, write, tmp_path):
    trees = write("trees", read_lines(demo / "treebank" / "target.mrg")[:40])
    model = tmp_path / "parser"
    training_result = cli("train-parser", trees, "--dev", trees, "--lang", "es", "--epochs", 3, "-o", model, "--json")
    assert "epoch 3" in training_result.stderr
    scores = json.loads(cli("evalb", trees, "--model", model, "--precision", "float32", "--json").stdout)
    assert scores["f1"] == pytest.approx(json.loads(training_result.stdout)["dev_f1"], abs=2)


def test_translate_writes_moses_nbest_format(cli, demo, tmp_path):
    best = cli("translate", "-f", demo / "model" / "moses.ini", "--n-best-list", tmp_path / "n", 5, text="the vote\n")
    entries = [line.split(" ||| ") for line in read_lines(tmp_path / "n")]
    assert entries[0][:2] == ["0", best.stdout.replace("\n", " ")]
    assert len({entry[1] for entry in entries}) == 5
    assert entries[0][2].startswith("LexicalReordering0= ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train-lm missing -o lm", "missing: No such file"),
        ("train-lm text -o text", "text is also an input"),
        ("train-lm text -o lm --order 9", "between 2 and 6"),
        ("parse text --model mt", "no parser 'mt'"),
        ("parse text --model en --device gpu", "unknown device"),
        ("align-words text longer", "text has 1 lines but longer has 2"),
        ("build-table text text text -o out --system tre", "unknown --system 'tre'"),
        ("build-table text text text -o out --system strict", "needs a treebank"),
        ("translate -f text text", "line 1: .*moses.ini"),
        ("score-lm text text", "not an ARPA"),
        ("run text text --source-lang english --target-lang es -o out", "not a language code"),
        ("run text text --source-lang en --target-lang es -o out", "too small"),
        ("run text text --source-lang en --target-lang es -o out --moses .", "not a Moses installation"),
    ],
)
def test_cli_reports_invalid_input_in_one_line(cli, write, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write("text", ["a b"])
    write("longer", ["a", "b"])
    assert re.match(f"Error: .*{message}", cli(*arguments.split(), status=1).stderr.splitlines()[-1])
    assert read_lines("text") == ["a b"]


def test_write_lines_keeps_old_file_when_interrupted(write, tmp_path):
    def generate_lines():
        yield from ["new"] * 10_000
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_lines(write("file", ["old"]), generate_lines())
    assert [read_lines(path) for path in tmp_path.iterdir()] == [["old"]]


def test_cli_exits_silently_on_broken_pipe(demo, write):
    write("parser.py", "raise SystemExit('a stray module was imported')")
    command = [PROGRAM, "extract", demo / "treebank" / "train.jsonl"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=write("x", "").parent
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
