"""Kneser-Ney estimation, ARPA parsing and queries, compared with lmplz and KenLM."""

import json
import math
import random
import sys
from configparser import ConfigParser
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.lm.automaton import LanguageModel, load_language_model
from moses_integration.lm.kenlm_binary import load_kenlm, read_validated_order, score_with_kenlm
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from tests.helpers import make_corpus
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_blocks

PRUNED_ARPA = """\\data\\
ngram 1=4
ngram 2=2
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-0.7\ta\t-0.2
-0.9\tb\t-0.3

\\2-grams:
-0.4\t<s> a\t-0.1
-0.6\tb a

\\3-grams:
-0.05\t<s> a b

\\end\\
"""
VALID_ARPA = PRUNED_ARPA.replace("b a\n", "a b\n")  # KenLM has no free slot for the pruned suffix 'a b'
SENTENCES = st.lists(
    st.lists(st.sampled_from(["a", "b", "c", "<s>", "<unk>", "'"]), max_size=7), min_size=1, max_size=8
)


def read_arpa_scores(path):
    """Return {n-ngram: (log10 probability, back-off weight)}."""
    rows = [[*line.split("\t"), 0] for line in read_lines(path) if "\t" in line]
    return {row[1]: (float(row[0]), float(row[2])) for row in rows}


def compute_log10_scores(path, sentences):
    model = LanguageModel.from_arpa(path)
    return model.score_sentences(model.encode_corpus(sentences), sentences.offsets) / math.log(10)


def assert_agrees_with_kenlm(path, sentences):
    kenlm_model = load_kenlm(path)
    expected = [kenlm_model.score(line) for line in sentences.format_lines().to_strings()]
    np.testing.assert_allclose(compute_log10_scores(path, sentences), expected, atol=1e-4)


@pytest.mark.parametrize("partition_size", [3_000, 500_000])
def test_train_lm_matches_lmplz(cli, moses_1k, tmp_path, monkeypatch, partition_size):
    monkeypatch.setattr("moses_integration.runtime.executor._MAX_PARTITION_SIZE", partition_size)
    cli("train-lm", moses_1k / "corpus.es", "-o", tmp_path / "lm.arpa.gz")
    actual = read_arpa_scores(tmp_path / "lm.arpa.gz")
    expected = read_arpa_scores(moses_1k / "lm.arpa.gz")
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[ngram] for ngram in expected], list(expected.values()), atol=1e-4)


def test_scores_match_kenlm_on_real_text(moses_1k, monkeypatch):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", 100_000)
    assert_agrees_with_kenlm(moses_1k / "lm.arpa.gz", Corpus.read(moses_1k / "input.es", moses_1k / "output.es"))


@given(SENTENCES.filter(any), SENTENCES, st.integers(2, 6), st.sampled_from([4, 500_000]))
def test_small_models_are_normalized_and_match_kenlm(tmp_path_factory, training, test, order, partition_size):
    directory = tmp_path_factory.mktemp("lm")
    (directory / "text").write_bytes(Corpus.from_sentences(training).to_bytes())
    with mock.patch("moses_integration.runtime.executor._MAX_PARTITION_SIZE", partition_size):
        treephrase.train_lm(directory / "text", directory / "arpa", order=order)
    assert_agrees_with_kenlm(directory / "arpa", Corpus.from_sentences(test + training))
    model = load_kenlm(directory / "arpa")
    context = Corpus.from_sentences(test).format_lines().to_strings()[0]
    words = [ngram for ngram in read_arpa_scores(directory / "arpa") if " " not in ngram and ngram != "<s>"]
    word_scores = [list(model.full_scores(f"{context} {word}", eos=False))[-1][0] for word in words]
    assert sum(10**score for score in word_scores) == pytest.approx(1, abs=1e-4)


def test_pruned_model_without_unk_backs_off(write):
    actual = compute_log10_scores(write("lm", PRUNED_ARPA), make_corpus("a b a", "z"))
    assert actual == pytest.approx([-0.4 - 0.05 - 0.6 - 0.2 - 1, -0.5 - 100 - 1], abs=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\end\\\n", "", "truncated"),
        ("-0.6\tb a\n", "", "line 15: expected 1 more 2-grams"),
        ("ngram 2=2", "ngram 2=1", "line 14: more 2-grams"),
        ("-0.6\t", "x\t", "line 14: expected a log probability"),
        ("<s> a b", "a a b", "line 17: .*context"),
        ("ngram", "", "not an ARPA"),
        ("</s>", "c", "lacks </s>"),
        ("s>", "t>", "lacks <s> and </s>"),
        ("-0.6\t", "0.6\t", "line 14: a log probability cannot be above 0"),
        ("b a\n", "b c\n", "line 14: .* not among the 1-grams"),
        ("-0.3", "1e39", "line 10: a back-off must be finite"),
        ("a b\n", "a b\t-1\n", "line 17: .*highest order"),
    ],
)
def test_from_arpa_rejects_malformed_file(write, old, new, message):
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_arpa(write("lm", PRUNED_ARPA.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.7\ta", "-0.7 a", "line 9: .*tabs"),
        ("<s> a\t", "<s> a ", "line 13: .*tabs"),
        ("\ta b\n", "\ta b \n", "line 14: .*ends in white space"),
        ("\ta b\n", "\tb a\n", "1 2-grams were pruned"),
        ("\\data", "By a toolkit\n\\data", "line 1: .*before"),
        ("\\data", "\ufeff\\data", "byte-order mark"),
        ("ngram 2=", "ngram 2 =", "line 3: "),
        ("3=1\n\n", "3=1\n", "line 5: "),
        ("2-grams:", "2-grams: ", "line 12: "),
        ("end\\\n", "end\\\nmore\n", "line 20: .*follow"),
    ],
)
def test_build_table_rejects_readable_arpa_that_kenlm_rejects(write, old, new, message):
    path = write("lm", VALID_ARPA.replace(old, new))
    assert compute_log10_scores(path, make_corpus("a b")) == pytest.approx([-0.4 - 0.05 - 0.3 - 1], abs=1e-4)
    with pytest.raises(ValueError, match=message):
        treephrase.build_table(
            write("f", ["a"]), write("e", ["a"]), write("links", ["0-0"]), path.parent / "m", lm=path
        )
    with pytest.raises(ValueError, match="KenLM cannot load"):
        load_kenlm(path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("header", "format_name"),
    [("iARPA\n\n", "iARPA"), ("\niARPA\n", "iARPA"), ("qARPA 3 256 256 256\n", "qARPA"), ("blmt 3 4 2 1\n", "binary")],
)
def test_irstlm_formats_are_rejected(write, tmp_path, header, format_name, suffix):
    path = tmp_path / f"lm{suffix}"
    text = write("text", ["a"])
    write_blocks(path, [(header + VALID_ARPA).encode()])
    for read_model in (
        partial(treephrase.score_lm, text=text),
        LanguageModel.from_arpa,
        load_language_model,
        read_validated_order,
    ):
        with pytest.raises(ValidationError, match=f"IRSTLM's .*{format_name} format.*compile-lm"):
            read_model(path)


def test_missing_kenlm_message_names_an_installed_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    setup_config = ConfigParser()
    setup_config.read(Path(treephrase.__file__).parents[1] / "setup.cfg")
    with pytest.raises(ValidationError, match=f"run {Path(setup_config['options']['scripts'].strip()).name}"):
        load_kenlm("model.bin")


def test_read_validated_order_rejects_unigram_model(write):
    with pytest.raises(ValueError, match="its order is 1"):
        read_validated_order(write("lm", "\\data\\\nngram 1=2\n\n\\1-grams:\n-9\t<s>\n-1\t</s>\n\n\\end\\\n"))


def test_read_validated_order_accepts_only_mutations_that_kenlm_loads(write):
    rng = random.Random(1)
    n_accepted = 0
    for _ in range(1_000):
        index = rng.randrange(len(VALID_ARPA))
        insertion = rng.choice(["", "", " ", "\t", "\n", "#", "0", "a", "-"])
        path = write("lm", VALID_ARPA[:index] + insertion + VALID_ARPA[index + rng.randint(0, 1) :])
        try:
            order = read_validated_order(path)
        except ValueError:
            continue
        assert load_kenlm(path).order == order
        n_accepted += 1
    assert n_accepted > 100


def test_score_lm_reports_perplexity(cli, write):
    actual = json.loads(cli("score-lm", write("lm", VALID_ARPA), write("text", ["a", "z"]), "--json").stdout)
    assert (actual["tokens"], actual["unknown_words"]) == (4, 1)
    assert actual["perplexity_without_unknown"] == pytest.approx(10 ** ((0.4 + 0.1 + 0.2 + 1 + 1) / 3))


def test_score_with_kenlm_uses_same_tokenization_as_score_lm(write, tmp_path):
    treephrase.train_lm(write("text", ["a\x0cb c &apos;", "c a\x0bb"]), tmp_path / "arpa")
    expected = treephrase.score_lm(tmp_path / "arpa", test := write("test", ["c a\x0cb &apos; new", ""]))
    total, _, n_unknown = score_with_kenlm(tmp_path / "arpa", Corpus.read(test))
    assert (total, n_unknown) == (pytest.approx(expected.log10_probability, abs=1e-4), 1)
