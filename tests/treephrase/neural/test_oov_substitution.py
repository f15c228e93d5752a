"""OOV substitution on a toy language whose nouns have two inflections, not all of which occur in training."""

from itertools import product

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.decoder.source import SourceBatch
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.neural.context.oov_substitution import OovSubstitution, learn_oov_substitution
from treephrase.translation.decoder import open_decoder

STEMS = [f"{first}{last}" for first, last in product(["bal", "dor", "fim", "gus", "hek"], ["ant", "ork", "ilm", "usp"])]
NOUNS = {stem: f"x{stem}" for stem in STEMS} | {f"{stem}en": f"x{stem}" for stem in STEMS[:10]}
INPUT_LINES = [
    "das hekuspen",
    "balantendorork das fimilm",
    "das hekusp-balant",
    "das thomasen",
    "xgusanten",
    "das quux",
]


@pytest.fixture(scope="module")
def corpus_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oov")
    nouns = [*list(NOUNS.items()) * 3, ("thomas", "thomas"), ("xgusant", "xgusanten")]
    nouns += [(f"{stem}en", f"x{stem}") for stem in STEMS[10:15]]
    files = {
        "source": [f"das {source}" for source, _ in nouns],
        "target": [f"the {target}" for _, target in nouns],
        "links": ["0-0 1-1"] * len(nouns),
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n", "utf-8")
    return [directory / name for name in files]


def build_context_model(corpus_paths, directory, **options):
    system = treephrase.recipe("context", context_epochs=1)
    treephrase.build_table(
        *corpus_paths, directory, system=system, device="cpu", threads=1, trust_input=True, **options
    )
    return directory / "moses.ini"


@pytest.fixture(scope="module")
def model(corpus_paths):
    return build_context_model(corpus_paths, corpus_paths[0].with_name("model"))


def translate_input(config, write, tmp_path):
    treephrase.translate(config, write("input", INPUT_LINES), tmp_path / "output", distortion_limit=0, trust_input=True)
    return read_lines(tmp_path / "output")


def test_substitution_translates_inflections_and_compounds_but_copies_names(model, write, tmp_path):
    assert translate_input(model, write, tmp_path) == [
        *("the xhekusp", "xbalant xdorork the xfimilm", "the xhekusp xbalant"),
        *("the thomasen", "xgusanten", "the quux"),
    ]


def test_unknown_words_argument_disables_substitution(model, write, tmp_path):
    edited_config = model.with_name("edited.ini")
    edited_config.write_text(
        model.read_text("utf-8").replace("name=Context0", "name=Context0 unknown-words=copy"), "utf-8"
    )
    assert translate_input(edited_config, write, tmp_path)[0] == "the hekuspen"
    edited_config.write_text(
        model.read_text("utf-8").replace("name=Context0", "name=Context0 unknown-words=no"), "utf-8"
    )
    with pytest.raises(ValueError, match=r"line \d+.*unknown-words"):
        translate_input(edited_config, write, tmp_path)


def test_filtered_tables_keep_entries_of_substitutes(corpus_paths, model, write, tmp_path):
    text = write("text", INPUT_LINES)
    built_config = build_context_model(corpus_paths, tmp_path / "built", filter_for=text)
    treephrase.build_table(*corpus_paths, tmp_path / "plain", trust_input=True)
    options = {"corpus": corpus_paths[:2], "links": corpus_paths[2], "filter_for": text}
    treephrase.augment(tmp_path / "plain" / "moses.ini", tmp_path / "augmented", device="cpu", threads=1, **options)
    for config in (built_config, tmp_path / "augmented" / "moses.ini"):
        assert translate_input(config, write, tmp_path) == translate_input(model, write, tmp_path)


def test_moses_export_includes_substitutes(model, write, tmp_path):
    treephrase.translate(model, write("text", INPUT_LINES[:1]), for_moses=tmp_path / "files", trust_input=True)
    decoder = open_decoder(read_config(tmp_path / "files" / "moses.ini"))
    assert list(decoder.translate(Corpus.read(tmp_path / "files" / "input")).text) == [["the", "xhekusp"]]


def test_trace_spans_refer_to_tokens_before_substitution(model):
    tokens, original = (Corpus.from_sentences([[], INPUT_LINES[1].split()[::step]]) for step in (1, -1))
    decoder = open_decoder(read_config(model).with_sections({"distortion-limit": ["0"]}), filter_text=tokens)
    for text in (tokens, SourceBatch.from_input_indices(tokens, original, np.array([2, 1, 0]))):
        _, (first, second, *rest) = decoder.translate(text).get_best_traces()
        assert (first, second) == ((["xbalant"], 0, 1), (["xdorork"], 0, 1))
        assert (rest[0].start, rest[-1].end) == (1, 3)


def test_learn_oov_substitution_returns_none_if_rarely_needed(corpus_paths):
    source = Corpus.read(corpus_paths[0])
    assert learn_oov_substitution(source)
    assert learn_oov_substitution(source + Corpus.from_sentences([["das"] * 1_000])) is None


def test_compound_split_prefers_fewest_segments_then_longest_head():
    counts = dict.fromkeys(["grund", "satz", "grundsatz", "grundsatzab", "kommen", "abkommen"], 3)
    assert OovSubstitution(counts, []).get_substitutes("grundsatzabkommen") == ("grundsatz", "abkommen")


def test_substitution_respects_max_sentence_length(model):
    compound = INPUT_LINES[1].split()[0]
    text = Corpus.from_sentences([[compound] * MAX_TRANSLATED_TOKENS, [compound]])
    prepared = open_decoder(read_config(model)).prepare_text(text)
    assert prepared.source.lengths.tolist() == [MAX_TRANSLATED_TOKENS, 2]
    assert prepared.original_positions[-3:].tolist() == [MAX_TRANSLATED_TOKENS - 1, 0, 0]
