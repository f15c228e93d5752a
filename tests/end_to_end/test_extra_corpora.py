"""Experiments with extra corpora."""

import json
from dataclasses import replace

import pytest

import treephrase
from moses_integration.config.reader import LANGUAGE_MODEL, read_config
from moses_integration.runtime.io import read_lines
from treephrase.errors import ValidationError

OPTIONS = "--source-lang", "en", "--target-lang", "es", "--runs", 1, "--iterations", 1, "--target-parser", "none"


@pytest.fixture(scope="module")
def corpora(sample, tmp_path_factory):
    """A main corpus, an extra corpus that repeats its pairs, and a table of two new words, by name."""
    directory = tmp_path_factory.mktemp("corpora")
    for file in sample:
        lines = read_lines(file)
        (directory / f"main{file.suffix}").write_text("\n".join(lines[:150]), "utf-8")
        (directory / f"general{file.suffix}").write_text("\r\n".join(lines[:300]), "utf-8-sig")
    (directory / "terms.tsv").write_text("en\tes\n" + "aardvark\toricteropo\n" * 5, "utf-8")
    files = {name: [directory / f"{name}.en", directory / f"{name}.es"] for name in ("main", "general")}
    return files | {"terms": [directory / "terms.tsv"] * 2}


@pytest.fixture(scope="module")
def output(cli, corpora, tmp_path_factory):
    """The directory of a completed experiment with both extra corpora."""
    directory = tmp_path_factory.mktemp("output")
    extra = "--extra-corpus", *corpora["general"], "--extra-corpus", *corpora["terms"]
    cli("run", *corpora["main"], *OPTIONS, *extra, "--systems", "baseline", "-o", directory)
    return directory


@pytest.fixture
def experiment(corpora):
    return treephrase.Experiment(*corpora["main"], "en", "es", systems=["baseline"], extra_corpus=[corpora["general"]])


def test_extra_corpus_keeps_the_held_out_sets_and_drops_their_copies(corpora, output, tmp_path):
    counts = treephrase.prepare(*corpora["main"], tmp_path, source_lang="en", target_lang="es")
    for language in ("en", "es"):
        training = read_lines(output / "corpus" / f"train.{language}")
        assert training[: counts.train] == read_lines(tmp_path / f"train.{language}")
        for split in ("dev", "test"):
            held_out = read_lines(output / "corpus" / f"{split}.{language}")
            assert held_out == read_lines(tmp_path / f"{split}.{language}")
            assert set(held_out).isdisjoint(training[counts.train :])


def test_extra_corpus_line_numbers_run_through_all_corpora(output):
    assert read_lines(output / "corpus" / "train.lines")[-5:] == ["451", "452", "453", "454", "455"]


def test_extra_corpus_shares_are_reported(corpora, output):
    main, general, terms = json.loads((output / "results.json").read_text("utf-8"))["corpora"]
    assert [corpus["file"] for corpus in (main, general, terms)] == [str(files[0]) for files in corpora.values()]
    assert general["counts"]["held_out_copies"] >= main["counts"]["dev"] + main["counts"]["test"] > 0
    assert (main["weight"], terms["words"]) == (1, 5)
    assert sum(corpus["weighted_share"] for corpus in (main, general, terms)) == pytest.approx(1)
    assert f"<td>{general['share']:.1%}</td>" in (output / "report.html").read_text("utf-8")


def test_extra_corpus_model_has_a_language_model_per_corpus(cli, output):
    config = read_config(output / "model" / "moses.ini")
    files = list(map(config.get_file, config.get_features(LANGUAGE_MODEL)))
    assert {file.resolve().parent for file in files} == {(output / "model").resolve()}
    assert ["oricteropo" in file.read_text("utf-8") for file in files] == [False, False, True]
    assert cli("translate", "-f", config.name, text="aardvark\n").stdout.split() == ["oricteropo"]


def test_extra_corpus_in_experiment_file_reuses_the_stages(corpora, output):
    file = corpora["main"][0].with_name("experiment.toml")
    file.write_text(
        'source = "main.en"\ntarget = "main.es"\nsource_lang = "en"\ntarget_lang = "es"\ntarget_parser = "none"\n'
        'systems = ["baseline"]\nruns = 1\niterations = 1\n'
        'extra_corpus = [["general.en", "general.es"], ["terms.tsv"]]\n'
    )
    assert set(treephrase.plan(treephrase.read_experiment(file), output).values()) == {"up to date"}


def test_extra_corpus_rejects_invalid_settings(corpora, experiment):
    with pytest.raises(ValidationError, match="must be a list of corpora"):
        replace(experiment, extra_corpus=corpora["general"])
    with pytest.raises(ValidationError, match="repeats the corpus"):
        replace(experiment, extra_corpus=[corpora["main"]])
    with pytest.raises(ValidationError, match="at most 15"):
        replace(experiment, extra_corpus=[[f"{index}.tmx"] for index in range(16)])
    with pytest.raises(ValidationError, match="takes no `extra_corpus`"):
        replace(experiment, baseline="moses.ini")


def test_extra_corpus_rejects_invalid_files(corpora, experiment, tmp_path):
    general = corpora["general"]
    with pytest.raises(ValidationError, match=r"general\.es should be in English"):
        treephrase.plan(replace(experiment, extra_corpus=[general[::-1]]), tmp_path)
    with pytest.raises(ValidationError, match="leaves no pair for training"):
        treephrase.plan(replace(experiment, tests={"general": general}, trust_input=True), tmp_path)
    with pytest.raises(ValidationError, match="a learning curve needs a size below"):
        treephrase.plan(replace(experiment, train_sizes=[200, 300]), tmp_path)


def test_extra_corpus_takes_one_word_alignment_for_all_corpora(output, write, tmp_path):
    corpus = output / "corpus"
    lines = [read_lines(corpus / f"train.{suffix}") for suffix in ("en", "es", "links")]
    main = [write(f"main.{index}", side[:100]) for index, side in enumerate(lines[:2])]
    extra = [write(f"extra.{index}", ["", *side[100:200]]) for index, side in enumerate(lines[:2])]
    links = write("links", [*lines[2][:100], "", *lines[2][100:200]])
    experiment = treephrase.Experiment(
        *main, "en", "es", tokenized=True, links=links, extra_corpus=[extra], target_parser="none", systems=["baseline"]
    )
    treephrase.run(replace(experiment, runs=1, iterations=0), tmp_path / "out")
    kept = read_lines(tmp_path / "out" / "corpus" / "train.lines")
    expected = [read_lines(links)[int(line_number) - 1] for line_number in kept]
    assert read_lines(tmp_path / "out" / "corpus" / "train.links") == expected
    assert {"101", "102"} & set(kept) == {"102"}  # the first line of the extra corpus is empty

    treephrase.run(replace(experiment, runs=1, iterations=0, links=None, extra_corpus=()), tmp_path / "out")
    assert not [
        file for pattern in ("*extra*", "train.weights", "train.sizes") for file in (tmp_path / "out").rglob(pattern)
    ]
