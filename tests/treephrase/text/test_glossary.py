"""Matching the terms of a glossary, and term accuracy."""

import random

import pytest

from moses_integration.text.corpus import Corpus
from treephrase.evaluation.terms import compute_term_accuracy
from treephrase.text.glossary import Glossary
from treephrase.text.pipeline import TextPipeline

PIPELINE = TextPipeline(("en", "es"), "lower")


def find_phrases(terms, line, raw=True):
    text = PIPELINE.preprocess([line], "text", raw).cased
    matches = Glossary(terms, terms, PIPELINE, raw).find_terms(text)
    return [
        " ".join(tokens[match.start : match.end])
        for tokens, sentence_matches in zip(text, matches, strict=True)
        for match in sentence_matches
    ]


@pytest.mark.parametrize(
    ("terms", "line", "expected"),
    [
        (["cluster"], "clusters, a subcluster or a cluster-wide cluster.", ["cluster"]),
        (["cluster"], "Cluster one. “Cluster” two: Cluster, not Cluster or CLUSTER", ["Cluster"] * 3),
        (["cluster"], "<b>Cluster</b>", ["Cluster"]),
        (["Windows"], "windows of Windows", ["Windows"]),
        (["data base"], "a database or data base", ["data base"]),
        (["primary key", "key value store"], "the primary key value store", ["key value store"]),
        (["user’s cafe\u0301"], "the user's café", ["user 's café"]),
        (["C++", "C", "e.g."], "e.g. C++ or C", ["e.g.", "C + +", "C"]),
    ],
)
def test_find_terms_matches_whole_words_longest_first(terms, line, expected):
    assert find_phrases(terms, line) == expected


def test_find_terms_ignores_case_in_tokenized_input_of_lowercased_model():
    assert find_phrases(["PostgreSQL"], "we use postgresql .", raw=False) == ["postgresql"]


def test_find_terms_equals_brute_force():
    generator = random.Random(1)
    words = ["a", "b", "ab", "ba"]  # different phrases have equal keys
    for _ in range(200):
        terms = {" ".join(generator.choices(words, k=generator.randint(1, 3))) for _ in range(6)}
        tokens = generator.choices(words, k=12)
        expected = []
        for length in (3, 2, 1):
            for start in range(len(tokens) - length + 1):
                is_free = all(end <= start or start + length <= other for other, end in expected)
                if is_free and " ".join(tokens[start : start + length]) in terms:
                    expected.append((start, start + length))
        [matches] = Glossary(list(terms), list(terms)).find_terms(Corpus.from_sentences([tokens]))
        assert [match[:2] for match in matches] == sorted(expected)


def test_term_accuracy_counts_each_occurrence_as_whole_words():
    glossary = Glossary(["table", "table", "key"], ["tabla", "tablas", "llave"])
    terms = glossary.find_terms(Corpus.from_sentences([["table", "table", "table"], ["key"]]))
    assert compute_term_accuracy(terms, ["Tabla, tablas y tablado", "llaves"]) == 50
