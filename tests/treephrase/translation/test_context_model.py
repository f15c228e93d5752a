"""Building, tuning, decoding and exporting a model that has a context component."""

import subprocess

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.external_moses import find_moses
from moses_integration.decoder.settings import SearchSettings
from moses_integration.decoder.source import SourceBatch, SourceSentence
from moses_integration.decoder.xml_reader import XmlReader
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.model_directory import write_config
from treephrase.neural.context import scorer
from treephrase.neural.registry import GUARD_FEATURE_TYPE, remove_rescoring
from treephrase.translation import decoder
from treephrase.translation.decoder import open_decoder

N_BEST_SEARCH = SearchSettings(n_best=5)


@pytest.fixture(scope="module")
def untuned_config(demo, demo_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("context")
    system = treephrase.recipe("context", context_epochs=1)
    treephrase.build_table(*demo_corpus, directory, system=system, lm=demo / "lm.arpa", device="cpu", threads=1)
    return directory / "moses.ini"


@pytest.fixture(scope="module")
def dev_set(demo):
    return demo / "corpus" / "dev.en", demo / "corpus" / "dev.es"


@pytest.fixture(scope="module")
def tuning_result(untuned_config, dev_set):
    return treephrase.tune(untuned_config, *dev_set, untuned_config.with_name("tuned.ini"), iterations=3, threads=1)


@pytest.fixture(scope="module")
def tuned_config(untuned_config, tuning_result):
    return untuned_config.with_name("tuned.ini")


@pytest.fixture(scope="module")
def text(demo):
    return Corpus.read(demo / "corpus" / "test.en")[:8] + Corpus.from_sentences([[], ["the", "unheard", "&", "|"]])


def test_zero_context_weights_match_plain_model(untuned_config, plain_model, text):
    plain_config = read_config(plain_model)
    weights = {**plain_config.weights, "Context0": [0.0] * 4, "Rescoring0": [0.0] * 21}
    with_context = open_decoder(read_config(untuned_config)).translate(text, weights=weights)
    without_context = open_decoder(plain_config).translate(text)
    assert list(with_context.text) == list(without_context.text)
    np.testing.assert_allclose(with_context.total_scores, without_context.total_scores, atol=1e-4)


def test_tuned_model_reproduces_reported_bleu(tuning_result, tuned_config, dev_set, tmp_path):
    assert any(tuning_result.weights["Context0"])
    assert tuning_result.bleu >= tuning_result.history[0]
    repeated_result = treephrase.tune(tuned_config, *dev_set, tmp_path / "moses.ini", iterations=0, threads=2)
    assert repeated_result.bleu == pytest.approx(tuning_result.bleu)
    assert repeated_result.weights == tuning_result.weights


def read_config_with_rescoring_weights(path):
    config = read_config(path)
    return config.with_weights({"Rescoring0": np.linspace(0.2, -0.05, len(config.weights["Rescoring0"]))})


def test_total_score_is_weighted_sum_of_feature_values(tuned_config, text):
    config = read_config_with_rescoring_weights(tuned_config)
    lists = open_decoder(config).translate(text, N_BEST_SEARCH)
    weighted_sums = sum(values @ config.weights[name] for name, values in lists.features.items())
    copy_counts = (weighted_sums - lists.total_scores) / 100
    np.testing.assert_allclose(copy_counts, np.round(copy_counts), atol=1e-4)
    assert list(lists.text) != list(open_decoder(remove_rescoring(config)).translate(text, N_BEST_SEARCH).text)


def test_translate_is_independent_of_batch_size(tuned_config, text, monkeypatch):
    model = open_decoder(read_config_with_rescoring_weights(tuned_config))
    single_batch = model.translate(text, N_BEST_SEARCH)
    monkeypatch.setattr(decoder, "_SENTENCES_PER_THREAD", 2)
    monkeypatch.setattr(scorer, "_MAX_JUMPS_PER_BATCH", 5_000)
    small_batches = model.translate(text, N_BEST_SEARCH, threads=2)
    assert list(small_batches.text) == list(single_batch.text)
    np.testing.assert_allclose(small_batches.total_scores, single_batch.total_scores, atol=1e-4)
    assert not len(model.translate(text[:0]).text)


def test_exported_tables_reproduce_search_output(cli, tuned_config, text, write, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_SENTENCES_PER_THREAD", 4)
    directory = tmp_path / "for-moses"
    cli("translate", "-f", tuned_config, write("text", text.to_bytes()), "--for-moses", directory)
    config = read_config(directory / "moses.ini")
    assert not config.get_features(GUARD_FEATURE_TYPE)
    from_tables = open_decoder(config).translate(Corpus.read(directory / "input"))
    searched = open_decoder(remove_rescoring(read_config(tuned_config))).translate(text)
    np.testing.assert_allclose(from_tables.total_scores, searched.total_scores, atol=1e-3)
    assert list(from_tables.text)[:-1] == list(searched.text)[:-1]  # unknown words can tie in any order


def test_export_does_not_overwrite_model(tuned_config, dev_set):
    with pytest.raises(ValueError, match=r"moses\.ini|phrase-table"):
        treephrase.translate(tuned_config, dev_set[0], for_moses=tuned_config.parent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n-best=100", "n-best=0", r"n-best`? must be between"),
        ("name=LM0", "name=LM0 tuneable=false", "line .*Rescoring0 needs num-features=20"),
        ("context.safetensors", "gone.safetensors", "the file of Context0 is missing"),
    ],
)
def test_invalid_component_config_is_rejected(untuned_config, old, new, message):
    edited = untuned_config.with_name("edited.ini")
    edited.write_text(untuned_config.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=message):
        open_decoder(read_config(edited))


def test_moses2_is_rejected_for_rescoring_model(untuned_config, write):
    program = write("moses2", "")
    program.chmod(0o755)
    with pytest.raises(ValueError, match="which moses2 does not list"):
        open_decoder(read_config(untuned_config), program)


@pytest.mark.parametrize("sections", [{}, {"drop-unknown": ["1"]}], ids=["merged tables", "factored tables"])
def test_external_moses_applies_constraints_with_input_tables(original_moses, untuned_config, sections):
    line = 'we <zone>support <n translation="un zork" prob="0.5">the report</n></zone> <wall/> today'
    tokens, constraints = XmlReader("exclusive").parse_line(line, "line 1").split_tokens()
    batch = SourceBatch.from_source_sentences([SourceSentence.from_tokens(tokens, constraints)])
    config = remove_rescoring(read_config(untuned_config)).with_sections(sections)
    lists = open_decoder(config, original_moses).translate(batch, weights={"Distortion0": [-9.0]})
    [phrases] = lists.get_best_traces()
    assert (["un", "zork"], 2, 4) in phrases
    assert phrases[-1].end == len(tokens)


def test_external_moses_scores_match_builtin_decoder(original_moses, tuned_config, text):
    config = read_config_with_rescoring_weights(tuned_config)
    for model, tolerance in ((remove_rescoring(config), 1e-3), (config, 0.2)):  # their n-best lists differ a little
        builtin, external = (
            open_decoder(model, program).translate(text, SearchSettings(5_000)) for program in (None, original_moses)
        )
        assert np.median(np.abs(builtin.total_scores - external.total_scores)) < 1e-3
        np.testing.assert_allclose(builtin.total_scores, external.total_scores, atol=tolerance)


@pytest.mark.parametrize("system", ["context", "rewrite-words"])
def test_standalone_moses_fails_and_suggests_export(moses, system, untuned_config, demo, demo_corpus, tmp_path):
    def run_moses(config, source):
        with source.open("rb") as stream:
            return subprocess.run([find_moses(moses), "-f", config], stdin=stream, capture_output=True, text=True)

    config = untuned_config
    source = demo / "corpus" / "test.en"
    if system != "context":
        config = tmp_path / "moses.ini"
        treephrase.build_table(*demo_corpus, tmp_path, system=system, lm=demo / "lm.arpa")
    process = run_moses(config, source)
    assert process.returncode and not process.stdout
    assert "treephrase_translate_--for-moses" in process.stderr

    treephrase.translate(config, source, for_moses=tmp_path / "files")
    search_config = config.with_name("search.ini")  # Moses does not rescore
    write_config(search_config, remove_rescoring(read_config(config)))
    treephrase.translate(search_config, source, tmp_path / "builtin")
    moses_lines = run_moses(tmp_path / "files" / "moses.ini", tmp_path / "files" / "input").stdout.splitlines()
    assert (
        np.mean(
            [
                actual == expected.strip()
                for actual, expected in zip(read_lines(tmp_path / "builtin"), moses_lines, strict=True)
            ]
        )
        > 0.9
    )
