"""The files that `build_table` and `augment` write besides the tables, and their input validation."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import read_tree_batch
from tests.helpers import PHRASE_TABLE, RecordingProgress, make_corpus
from treephrase.systems import Recipe
from treephrase.treebank.compatibility import extract_leaves, match_vocabulary
from treephrase.treebank.formats import iter_trees

MODEL_FILE = "context.safetensors"
CONTEXT_RECIPE = Recipe(treebank_pairs="none", context="words", context_epochs=1)
SINGLE_THREAD_OPTIONS = {"device": "cpu", "threads": 1}
TREES = ["(S (NP (JJ new) (NNS laws)) (VBP pass))", "(S (NP (JJ old) (NNS laws)) (VBP end))"] * 3


@pytest.fixture
def corpus_files(write):
    source = write("en", ["new laws pass", "old laws end"] * 3)
    target = write("es", ["leyes nuevas pasan", "leyes viejas acaban"] * 3)
    return source, target, write("links", ["0-1 1-0 2-2"] * 6)


@pytest.fixture
def original_ini(corpus_files, tmp_path):
    treephrase.build_table(*corpus_files, tmp_path / "original", threads=1)
    return tmp_path / "original" / "moses.ini"


def list_context_model_files(directory):
    config = read_config(directory / "moses.ini")
    return [config.get_file(feature) for feature in config.get_features("ContextColumns")]


def test_preordering_from_source_trees_equals_treebank(corpus_files, write, tmp_path):
    trees = write("en.mrg", TREES)
    treephrase.align_trees(
        trees, corpus_files[1], tmp_path / "treebank", links=corpus_files[2], unparsed="target", threads=1
    )
    options = {"system": "rewrite", "source_parser": "en", "threads": 1}
    treephrase.build_table(*corpus_files, tmp_path / "a", source_trees=trees, **options)
    treephrase.build_table(*corpus_files, tmp_path / "b", treebank=tmp_path / "treebank", **options)
    for name in (PHRASE_TABLE, "rewriter.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert any(line.startswith("laws new ||| leyes nuevas |||") for line in read_lines(tmp_path / "a" / PHRASE_TABLE))


@pytest.mark.parametrize(
    ("trees", "system", "message"),
    [
        (None, "rewrite", "specify `source_trees`"),
        (TREES, "baseline", "requires a system that pre-orders"),
        (TREES[:5], "rewrite", "has 6 sentences but .* has 5"),
        (TREES * 2, "rewrite", "has 6 sentences but .* has 12"),
        ([*TREES[:5], TREES[0]], "rewrite", "line 6: the leaves are not"),
    ],
)
def test_build_table_rejects_mismatched_source_trees(corpus_files, write, tmp_path, trees, system, message):
    with pytest.raises(ValueError, match=message):
        file = trees and write("en.mrg", trees)
        treephrase.build_table(*corpus_files, tmp_path / "out", system=system, source_trees=file, source_parser="en")


@pytest.mark.parametrize("block_bytes", [1, 20, 10**6])
@pytest.mark.parametrize(
    "text",
    ["(S (A a) (B b))\n\n(())\n(S (C c))\n", "(S\n  (A a)\n  (B b))\n\n(S (C c))\n\n(S\n (D d))\n\n(S (E e))\n\n"],
)
def test_iter_trees_is_independent_of_block_size(write, monkeypatch, block_bytes, text):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", block_bytes)
    expected = list(read_tree_batch(text.encode()))
    corpus = Corpus.from_sentences(tree.words for tree in expected)
    assert [tree for batch in iter_trees(write("trees", text), corpus) for tree in batch] == expected


def test_iter_trees_reports_line_number_in_later_block(write, monkeypatch):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", 1)
    with pytest.raises(ValueError, match="line 3: a bracket"):
        list(iter_trees(write("trees", ["(A a)", "(B b)", "(S (C c)", "(D d)"]), make_corpus("a", "b", "c", "d")))


def test_match_vocabulary_supports_language_specific_lowercasing(write):
    lowercased = make_corpus("ışık izmir t-athair")
    (batch,) = iter_trees(write("trees", ["(S (N Işık) (N İzmir) (N tAthair))"]), lowercased)
    assert list(match_vocabulary(extract_leaves(batch), lowercased.count_words())) == list(lowercased)


def test_build_table_writes_and_removes_context_model(corpus_files, tmp_path):
    progress = RecordingProgress()
    treephrase.build_table(
        *corpus_files, tmp_path / "out", system=CONTEXT_RECIPE, progress=progress, **SINGLE_THREAD_OPTIONS
    )
    assert "default weights" in progress.messages[-1]
    assert list_context_model_files(tmp_path / "out") == [tmp_path / "out" / MODEL_FILE]
    treephrase.build_table(*corpus_files, tmp_path / "out", threads=1)
    assert not (tmp_path / "out" / MODEL_FILE).exists()


@pytest.mark.parametrize("has_alignment", [True, False])
def test_augment_with_context_model_reuses_existing_tables(corpus_files, original_ini, tmp_path, has_alignment):
    output_directory = tmp_path / "out"
    alignment = corpus_files[2] if has_alignment else None
    statistics = treephrase.augment(
        original_ini,
        output_directory,
        corpus=corpus_files[:2],
        links=alignment,
        system=CONTEXT_RECIPE,
        **SINGLE_THREAD_OPTIONS,
    )
    assert read_config(output_directory / "moses.ini").list_files() == [
        *read_config(original_ini).list_files(),
        output_directory / MODEL_FILE,
    ]
    assert not (output_directory / PHRASE_TABLE).exists()
    assert statistics.rows == len(read_lines(original_ini.with_name(PHRASE_TABLE)))


def test_augment_with_context_model_writes_tables_if_entries_change(corpus_files, original_ini, tmp_path):
    output_directory = tmp_path / "out"
    system = replace(CONTEXT_RECIPE, smoothing="good-turing")
    treephrase.augment(
        original_ini,
        output_directory,
        corpus=corpus_files[:2],
        links=corpus_files[2],
        system=system,
        **SINGLE_THREAD_OPTIONS,
    )
    assert {file.parent for file in read_config(output_directory / "moses.ini").list_files()} == {output_directory}
    assert list_context_model_files(output_directory) == [output_directory / MODEL_FILE]


def test_augment_rejects_missing_unused_or_swapped_corpus(corpus_files, original_ini, tmp_path):
    for files, system, message in [
        (None, CONTEXT_RECIPE, "specify it with `corpus`"),
        (corpus_files[:2], "baseline", "this system has none"),
        (corpus_files[1::-1], CONTEXT_RECIPE, "sides are swapped"),
    ]:
        with pytest.raises(ValueError, match=message):
            treephrase.augment(original_ini, tmp_path / "out", corpus=files, system=system, **SINGLE_THREAD_OPTIONS)


def test_built_and_augmented_truecased_models_translate_raw_text(sample, write, tmp_path):
    data, built, filtered = (tmp_path / name for name in ("data", "built", "filtered"))
    texts = [write(path.name, read_lines(path)[:60]) for path in sample]
    treephrase.prepare(*texts, data, source_lang="en", target_lang="es", case="true", dev_size=0, test_size=0)
    alignment = write("links", ["0-0"] * len(read_lines(data / "train.en")))
    raw = write("raw", read_lines(texts[0])[:3])
    for _ in range(2):
        treephrase.build_table(data / "train.en", data / "train.es", alignment, built, threads=1)
        treephrase.augment(built / "moses.ini", filtered, system="baseline", filter_for=data / "train.en", threads=1)
    assert read_lines(filtered / "truecase-model") == read_lines(data / "truecase-model.en")
    for model in (built, filtered):
        treephrase.translate(model / "moses.ini", raw, model / "output", raw=True, threads=1)
    assert read_lines(filtered / "output") == read_lines(built / "output") != read_lines(raw)


@pytest.mark.parametrize("is_copy", [True, False])
def test_augment_preserves_user_supplied_truecaser(original_ini, write, tmp_path, is_copy):
    write("original/truecase-model", ["new (1/1)"])
    user_file = write("out/truecase-model", ["new (1/1)" if is_copy else "New (1/1)"])
    before = user_file.read_bytes()
    with nullcontext() if is_copy else pytest.raises(ValueError, match="truecase-model already exists"):
        treephrase.augment(original_ini, tmp_path / "out", system="baseline")
    assert user_file.read_bytes() == before


def test_build_table_rejects_identical_sides_unless_trust_input(sample, write, tmp_path):
    text = write("text", [" ".join(line.lower().split()) for line in read_lines(sample[0])[:200]])
    alignment = write("links", ["0-0"] * 200)
    with pytest.raises(ValueError, match=r"trust[-_]input"):
        treephrase.build_table(text, text, alignment, tmp_path / "out")
    assert treephrase.build_table(text, text, alignment, tmp_path / "out", trust_input=True, threads=1).rows
