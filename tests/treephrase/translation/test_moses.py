"""Decoding with an external Moses. All tests except the one with a mock need TREEPHRASE_MOSES."""

import sys

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.settings import SearchSettings
from moses_integration.text.corpus import Corpus
from treephrase.translation.decoder import open_decoder

RECIPES = {
    name: recipe for name, recipe in treephrase.SYSTEMS.items() if recipe.context == "none" and not recipe.teacher
}
RECIPES["fill-up"] = treephrase.Recipe(combination="fill-up", provenance=True)


@pytest.mark.parametrize("system", RECIPES)
def test_external_moses_scores_match_builtin_for_each_system(moses, demo, demo_corpus, tmp_path, system):
    treebank = demo / "treebank" / "train.jsonl"
    options = {"treebank": treebank, "source_parser": "en", "lm": demo / "lm.arpa"}
    treephrase.build_table(*demo_corpus, tmp_path, system=RECIPES[system], **options)
    treephrase.translate(tmp_path / "moses.ini", demo / "corpus" / "test.en", tmp_path / "input", input_only=True)
    config = read_config(tmp_path / "moses.ini")
    rng = np.random.default_rng(1)
    weights = {name: np.multiply(values, rng.uniform(0.5, 1.5, len(values))) for name, values in config.weights.items()}
    del weights["UnknownWordPenalty0"]
    text = Corpus.read(tmp_path / "input")
    decoders = open_decoder(config), open_decoder(config, moses)
    builtin, external = (
        decoder.translate(text, SearchSettings(5_000), weights=weights, threads=2) for decoder in decoders
    )
    # Words that occur once in the corpus can tie in every feature.
    assert np.mean([actual == expected for actual, expected in zip(builtin.text, external.text, strict=True)]) > 0.9
    np.testing.assert_allclose(builtin.total_scores, external.total_scores, atol=2e-3)
    for name, values in builtin.features.items():
        np.testing.assert_allclose(values, external.features[name], atol=1e-3)


def test_run_decodes_with_external_moses(moses, sample, cli, tmp_path):
    experiment = treephrase.Experiment(*sample, "en", "es", systems=["two-tables"], moses=moses, iterations=2, runs=1)
    results = treephrase.run(experiment, tmp_path / "a b")
    assert all(system["bleu"] > 40 for system in results["systems"])
    assert results["systems"][1]["phrases_used"]["both"] > 100
    command = "translate", "--raw", "-f", tmp_path / "a b" / "model" / "moses.ini"
    text = "The debate is closed.\n\n[x] | <s>\n"
    assert cli(*command, "--moses", moses, text=text).stdout == cli(*command, text=text).stdout


MOCK_MOSES = f"""#!{sys.executable}
import sys
lines = sys.stdin.read().splitlines()
if "fail" in lines:
    sys.exit("the model is broken")
with open(sys.argv[sys.argv.index("-n-best-list") + 1], "w") as n_best:
    for k, line in enumerate(lines):
        print(k, "|||", line.upper(), " ||| WordPenalty0= -1 sparse_x= 1 ||| 1", file=n_best)
"""


def test_external_moses_runs_without_shell_and_reports_stderr(cli, plain_model, write):
    program = write("my moses; $(x)/bin/moses2", MOCK_MOSES)
    program.chmod(0o755)
    command = "translate", "-f", plain_model, "--moses", program.parents[1]
    assert cli(*command, text="a\n\nb\n").stdout == "A\n\nB\n"
    assert "the model is broken" in cli(*command, text="fail\n", status=1).stderr
