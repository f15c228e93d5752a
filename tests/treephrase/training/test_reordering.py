"""Every type of lexicalised reordering, compared with Moses' output and with brute-force references."""

import json
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.config.reader import LEXICAL_REORDERING, read_config
from moses_integration.config.reordering_types import DISCONTINUOUS_LEFT, DISCONTINUOUS_RIGHT, MONOTONE, SWAP
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.settings import SearchSettings
from moses_integration.phrase_table.counting import AlignedText, JointCorpus
from moses_integration.phrase_table.extraction import PhraseInstances, extract_phrases
from moses_integration.phrase_table.reordering import compute_orientations
from moses_integration.runtime.io import read_lines
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.text.corpus import Corpus
from tests.helpers import aligned_sentence_pairs, make_alignment, parse_floats
from tests.moses_integration.decoder.test_decoder import assert_same_values_as_moses, iter_nbest_entries
from tests.moses_model import REORDERING_TYPES, get_corpus_paths, unpack_moses_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return unpack_moses_model(tmp_path_factory.mktemp("moses-model"))


def assert_same_reordering(path, expected_path):
    actual, expected = ([line.rsplit(" ||| ", 1) for line in read_lines(file)] for file in (path, expected_path))
    assert [entry[0] for entry in actual] == [entry[0] for entry in expected]
    np.testing.assert_allclose(
        *([parse_floats(entry[1]) for entry in entries] for entries in (actual, expected)), rtol=1e-5
    )


def test_reordering_tables_equal_moses(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr("moses_integration.phrase_table.partitions._PAIRS_PER_BLOCK", 500)
    cli("build-table", *get_corpus_paths(model), "--reordering", ",".join(REORDERING_TYPES), "-o", tmp_path)
    for name in REORDERING_TYPES:
        assert_same_reordering(tmp_path / f"reordering-table.{name}.gz", model / f"reordering-table.{name}")
    actual_features, expected_features = (
        read_config(directory / "moses.ini").get_features(LEXICAL_REORDERING) for directory in (tmp_path, model)
    )
    assert [{**feature.arguments, "path": ""} for feature in actual_features] == [
        {**feature.arguments, "path": ""} for feature in expected_features
    ]


@pytest.mark.parametrize(("overrides", "filtered"), [({"weight": 2}, False), ({"combination": "fill-up"}, True)])
def test_augmented_reordering_tables_equal_build_table(model, write, tmp_path, overrides, filtered):
    rng = random.Random(1)
    pairs = []
    for sides in zip(*map(read_lines, get_corpus_paths(model)[:2]), strict=True):
        spans = [[sorted(rng.sample(range(len(side.split()) + 1), 2)) for side in sides] for _ in range(4)]
        nodes = [sorted({(0, 1), *(tuple(pair[side]) for pair in spans)}) for side in (0, 1)]
        trees = [f"(ROOT {' '.join(f'(X {word})' for word in side.split())})" for side in sides]
        node_pairs = sorted({(*nodes[0][0], *nodes[1][0]), *((*source, *target) for source, target in spans)})
        pairs.append(json.dumps({"source": trees[0], "target": trees[1], "links": node_pairs}))
    options = {"treebank": write("treebank.jsonl", pairs), "filter_for": model / "dev.en" if filtered else None}
    system = treephrase.Recipe(**overrides)
    treephrase.augment(model / "moses.ini", tmp_path / "new", links=model / "links", system=system, **options)
    system = replace(system, reordering=",".join(REORDERING_TYPES))
    statistics = treephrase.build_table(*get_corpus_paths(model), tmp_path / "built", system=system, **options)
    assert 0 < statistics.shared_types < statistics.added_types
    for name in REORDERING_TYPES:
        assert_same_reordering(
            *(tmp_path / directory / f"reordering-table.{name}.gz" for directory in ("new", "built"))
        )


def compute_reference_orientation(points, lengths, blocks, span, step):
    """Return the orientation as in Moses' extraction: to the previous neighbour if `step` is -1, else the next."""
    source_start, source_end, target_start, target_end = span
    t = target_start - 1 if step < 0 else target_end
    aligned_positions = {s for s, position in {*points, (-1, -1), lengths} if position == t}
    before = source_start - 1
    after = source_end
    ends = {end - 1 for _, end, _, stop in blocks or () if stop == t + 1}
    starts = {start for start, _, _, stop in blocks or () if stop == t + 1}
    if blocks is None:
        ends = starts = aligned_positions - {-1, lengths[0]}
    is_before = (before in aligned_positions and after not in aligned_positions) or (
        blocks is not None and before in ends
    )
    is_after = (after in aligned_positions and before not in aligned_positions) or (
        blocks is not None and after in starts
    )
    if is_before or is_after:
        return MONOTONE if is_before == (step < 0) else SWAP
    has_neighbor_before = any(s <= before for s in ends)
    has_neighbor_after = any(after <= s < lengths[0] - (blocks is not None) for s in starts)
    return (
        DISCONTINUOUS_LEFT if (has_neighbor_after, has_neighbor_before) == (step < 0, step > 0) else DISCONTINUOUS_RIGHT
    )


@given(aligned_sentence_pairs(), st.sampled_from(["wbe", "phrase", "hier"]), st.integers(1, 4))
def test_compute_orientations_equals_brute_force(pair, unit, max_length):
    source = Corpus.from_sentences(pair[:1])
    target = Corpus.from_sentences(pair[1:2])
    alignment = make_alignment(pair[2:])
    corpus = JointCorpus([AlignedText.from_alignment(source, target, alignment)])
    lengths = len(pair[0]), len(pair[1])
    blocks = extract_phrases(source, target, alignment, 9 if unit == "hier" else max_length).spans.tolist()
    sides = ([(start, end) for end in range(size + 1) for start in range(end)] for size in lengths)
    spans = [(*source_span, *target_span) for source_span, target_span in product(*sides)]
    instances = PhraseInstances(np.zeros(len(spans), np.int32), np.array(spans, np.int16))
    assert compute_orientations(corpus.bitext, corpus.alignment_index, instances, unit, max_length).tolist() == [
        [
            compute_reference_orientation(pair[2], lengths, None if unit == "wbe" else blocks, span, step)
            for step in (-1, 1)
        ]
        for span in spans
    ]


def test_reordering_feature_values_equal_moses(model):
    assert_same_values_as_moses(model / "moses.ini", model / "dev.en", model / "nbest.txt")
    magnitudes = sum(
        np.abs(values["LexicalReordering4"]) for _, _, values, *_ in iter_nbest_entries(model / "nbest.txt")
    )
    assert magnitudes.all()  # every orientation of hier-mslr occurs


def iter_derivations(options, steps=(), covered=frozenset()):
    """Yield every sequence of option indexes that covers the sentence."""
    candidates = [k for k in range(len(options)) if covered.isdisjoint(range(options.starts[k], options.ends[k]))]
    if not candidates:
        yield steps
    for k in candidates:
        yield from iter_derivations(options, (*steps, k), covered | set(range(options.starts[k], options.ends[k])))


@pytest.mark.parametrize("seed", range(8))
def test_search_equals_exhaustive_enumeration(model, seed):
    rng = random.Random(seed)
    config = read_config(model / "moses.ini")
    kept_features = rng.sample(config.get_features(LEXICAL_REORDERING), 2) + config.get_features(LEXICAL_REORDERING)[
        4:5
    ] * (seed % 2)
    features = [
        feature for feature in config.features if feature.feature_type != LEXICAL_REORDERING or feature in kept_features
    ]
    features = [feature.with_arguments({"table-limit": 1}) if feature.is_table else feature for feature in features]
    weights = {feature.name: [rng.uniform(-1, 1) for _ in config.get_weights(feature)] for feature in features}
    config = replace(config, features=features, weights=weights | {"UnknownWordPenalty0": [0], "LM0": [0.1]})
    text = Corpus.from_sentences([["the", "commission", "is", "not", "the", "council"]])
    decoder = BuiltinDecoder(config, filter_text=text)
    (options,) = decoder.iter_options(text)
    derivations = list(iter_derivations(options))
    nbest_lists = decoder.build_nbest_lists(
        options, np.concatenate(derivations), compute_offsets(list(map(len, derivations))), np.zeros(1), np.empty(0)
    )
    totals = sum(values @ config.weights[name] for name, values in nbest_lists.features.items())
    best_scores = {tuple(nbest_lists.text.get_sentence(k)): totals[k] for k in np.argsort(totals)}
    actual = decoder.translate(text, SearchSettings(50_000, -1, n_best=30))
    assert actual.total_scores == pytest.approx(sorted(best_scores.values(), reverse=True)[:30], abs=1e-3)


def test_run_uses_reordering_type_for_every_system(cli, model, tmp_path):
    held_out = [model / "dev.en", model / "dev.es"]
    options = ["--tokenized", "--source-lang", "en", "--target-lang", "es", "--dev", *held_out, "--test", *held_out]
    options += ["--links", model / "links", "--systems", "rewrite-words", "--runs", 1, "--iterations", 1]
    cli(
        "run",
        *get_corpus_paths(model)[:2],
        *options,
        "--trust-input",
        "--reordering",
        REORDERING_TYPES[4],
        "-o",
        tmp_path,
    )
    for directory in ("model", "rewriting-model"):
        config = read_config(tmp_path / directory / "moses.ini")
        assert [config.get_reordering_type(feature).name for feature in config.get_features(LEXICAL_REORDERING)] == [
            REORDERING_TYPES[4]
        ]
        assert len(config.weights["LexicalReordering0"]) == 8


@pytest.mark.parametrize("name", ["hier-mslr", "msd-sideways-fe", "msd-mslr-fe", "", "msd-fe-collapseff"])
def test_recipe_rejects_unsupported_reordering_type(name):
    with pytest.raises(ValueError, match="reordering"):
        treephrase.Recipe(reordering=name)
