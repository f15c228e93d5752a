"""Equal tokens that the preorderer swaps keep their own input positions."""

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import build_default_config
from tests.helpers import make_alignment, make_corpus
from treephrase.experiment.stages.preordering import read_preordered
from treephrase.model_directory import write_config
from treephrase.preordering.preorderer import train_preorderer
from treephrase.text.source_text import SourceText


@pytest.fixture(scope="module")
def preorderer():
    """A preorderer that turns "a x b x" into "b x a x"."""
    source = make_corpus(*["a x b x"] * 50)
    target = make_corpus(*["B X A X"] * 50)
    return train_preorderer(source, target, make_alignment([[(0, 2), (1, 3), (2, 0), (3, 1)]] * 50), list, None)[0]


@pytest.fixture
def translator(preorderer, write):
    table = write("model/table", ["a x ||| A x ||| 1 1 1 1", "b x ||| B x ||| 1 1 1 1"])
    write("model/rewriter.safetensors", preorderer.to_bytes())
    config = table.with_name("moses.ini")
    write_config(config, build_default_config([table], 4, None, None))
    return treephrase.Translator(config, source_lang="en", target_lang="es", case="lower", distortion_limit=0)


def test_phrase_positions_follow_permutation(translator):
    (translation,) = translator.translate("a x b x", n_best=1)
    assert [(phrase.source, phrase.positions) for phrase in translation.phrases] == [
        (["b", "x"], [2, 3]),
        (["a", "x"], [0, 1]),
    ]


def test_copied_token_takes_case_of_its_input_token(translator):
    assert translator.translate("a X b x") == "B x A X"


def test_permutation_is_relative_to_sentence_or_line(preorderer, write):
    sentences = make_corpus("a x b x", "a x b x", "")
    batch = preorderer(sentences, threads=1)
    assert batch.get_source_sentence(1)[:3] == (["b", "x", "a", "x"], ["a", "x", "b", "x"], [2, 3, 0, 1])
    lines = SourceText(sentences, sentences, np.array([0, 2, 3]), None).join_sentences(batch)
    assert lines.get_source_sentence(0).permutation == [2, 3, 0, 1, 6, 7, 4, 5]
    restored = read_preordered(write("text", lines.to_bytes()), write("order", ["2 3 0 1 6 7 4 5", ""]), sentences)
    assert list(map(restored.get_source_sentence, range(3))) == list(map(batch.get_source_sentence, range(3)))
