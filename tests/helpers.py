"""Helpers that test modules share: input builders, result readers, assertions and Hypothesis strategies."""

import json
import re
import resource
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import treephrase
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from parser.trees.tree import Tree
from treephrase.defaults import Side

DOCS = Path(__file__).parents[1] / "docs"
PROGRAM = Path(sys.executable).with_name("treephrase")
PHRASE_TABLE = "phrase-table.gz"
REORDERING_TABLE = "reordering-table.wbe-msd-bidirectional-fe.gz"

# Inputs for the neural parser.
TINY_ARCHITECTURE = {
    "embedding_size": 16,
    "encoder_size": 16,
    "context_size": 32,
    "decoder_size": 24,
    "output_size": 32,
}
FAST_TRAINING_OPTIONS = {
    **TINY_ARCHITECTURE,
    "dropout": 0.0,
    "batch_sentences": 6,
    "optimizer": "adamw",
    "learning_rate": 0.02,
    "min_count": 1,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
TOY_TREES = """\
(ROOT (S (NP (N we)) (VP (V see) (NP (D the) (N vote))) (. .)))
(ROOT (S (NP (D the) (N vote)) (VP (V ends))))
(ROOT (S (VP (V see) (NP (N us)) (PP (P at) (NP (D the) (N vote))))))
"""


def make_corpus(*lines):
    """Return a `Corpus` of `lines`, split at white space."""
    return Corpus.from_sentences(line.split() for line in lines)


def make_alignment(sentences):
    """Return a `WordAlignment` from one collection of (source index, target index) points for each sentence."""
    rows = [(index, *point) for index, points in enumerate(sentences) for point in points]
    rows = np.array(rows, np.int64).reshape(-1, 3)
    return WordAlignment.from_points(rows[:, 0], rows[:, 1:], len(sentences))


def ignore(_):
    """Do nothing, as a callback."""


class RecordingProgress(treephrase.Progress):
    """Collects the arguments of `note` in `messages`."""

    def __init__(self):
        self.messages = []

    def note(self, message):
        self.messages.append(message)


def run_and_get_executed_stages(experiment, output_directory):
    """Run `experiment`, and return the names of the stages that were not up to date."""
    progress = RecordingProgress()
    results = treephrase.run(experiment, output_directory, progress=progress)
    return {stage for stage in results["seconds"] if f"{stage}: up to date" not in progress.messages}


def run_program(*arguments, expected_exit_code=0, limits=None, **options):
    """Run the command line in a subprocess. `limits` maps names such as RLIMIT_FSIZE to resource limits."""

    def set_limits():
        for name, value in (limits or {}).items():
            resource.setrlimit(getattr(resource, name), (value, value))

    process = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, preexec_fn=set_limits, **options)
    assert process.returncode == expected_exit_code, process.stderr.decode()
    return process


def read_results(output_directory):
    """Return the parsed results.json of an experiment."""
    return json.loads((output_directory / "results.json").read_text("utf-8"))


def read_without_segmentation(path):
    """Return the translations in `path` without their source spans, such as ``|0-2|``."""
    return [re.sub(r" \|\S+\|", "", line) for line in read_lines(path)]


def parse_floats(text):
    return [float(token) for token in text.split()]


def parse_table(lines):
    """Return the entries of a phrase or reordering table as {(source, target): [scores, *other fields]}."""
    entries = [[field.strip(" ") for field in line.split("|||")] for line in lines]
    table = {(source, target): [parse_floats(scores), *fields] for source, target, scores, *fields in entries}
    assert len(table) == len(entries)
    return table


def read_table(path):
    return parse_table(read_lines(path))


def assert_same_entries(lines, expected_lines, tolerance=1e-5):
    """Assert equal phrase pairs, order, alignments and counts, and scores within a relative `tolerance`."""
    actual = parse_table(lines)
    expected = parse_table(expected_lines)
    assert list(actual) == list(expected)
    assert [entry[1:] for entry in actual.values()] == [entry[1:] for entry in expected.values()]
    np.testing.assert_allclose(
        [entry[0] for entry in actual.values()], [entry[0] for entry in expected.values()], rtol=tolerance
    )


def assert_sums_to_one(table):
    """Assert that p(f|e) sums to 1 for each target phrase, and p(e|f) for each source phrase."""
    for side, score_index in ((Side.TARGET, 0), (Side.SOURCE, 2)):
        sums = {}
        for phrase_pair, entry in table.items():
            sums[phrase_pair[side]] = sums.get(phrase_pair[side], 0) + entry[0][score_index]
        assert np.array(list(sums.values())) == pytest.approx(1, abs=1e-5)


@st.composite
def aligned_sentence_pairs(draw, words=("a", "b", "é", "a!", "&", "NULL", "|", "~")):
    """Draw (source words, target words, alignment points). The default words sort before and after ``|||``."""
    source, target = (draw(st.lists(st.sampled_from(words), min_size=1, max_size=6)) for _ in range(2))
    points = st.tuples(st.integers(0, len(source) - 1), st.integers(0, len(target) - 1))
    return source, target, draw(st.sets(points, max_size=7))


@st.composite
def trees(draw, words=("a", "b", "c"), max_words=8):
    """Draw a tree under ROOT, with unary chains and any number of children per node."""
    leaves = draw(st.lists(st.sampled_from(words), min_size=1, max_size=max_words))
    spans = [("ROOT", 0, len(leaves))]

    def add_subtree(start, end):
        spans.extend((label, start, end) for label in draw(st.lists(st.sampled_from("SNV"), max_size=2)))
        if end - start > 1:
            split_points = sorted(draw(st.sets(st.integers(start + 1, end - 1), min_size=1)))
            for child_start, child_end in zip([start, *split_points], [*split_points, end], strict=True):
                add_subtree(child_start, child_end)

    add_subtree(0, len(leaves))
    return Tree(leaves, ["T"] * len(leaves), spans)


def format_conllu_sentence(*rows):
    """Return a CoNLL-U sentence from `rows` of ID, FORM, UPOS, HEAD, DEPREL and MISC. Missing fields become ``_``."""
    padded_rows = ([*row.split(" "), *"____"][:6] for row in rows)
    return "".join("{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t{}\n".format(*row) for row in padded_rows) + "\n"


def read_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


def read_architecture_example(name):
    """Return the Python block of docs/architecture.md that contains `name`."""
    (example,) = (block for block in read_code_blocks(DOCS / "architecture.md", "python") if name in block)
    return example


def extract_release(release, directory):
    """Extract the files of `release` into `directory`, which is not where they were written."""
    with tarfile.open(Path(__file__).parent / "fixtures" / f"release-{release}.tar.xz") as archive:
        archive.extractall(directory)
    return directory
