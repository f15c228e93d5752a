"""Edge cases of input through whole commands: special tokens, encodings, empty lines and size limits."""

import gzip
import json
import os
import unicodedata
from dataclasses import replace

import pytest

import treephrase
from moses_integration.lm.kenlm_binary import load_kenlm
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import escape, split_tokens, unescape
from tests.helpers import PHRASE_TABLE, read_table, run_program

SPECIAL_WORDS = "| ||| ( a(b)c [x] <s> </s> <unk> NULL & &amp; # 😀 议会 -LRB- x\u0301y".split(" ")  # noqa: SIM905
WHITESPACE_WORDS = ["a\rb", "end\r", "a\x85b", "a\u2028b", "a\x0cb", "a\xa0b", "\xa0"]
FAST_SETTINGS = {"systems": ["tree"], "iterations": 1, "runs": 1, "case": "keep", "trust_input": True}


def write_corpus_with_identity_pairs(write, sample, words):
    """Write the sample's first 100 pairs, followed by pairs in which each of `words` translates as itself."""
    identity_lines = [line for word in words for line in (f"{word} ", f"X {word} X", f"{word} Y")] * 3
    return [write(path.name, read_lines(path)[:100] + identity_lines) for path in sample]


def test_run_treats_moses_special_tokens_as_words(cli, write, sample, tmp_path):
    words = SPECIAL_WORDS + WHITESPACE_WORDS
    corpus = write_corpus_with_identity_pairs(write, sample, [word.replace("&", "&amp;") for word in words])
    experiment = treephrase.Experiment(*corpus, "en", "es", tokenized=True, dev=corpus, test=corpus, **FAST_SETTINGS)
    results = treephrase.run(experiment, tmp_path / "out")
    assert results["corpus"]["train"] == results["corpus"]["test_in_training"] == 100 + 9 * len(words)
    assert results["language_model"]["unknown_words"] == 0
    model = tmp_path / "out" / "model"
    assert {(escape(word),) * 2 for word in words} <= read_table(model / PHRASE_TABLE).keys()
    assert "&#78;ULL &#78;ULL 1.0000000" in read_lines(model / "lex.f2e")
    assert all(escape(word) in load_kenlm(model / "lm.arpa") for word in words)
    cli("translate", "-f", model / "moses.ini", write("text", map(escape, words)), "-o", tmp_path / "output")
    assert [split_tokens(unescape(line)) for line in read_lines(tmp_path / "output")] == [[word] for word in words]


def test_moses_and_builtin_decoder_agree_on_special_tokens(moses, cli, write, tmp_path):
    text = write("text", map(escape, SPECIAL_WORDS + WHITESPACE_WORDS))
    treephrase.train_lm(text, tmp_path / "lm.arpa")
    alignment = write("alignment", ["0-0"] * len(SPECIAL_WORDS + WHITESPACE_WORDS))
    treephrase.build_table(text, text, alignment, tmp_path, lm=tmp_path / "lm.arpa", trust_input=True)
    command = "translate", "-f", tmp_path / "moses.ini", text, "--n-best-list", tmp_path / "n-best", 1
    scores = []
    for decoder in ([], ["--moses", moses]):
        assert cli(*command, *decoder).stdout_bytes == text.read_bytes()
        scores.append([float(line.rpartition("|||")[2]) for line in read_lines(tmp_path / "n-best")])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_run_preserves_special_tokens_in_raw_text(cli, write, sample, tmp_path):
    corpus = write_corpus_with_identity_pairs(write, sample, SPECIAL_WORDS + WHITESPACE_WORDS[:-1])
    results = treephrase.run(
        treephrase.Experiment(*corpus, "en", "es", dev=corpus, test=corpus, **FAST_SETTINGS), tmp_path / "out"
    )
    assert results["corpus"]["train"] == results["sentences"] == len(read_lines(corpus[0]))
    output = cli(
        "translate",
        "--raw",
        "-f",
        tmp_path / "out" / "model" / "moses.ini",
        write("text", [*SPECIAL_WORDS, "", *WHITESPACE_WORDS]),
    )
    assert output.stdout.replace(" ", "").replace("\xa0", "").split("\n") == [
        *SPECIAL_WORDS,
        "",
        "ab",
        "end",
        "ab",
        "ab",
        "ab",
        "ab",
        "",
        "",
    ]


def test_run_is_invariant_to_encoding_details_and_locale(demo, sample, write, tmp_path):
    def write_denormalized_copy(path):
        text = unicodedata.normalize("NFD", path.read_text("utf-8")).strip().replace(" ", " \t ").replace("\n", " \r\n")
        return write(f"ñ{path.suffix}.gz", gzip.compress(("\ufeff" + text).encode()))

    c_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    options = "--source-lang", "EN", "--target-lang", "es_ES", "--systems", "baseline", "--runs", 1, "--json"
    stdout = run_program(
        "run", *map(write_denormalized_copy, sample), *options, "-o", tmp_path / "out", env=c_locale
    ).stdout
    expected_runs = json.loads((demo / "results.json").read_text())["systems"][0]["runs"]
    assert json.loads(stdout)["systems"][0]["runs"] == {metric: runs[:1] for metric, runs in expected_runs.items()}


@pytest.mark.parametrize("size", [1, 10])
def test_run_accepts_tiny_corpus(sample, write, tmp_path, size):
    corpus = [write(path.name, read_lines(path)[:size]) for path in sample]
    experiment = treephrase.Experiment(*corpus, "en", "es", runs=2, trust_input=True)
    if size == 1:
        with pytest.raises(ValueError, match="dev set cannot be sampled: the corpus is too small"):
            treephrase.run(experiment, tmp_path / "out")
        experiment = replace(experiment, dev=corpus, test=corpus)
    results = treephrase.run(experiment, tmp_path / "out")
    assert (results["corpus"]["train"], results["sentences"], len(results["systems"])) == (max(1, size - 2), 1, 4)


def test_commands_preserve_empty_lines(cli, demo, prepared, write, tmp_path):
    source, target = (
        write(name, ["", words, " ", words, ""]) for name, words in (("f", "the vote"), ("e", "la votación"))
    )
    assert [bool(line) for line in cli("align-words", source, target).stdout.splitlines()][::2] == [False] * 3
    for text, language in ((source, "en"), (target, "es")):
        cli("parse", text, "--model", language, "-o", tmp_path / language)
    alignment = write("alignment", ["", "0-0 1-1", "", "0-0 1-1", ""])
    cli("align-trees", tmp_path / "en", tmp_path / "es", "--links", alignment, "-o", tmp_path / "treebank")
    assert [len(json.loads(line)["links"]) for line in read_lines(tmp_path / "treebank")] == [0, 3, 0, 3, 0]
    assert "<svg" in cli("show", tmp_path / "treebank", "-o", "-").stdout
    cli("build-table", source, target, alignment, "--treebank", tmp_path / "treebank", "-o", tmp_path / "model")
    assert cli("translate", "-f", tmp_path / "model" / "moses.ini", source).stdout == "\nla votación\n\nla votación\n\n"
    treephrase.run(replace(prepared, dev=(source, target), test=(source, target), trust_input=True), tmp_path / "out")
    assert [bool(line) for line in read_lines(tmp_path / "out/systems/tree/run-1/test.es")] == [0, 1, 0, 1, 0]


def test_commands_accept_trees_of_depth_2000(cli, write, tmp_path):
    trees = write("trees", ["(S " * 2000 + "(A a) (B b)" + ")" * 2000])
    cli("align-trees", trees, trees, "--links", write("alignment", ["0-0 1-1"]), "-o", tmp_path / "treebank")
    assert cli("extract", tmp_path / "treebank", "--strict").stdout == "a b ||| a b ||| 1\n"
    assert json.loads(cli("evalb", trees, trees, "--json").stdout)["f1"] == 100
    assert cli("show", tmp_path / "treebank", "-o", "-").stdout.count(">S<") == 4000


COMMANDS = [
    "run BAD ok --source-lang en --target-lang es -o out",
    "prepare ok BAD --source-lang en --target-lang es -o out",
    "parse BAD --model en",
    "evalb BAD BAD",
    "align-words ok BAD",
    "align-trees BAD BAD -o out",
    "extract BAD",
    "show BAD -o out",
    "build-table ok ok BAD -o out",
    "augment BAD --system baseline -o out",
    "train-lm BAD -o out",
    "score-lm BAD ok",
    "translate -f BAD ok",
    "translate -f MODEL BAD",
    "tune -f MODEL ok BAD -o out",
    "evaluate ok BAD --lang en",
]
UNREADABLE_FILES = {
    "latin": (b"a\n\xe9\n", "latin, line 2: the text is not UTF-8"),
    "truncated.gz": (gzip.compress(b"a\nb\n")[:-12], "truncated.gz: the compressed file is corrupt"),
    "long-line.gz": (gzip.compress(b"a " * 9_000_000, 1), "long-line.gz, line 1: this line is longer than"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_name_unreadable_file(cli, demo, write, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", 1000)
    write("ok", ["a", "b"])
    for name, (content, message) in UNREADABLE_FILES.items():
        paths = {"BAD": write(name, content).name, "MODEL": demo / "model" / "moses.ini"}
        assert message in cli(*(paths.get(argument, argument) for argument in command.split()), status=1).stderr


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("parse BAD --model en", "5,000"),
        ("align-words BAD BAD", "1,000"),
        ("translate -f MODEL BAD", "2,000"),
        ("evaluate BAD BAD --lang en", "5,000"),
    ],
)
def test_commands_reject_overlong_sentence(cli, demo, write, command, limit):
    paths = {"BAD": write("long", ["a", "a " * 6000]), "MODEL": demo / "model" / "moses.ini"}
    error = cli(*(paths.get(argument, argument) for argument in command.split()), status=1).stderr
    assert f"long, line 2: 6,000 tokens, where the limit is {limit}" in error


def test_train_lm_rejects_huge_line_within_resource_limits(write, tmp_path):
    huge_line_file = write("huge-line.gz", gzip.compress(b"a" * 10**7) * 1000)
    limits = {"RLIMIT_DATA": 2 << 30, "RLIMIT_CPU": 60}
    assert (
        b"line 1: this line is longer"
        in run_program("train-lm", huge_line_file, "-o", tmp_path / "lm", expected_exit_code=1, limits=limits).stderr
    )


def test_meteor_scores_longest_repetitive_sentence(write):
    text = write("text", ["a " * 5000])
    assert treephrase.evaluate(text, text, lang="en", metrics=["meteor"])["systems"][0]["meteor"] > 50
