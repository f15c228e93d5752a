"""Weighted corpora: the choice of the weights, and their effect on the tables, against brute force."""

from collections import Counter

import numpy as np
import pytest

from moses_integration.alignment.lexicon import Lexicon
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reader import build_default_config
from moses_integration.phrase_table.extraction import extract_phrases
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.io.temp_directory import open_workspace
from treephrase.model_directory import ModelDirectory
from treephrase.neural.registry import add_components, find_components
from treephrase.progress import SILENT
from treephrase.systems import recipe
from treephrase.training import corpus_weights
from treephrase.training.build import add_language_models, write_tables
from treephrase.training.phrase_sources import AlignedCorpus


def create_random_text(sentence_count, seed):
    """Return a source side, a target side and a monotone alignment with some unaligned words."""
    generator = np.random.default_rng(seed)
    source, target = (
        Corpus.from_sentences(generator.choice(list(words), (sentence_count, 3)).tolist()) for words in ("abc", "xyz")
    )
    sentences, positions = np.nonzero(generator.random((sentence_count, 3)) < 0.8)
    return source, target, WordAlignment.from_points(sentences, np.column_stack([positions, positions]), sentence_count)


def list_pairs(text):
    source, target, _ = text
    instances = extract_phrases(*text, 7)
    return [
        (
            " ".join(source.get_sentence(index)[spans[0] : spans[1]]),
            " ".join(target.get_sentence(index)[spans[2] : spans[3]]),
        )
        for index, spans in zip(instances.sentences, instances.spans, strict=True)
    ]


def build_entries(directory, system, text, sentence_weights=None):
    """Return the scores and the counts of each entry of the first phrase table."""
    directory.mkdir()
    model = ModelDirectory(directory, system)
    corpus = AlignedCorpus(*text, extract_phrases(*text, 2), sentence_weights=sentence_weights)
    with open_workspace(directory, 1) as workspace:
        write_tables(corpus, model, None, workspace, SILENT)
    entries = (line.split(" ||| ") for line in read_lines(model.phrase_tables[0]))
    return {(fields[0], fields[1]): (np.array(fields[2].split(), float), fields[4]) for fields in entries}


def test_count_dev_pairs_matches_brute_force(monkeypatch):
    monkeypatch.setattr(corpus_weights, "_SHARD_SIZE", 7)
    training, dev = create_random_text(50, seed=1), create_random_text(10, seed=2)
    counts = corpus_weights.count_dev_pairs(training, [20, 5, 25], dev)
    for index, rows in enumerate([slice(0, 20), slice(20, 25), slice(25, 50)]):
        pairs = list_pairs([part[rows] for part in training])
        sources, targets = map(Counter, zip(*pairs, strict=True))
        expected = [[targets[pair[1]], sources[pair[0]], pairs.count(pair)] for pair in list_pairs(dev)]
        assert counts[:, index].tolist() == expected


def test_choose_weights_matches_the_dev_distribution():
    """The corpora translate a phrase differently, 10 times each, and the dev set agrees with the first 4 times in 5."""
    counts = np.array([[[10, 10, 10], [0, 10, 0]]] * 4 + [[[0, 10, 0], [10, 10, 10]]])
    assert corpus_weights.choose_weights(counts) == pytest.approx([1, 0.25], abs=0.002)


def test_choose_weights_without_known_pairs_returns_equal_weights():
    assert corpus_weights.choose_weights(np.zeros((3, 2, 3))) == [1, 1]


@pytest.mark.parametrize("combination", ["counts", "two-tables", "fill-up", "interpolate"])
def test_sentence_weights_equal_repeated_sentences(tmp_path, combination):
    text = create_random_text(40, seed=3)
    repeated = [part.select(np.repeat(np.arange(40), [4] * 15 + [1] * 25)) for part in text]
    system = recipe("tree", combination=combination, weight=2, provenance=True)
    actual = build_entries(tmp_path / "weighted", system, text, np.repeat(np.float32([1, 0.25]), [15, 25]))
    expected = build_entries(tmp_path / "repeated", system, repeated)
    assert actual.keys() == expected.keys()
    for pair, (scores, _) in actual.items():  # the lexical weights may come from another most frequent alignment
        columns = slice(None) if " " not in "".join(pair) else [0, 2, 4, 5]
        assert scores[columns] == pytest.approx(expected[pair][0][columns], rel=1e-4)


@pytest.mark.parametrize("smoothing", ["good-turing", "kneser-ney"])
def test_sentence_weights_do_not_affect_smoothing_or_pruning(tmp_path, smoothing):
    text = create_random_text(60, seed=4)
    system = recipe("baseline", smoothing=smoothing, min_count=2)
    actual = build_entries(tmp_path / "weighted", system, text, np.full(60, 0.01, np.float32))
    expected = build_entries(tmp_path / "unweighted", system, text)
    assert actual.keys() == expected.keys()
    for pair, (scores, counts) in actual.items():
        assert scores == pytest.approx(expected[pair][0], rel=1e-4)
        assert counts == expected[pair][1]


def test_add_language_models_divides_the_weight_and_resizes_rescoring(tmp_path):
    files = ModelDirectory(tmp_path, recipe("context")).component_files
    config = add_components(build_default_config([tmp_path / "table"], 4, None, (tmp_path / "lm", 5)), files)
    extended = add_language_models(config, [(tmp_path / "second", 5)])
    assert (extended.weights["LM0"], extended.weights["LM1"]) == ([0.25], [0.25])
    assert len(extended.weights["Rescoring0"]) == len(config.weights["Rescoring0"]) + 1
    assert find_components(extended).keys() == files.keys()


def test_weighted_lexicon_has_no_zero_probability():
    source, target = Corpus.from_sentences([["a"], ["a"]]), Corpus.from_sentences([["x"], ["y"]])
    alignment = WordAlignment.from_points(np.arange(2), np.zeros((2, 2), np.int64), 2)
    assert Lexicon.estimate(source, target, alignment, np.float32([1, 1e-9])).probabilities.min() > 0
