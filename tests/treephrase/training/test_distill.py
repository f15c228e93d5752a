"""Adding a synthetic text to a table, against brute force."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.io.temp_directory import open_workspace
from treephrase.model_directory import ModelDirectory, write_config
from treephrase.progress import SILENT
from treephrase.systems import SYSTEMS
from treephrase.training import distill
from treephrase.training.build import build_config, write_tables
from treephrase.training.existing_model import ExistingModel
from treephrase.training.phrase_sources import AlignedCorpus

LENGTH = 5


def create_monotone_corpus(sentence_count, seed):
    ids = np.random.default_rng(seed).integers(6, size=(sentence_count, LENGTH))
    source, target = (Corpus.from_sentences([f"{side}{k}" for k in row] for row in ids) for side in "fe")
    points = np.tile(np.arange(LENGTH), sentence_count)[:, None].repeat(2, axis=1)
    return AlignedCorpus(
        source, target, WordAlignment.from_points(np.arange(sentence_count).repeat(LENGTH), points, sentence_count)
    )


def count_source_phrases(corpus):
    spans = [(start, end) for start in range(LENGTH) for end in range(start + 1, LENGTH + 1)]
    return Counter(" ".join(words[start:end]) for words in corpus.source for start, end in spans)


def read_source_phrases(path):
    return [line.partition(" ||| ")[0] for line in read_lines(path)]


def write_student(directory, corpus, synthetic, is_existing_model):
    recipe = SYSTEMS["distilled"]
    extended = distill.add_synthetic_text(corpus, synthetic, recipe)
    student = ModelDirectory(directory / "student", recipe)
    with open_workspace(directory, 1) as workspace:
        if not is_existing_model:
            return student, write_tables(extended, student, None, workspace, SILENT)
        baseline = ModelDirectory(directory / "baseline", SYSTEMS["baseline"])
        summary = write_tables(corpus, baseline, None, workspace, SILENT)
        write_config(baseline.path / "moses.ini", build_config(baseline, summary, None))
        model = ExistingModel.read(baseline.path / "moses.ini", {"distilled": recipe}, 1, SILENT)
        return student, model.write_tables(extended, student, None, workspace, SILENT)


@pytest.mark.parametrize("is_existing_model", [False, True])
def test_add_synthetic_text_prunes_only_synthetic_pairs(tmp_path, monkeypatch, is_existing_model):
    monkeypatch.setattr(distill, "SETTINGS", replace(distill.SETTINGS, max_growth=100))
    corpus, synthetic = create_monotone_corpus(10, seed=1), create_monotone_corpus(40, seed=2)
    synthetic_counts = count_source_phrases(synthetic)
    kept = {phrase for phrase, count in synthetic_counts.items() if count >= 2 or len(phrase.split()) <= 2}
    expected = sorted(kept | count_source_phrases(corpus).keys())
    assert synthetic_counts.keys() - set(expected)

    student, summary = write_student(tmp_path, corpus, synthetic, is_existing_model)
    assert summary.statistics.rows == len(expected)
    for table in student.tables:
        assert sorted(read_source_phrases(table)) == expected


@pytest.mark.parametrize("is_existing_model", [False, True])
def test_add_synthetic_text_bounds_table_growth(tmp_path, is_existing_model):
    corpus, synthetic = create_monotone_corpus(20, seed=1), create_monotone_corpus(600, seed=2)
    real_phrases = count_source_phrases(corpus).keys()
    student, _ = write_student(tmp_path, corpus, synthetic, is_existing_model)
    phrases = set(read_source_phrases(student.phrase_tables[0]))
    assert real_phrases < phrases
    assert len(phrases) <= 1.5 * len(real_phrases)


def test_resolve_limit_scales_with_the_corpus_up_to_a_maximum():
    limits = [distill.SETTINGS.resolve_limit(*case) for case in [(None, 45_000), (None, 2_000_000), (7, 45_000)]]
    assert limits == [225_000, 500_000, 7]
