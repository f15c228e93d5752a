"""Selecting the sentences that a teacher translates."""

from dataclasses import replace
from itertools import islice

import pytest

from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import read_tree_batch
from treephrase.errors import ValidationError
from treephrase.progress import SILENT
from treephrase.text.pipeline import TextPipeline
from treephrase.training import teacher_input
from treephrase.training.distill import DistillationSettings
from treephrase.training.teacher_input import SelectionCounts, SentenceSelector, iter_substituted_sentences

TRAINING = ["the council adopts the report .", "we do not reject the new budget today , and we vote ."]
HELD_OUT = ["we reject the report today .", "we vote today , and we reject . the council adopts the budget today ."]
TREES = b"""(S (NP (D the) (N council)) (VP (V adopts) (NP (D the) (N report))) (P .))
(S (NP (N we)) (VP (V reject) (NP (D the) (A new) (N budget))) (P .))
"""


def create_corpus(lines):
    return Corpus.from_sentences(line.split() for line in lines)


def create_selector(limit=100, seed=1, held_out=HELD_OUT):
    pipeline = TextPipeline(("en", "es"), "lower")
    settings = DistillationSettings(substitution_rate=0.5)
    return SentenceSelector(create_corpus(TRAINING), [create_corpus(held_out)], pipeline, limit, seed, settings)


def list_lines(corpus):
    return [" ".join(words) for words in corpus]


def test_select_from_files_drops_and_counts_each_type_of_line(write):
    lines = [
        "We reject the budget today.",
        "we reject the budget today!",
        "“We REJECT the report, today”",
        "We vote today, and we reject. The council adopts the budget today.",
        "The Council adopts the report.",
        "",
        "We vote.",
        "we " * 3000,
        "Der Rat nimmt den Bericht an.",
    ]
    selection = create_selector().select_from_files([write("text", "\n".join(lines))], False, SILENT)
    assert selection.counts == SelectionCounts(selected=1, held_out=3, length=3, unknown=1, in_training=1, repeated=1)
    assert list_lines(selection.tokens)[0].startswith("we reject the budget today ")


def test_select_from_files_splits_a_line_and_drops_its_held_out_sentence(write):
    path = write("text", "We reject the report today. The Council adopts the new budget.\n")
    selection = create_selector().select_from_files([path], False, SILENT)
    assert list_lines(selection.cased) == ["The Council adopts the new budget ."]
    assert list_lines(selection.tokens) == ["the council adopts the new budget ."]


def test_select_from_files_samples_all_files_up_to_the_limit(write):
    files = [write(name, "".join(f"we reject the {name} {k} .\n" for k in range(200))) for name in ("report", "budget")]
    first, repeated, other = (
        list_lines(create_selector(20, seed).select_from_files(files, True, SILENT).tokens) for seed in (1, 1, 2)
    )
    assert len(set(first)) == 20
    assert {line.split()[3] for line in first} == {"report", "budget"}
    assert first == repeated != other


def test_select_from_files_reads_again_if_most_lines_are_dropped(write, monkeypatch):
    monkeypatch.setattr(teacher_input, "_BLOCK_LINES", 4)
    path = write("text", "\n" * 300 + "".join(f"we reject the report {k} .\n" for k in range(5)))
    assert create_selector(6).select_from_files([path], True, SILENT).counts == SelectionCounts(selected=5, length=300)


def test_select_from_files_tokenizes_raw_text_for_a_tokenized_corpus(write):
    path = write("text", "".join(f"We reject report {k}, and we vote.\n" for k in range(50)))
    assert "we reject report 7 , and we vote ." in list_lines(
        create_selector().select_from_files([path], True, SILENT).tokens
    )


def test_select_from_files_ignores_bom_and_crlf(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("\ufeffWe reject the budget today.\r\n".encode())
    selection = create_selector().select_from_files([path], False, SILENT)
    assert list_lines(selection.tokens) == ["we reject the budget today ."]


def test_select_from_files_rejects_text_without_a_usable_sentence(write):
    with pytest.raises(ValidationError, match=r"text has no sentence .* dropped 1 \(a training sentence: 1\)"):
        create_selector().select_from_files([write("text", TRAINING[0])], True, SILENT)


def test_iter_substituted_sentences_matches_label_and_parent_label():
    settings = replace(DistillationSettings(), substitution_rate=1.0)
    sentences = islice(iter_substituted_sentences(read_tree_batch(TREES), settings, seed=1), 500)
    assert {" ".join(words) for words in sentences} == {
        f"{subject} {verb} {direct_object} ."
        for subject in ("the council", "we")
        for verb in ("adopts", "reject")
        for direct_object in ("the report", "the new budget")
    }


def test_select_from_trees_drops_held_out_sentences_and_terminates():
    selection = create_selector(held_out=["We adopts the report!"]).select_from_trees(read_tree_batch(TREES), SILENT)
    assert selection.counts.held_out > 0
    assert len(selection.tokens) == 6  # the 8 combinations, except a training sentence and the held-out one
    assert "we adopts the report ." not in list_lines(selection.tokens)
