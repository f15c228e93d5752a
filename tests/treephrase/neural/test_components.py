"""Training, tuning, decoding and export of model components that are defined outside the package."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from tests.helpers import read_architecture_example, run_and_get_executed_stages
from treephrase.errors import ValidationError
from treephrase.neural.component import FeatureSpec, LoadedComponent, ModelComponent, TextScorer
from treephrase.neural.registry import (
    COMPONENTS,
    add_components,
    apply_default_weights,
    find_components,
    remove_rescoring,
)
from treephrase.translation.decoder import open_decoder

SENSES = {"river": "orilla", "money": "banco"}
FILLERS = ["red", "old", "big", "new", "far"]
TRAINING_OPTIONS = {"device": "cpu", "threads": 1, "trust_input": True}


class SenseScorer(TextScorer):
    def __init__(self, source):
        self.senses = [SENSES[sentence[0]] for sentence in source]

    def score_hypotheses(self, nbest_lists, threads):
        senses = np.repeat(self.senses, np.diff(nbest_lists.offsets))
        return np.array(
            [[sense in hypothesis] for sense, hypothesis in zip(senses, nbest_lists.text, strict=True)], float
        )


class SenseRescorer(ModelComponent):
    """Has a rescoring feature and no option feature."""

    name = "senses"
    file_name = "senses.txt"
    rescoring_feature = FeatureSpec("SenseRescoring", "Senses0", score_count=1)

    def train(self, job):
        return b"no parameters"

    def load(self, config, feature):
        return LoadedComponent(SenseScorer)


@pytest.fixture(autouse=True)
def registry():
    original = COMPONENTS.copy()
    exec(read_architecture_example("WordLexicon"), {"__name__": "example"})
    COMPONENTS.append(SenseRescorer())
    yield {component.name: component for component in COMPONENTS}
    COMPONENTS[:] = original


@pytest.fixture
def corpus(write):
    """The translation of `bank` depends on a word that is further away than the longest phrase."""
    pairs = [(cue, sense, first, second) for cue, sense in SENSES.items() for first in FILLERS for second in FILLERS]
    sources = [f"{cue} {first} {second} bank" for cue, _, first, second in pairs]
    targets = [f"x{cue} x{first} x{second} {sense}" for cue, sense, first, second in pairs]
    return write("source", sources), write("target", targets), write("links", ["0-0 1-1 2-2 3-3"] * len(pairs))


def build_model(corpus, directory, components):
    system = treephrase.recipe("baseline", max_length=1, components=components, context_epochs=1)
    treephrase.build_table(*corpus, directory, system=system, **TRAINING_OPTIONS)
    return directory / "moses.ini"


@pytest.mark.parametrize("components", ["lexicon", "senses", "context,lexicon,senses"])
def test_components_are_trained_tuned_and_decoded(corpus, tmp_path, components):
    source, target, _ = corpus
    untuned = build_model(corpus, tmp_path / "model", components)
    tuned = tmp_path / "tuned.ini"
    result = treephrase.tune(untuned, source, target, tuned, iterations=4, threads=1, trust_input=True)
    treephrase.translate(tuned, source, tmp_path / "output", threads=1, trust_input=True)
    assert read_lines(tmp_path / "output") == read_lines(target)
    assert result.bleu == pytest.approx(100)

    config = read_config(tuned)
    nbest_lists = open_decoder(config).translate(Corpus.read(source), SearchSettings(n_best=3))
    totals = sum(values @ config.weights[name] for name, values in nbest_lists.features.items())
    np.testing.assert_allclose(nbest_lists.total_scores, totals, atol=1e-3)


@pytest.mark.parametrize("components", ["senses", "context,lexicon"])
def test_exported_tables_include_all_option_scores(corpus, tmp_path, components):
    config = build_model(corpus, tmp_path / "model", components)
    config.write_text(config.read_text("utf-8").replace("Lexicon0= 0.0", "Lexicon0= 0.5"), "utf-8")
    treephrase.translate(config, corpus[0], for_moses=tmp_path / "export", trust_input=True)
    actual = open_decoder(read_config(tmp_path / "export" / "moses.ini")).translate(
        Corpus.read(tmp_path / "export" / "input")
    )
    expected = open_decoder(remove_rescoring(read_config(config))).translate(Corpus.read(corpus[0]))
    np.testing.assert_allclose(actual.total_scores, expected.total_scores, atol=1e-3)


def test_add_components_keeps_existing_rescoring_weights(corpus, tmp_path, registry):
    config = read_config(build_model(corpus, tmp_path / "model", "senses"))
    weights = [float(index + 1) for index in range(len(config.weights["Senses0"]))]
    extended = add_components(config.with_weights({"Senses0": weights}), {registry["lexicon"]: tmp_path / "file"})
    assert [component.name for component in find_components(extended)] == ["lexicon", "senses"]
    index = 1 + 1 + 6  # after the component's own score, Distortion0 and LexicalReordering0
    assert extended.weights["Senses0"] == [*weights[:index], 0.0, *weights[index:]]


def test_default_context_weights_select_correct_sense(corpus, tmp_path):
    source, target, alignment = corpus
    plain = build_model(corpus, tmp_path / "plain", "")
    treephrase.augment(plain, tmp_path / "augmented", corpus=(source, target), links=alignment, device="cpu", threads=1)
    outputs = [
        list(open_decoder(read_config(config)).translate(Corpus.read(source)).text)
        for config in (plain, tmp_path / "augmented" / "moses.ini")
    ]
    assert outputs[0] != outputs[1] == list(Corpus.read(target))


def test_default_weights_scale_with_model_and_are_applied_once(corpus, tmp_path, registry):
    def add_context_model(config):
        files = {registry["context"]: tmp_path / "file"}
        return apply_default_weights(add_components(config, files), files, original=config)

    plain = read_config(build_model(corpus, tmp_path / "plain", ""))
    scaled = plain.with_weights({name: [weight / 8 for weight in weights] for name, weights in plain.weights.items()})
    augmented = add_context_model(plain)
    changed = {name for name, weights in augmented.weights.items() if weights != plain.weights.get(name)}
    assert changed == {"Context0", "Rescoring0", "WordPenalty0"}
    for name, weights in add_context_model(scaled).weights.items():
        np.testing.assert_allclose(8 * np.array(weights), augmented.weights[name])
    assert add_context_model(augmented).weights == augmented.weights


def test_unregistered_component_is_rejected(corpus, tmp_path):
    with pytest.raises(ValidationError, match="did you mean 'lexicon'"):
        build_model(corpus, tmp_path / "model", "lexikon")


def test_rescoring_line_requires_model_file_line(corpus, tmp_path, registry):
    config = read_config(build_model(corpus, tmp_path / "model", ""))
    config = add_components(config, {registry["context"]: tmp_path / "file"}).without_feature_types({"ContextColumns"})
    with pytest.raises(ValidationError, match="ContextRescoring requires a ContextColumns line"):
        open_decoder(config)


def test_plain_decoding_and_tuning_do_not_import_torch(corpus, tmp_path):
    config = build_model(corpus, tmp_path / "model", "")
    code = """
import sys, treephrase
config, source, target, output = sys.argv[1:]
treephrase.tune(config, source, target, output + ".ini", iterations=0, trust_input=True)
treephrase.translate(config, source, output, trust_input=True)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, config, *corpus[:2], tmp_path / "output"], check=True)


def test_run_trains_and_exports_component(prepared, tmp_path):
    systems = {"baseline": treephrase.recipe("baseline"), "new": treephrase.recipe("baseline", components="lexicon")}
    experiment = replace(prepared, systems=systems, iterations=1, resamples=10, metrics=["bleu"], pop_limit=20)
    assert "lexicon new" in run_and_get_executed_stages(experiment, tmp_path)
    exported = tmp_path / "context-model" / "moses.ini"
    assert read_config(exported).get_features("WordLexicon")[0].arguments["path"] == str(
        exported.with_name("lexicon.safetensors")
    )
    treephrase.translate(exported, prepared.test[0], tmp_path / "output", pop_limit=20, threads=1)
    assert read_lines(tmp_path / "output") == read_lines(tmp_path / "systems" / "new" / "run-1" / "test.es")
