"""What users stored with a release opens, whole, in every later one."""

import shutil
from pathlib import Path

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import extract_release, read_results, run_and_get_executed_stages


@pytest.fixture
def release_0_1(tmp_path):
    return extract_release("0.1.0", tmp_path)


@pytest.fixture
def release_76af95d(tmp_path, monkeypatch):
    monkeypatch.chdir(extract_release("76af95d", tmp_path))


@pytest.mark.parametrize("model", ["experiment/model", "experiment/rewriting-model", "truecased/rewriting-model"])
def test_0_1_model_gives_the_stored_translations(release_0_1, model):
    treephrase.translate(release_0_1 / model / "moses.ini", release_0_1 / "input.en", release_0_1 / "output", raw=True)
    assert read_lines(release_0_1 / "output") == read_lines(release_0_1 / "expected" / f"{model.replace('/', '-')}.es")


@pytest.mark.parametrize(("preset", "expected"), [("fast", "fast"), ("paper", "paper"), ("fast", "reranked")])
def test_0_1_parser_and_reranker_give_the_stored_trees(release_0_1, preset, expected):
    search = {"beam": 5, "reranker": release_0_1 / "reranker"} if expected == "reranked" else {}
    model = release_0_1 / f"{preset}.parser"
    treephrase.parse(
        release_0_1 / "input.en", release_0_1 / "trees", model=model, device="cpu", precision="float32", **search
    )
    assert read_lines(release_0_1 / "trees") == read_lines(release_0_1 / "expected" / f"{expected}.mrg")


def test_0_1_treebank_gives_the_stored_phrase_pairs(release_0_1):
    treephrase.extract(release_0_1 / "experiment" / "treebank" / "train.jsonl", release_0_1 / "pairs")
    assert read_lines(release_0_1 / "pairs") == read_lines(release_0_1 / "expected" / "pairs.txt")


def get_0_1_settings(release_0_1):
    names = [system["name"] for system in read_results(release_0_1 / "experiment")["systems"]]
    return {"source_parser": release_0_1 / "fast.parser", "runs": 1, "iterations": 3, "systems": names}


def test_0_1_experiment_resumes(release_0_1):
    before = read_results(release_0_1 / "experiment")
    experiment = treephrase.Experiment(
        release_0_1 / "corpus.en", release_0_1 / "corpus.es", "en", "es", **get_0_1_settings(release_0_1)
    )
    after = treephrase.run(experiment, release_0_1 / "experiment")
    assert after["corpus"] == before["corpus"]
    assert after.keys() >= before.keys()
    assert after["systems"][1].keys() >= before["systems"][1].keys()


def test_0_1_experiment_reuses_long_stages_for_identical_tokens(release_0_1):
    before, text = (
        read_results(release_0_1 / "experiment"),
        shutil.copytree(release_0_1 / "experiment" / "corpus", release_0_1 / "text"),
    )
    sets = {name: (text / f"{name}.en", text / f"{name}.es") for name in ("train.cased", "dev", "test")}
    corpus = sets.pop("train.cased")
    experiment = treephrase.Experiment(*corpus, "en", "es", tokenized=True, **sets, **get_0_1_settings(release_0_1))
    long_stages = {"language-model", "align-words", "parse source", "parse target", "align-trees"}
    long_stages |= {f"tables {system}" for system in ("baseline", "tree", "strict")}
    assert not run_and_get_executed_stages(experiment, release_0_1 / "experiment") & long_stages

    after = read_results(release_0_1 / "experiment")
    assert [system["table"] for system in after["systems"]] == [system["table"] for system in before["systems"]]


@pytest.mark.parametrize(
    "model", ["experiment/model", "experiment/context-model", "experiment/rewriting-model", "built"]
)
def test_76af95d_model_gives_the_stored_translations(release_76af95d, model):
    treephrase.translate(f"{model}/moses.ini", "input.en", "output", raw=True)
    assert read_lines("output") == read_lines(f"expected/{model.replace('/', '-')}.es")


def test_76af95d_parser_gives_the_stored_trees(release_76af95d):
    treephrase.parse("input.en", "trees", model="fast.parser", device="cpu", precision="float32")
    assert read_lines("trees") == read_lines("expected/fast.mrg")


def test_76af95d_external_parser_takes_user_supplied_trees(release_76af95d):
    shutil.copy("given.parser", "experiment/rewriting-model/source-parser.safetensors")
    config = "experiment/rewriting-model/moses.ini"
    treephrase.translate(config, "input.en", "output", raw=True, input_trees="expected/fast.mrg")
    assert read_lines("output") == read_lines("expected/experiment-rewriting-model.es")


def test_76af95d_word_aligner_gives_the_stored_alignment(release_76af95d):
    treephrase.align_words("experiment/corpus/dev.en", "experiment/corpus/dev.es", "links", model="aligner")
    assert read_lines("links") == read_lines("expected/dev.links")


def test_76af95d_treebank_gives_the_stored_phrase_pairs(release_76af95d):
    treephrase.extract("experiment/treebank/train.jsonl", "pairs")
    assert read_lines("pairs") == read_lines("expected/pairs.txt")


def test_76af95d_manifest_lets_the_command_replace_its_files(release_76af95d):
    corpus = [f"experiment/corpus/train.{suffix}" for suffix in ("en", "es", "links")]
    table = read_lines("built/phrase-table.gz")
    treephrase.build_table(*corpus, "built", lm="experiment/lm.arpa")
    assert read_lines("built/phrase-table.gz") == table


def test_76af95d_experiment_resumes_and_reuses_its_long_stages(release_76af95d):
    before = read_results(Path("experiment"))
    names = [system["name"] for system in before["systems"]]
    experiment = treephrase.Experiment(
        "corpus.en", "corpus.es", "en", "es", source_parser="fast.parser", runs=1, iterations=3, systems=names
    )
    long_stages = {"language-model", "align-words", "parse source", "tables baseline", "tables context"}
    assert long_stages <= before["seconds"].keys()
    assert not run_and_get_executed_stages(experiment, Path("experiment")) & long_stages
    after = read_results(Path("experiment"))
    assert after.keys() >= before.keys()
    assert after["systems"][0]["bleu"] == before["systems"][0]["bleu"]
