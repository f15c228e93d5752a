import json
import math
import re
from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.text.corpus import Corpus
from treephrase.evaluation.overlap import NgramOverlap

SENTENCES = st.lists(st.sampled_from("abc"), max_size=7)


def find_ngram_starts(words, ngram):
    return [k for k in range(len(words) - len(ngram) + 1) if words[k : k + len(ngram)] == ngram]


def count_ngrams(words, order):
    return Counter(tuple(words[k : k + order]) for k in range(len(words) - order + 1))


def align_word_naively(reference, output, position):
    for context_size in range(len(output)):
        for start, end in ((position - context_size, position + 1), (position, position + context_size + 1)):
            if start >= 0 and end <= len(output):
                starts = find_ngram_starts(reference, output[start:end])
                if len(starts) == len(find_ngram_starts(output, output[start:end])) == 1:
                    return [starts[0] + position - start]
    return []


def compute_ribes_naively(reference, output):
    alignment = [position for k in range(len(output)) for position in align_word_naively(reference, output, k)]
    is_concordant = [first < second for first, second in combinations(alignment, 2)]
    if not is_concordant:
        return 0
    brevity = min(1, math.exp(1 - len(reference) / len(output)))
    return 100 * sum(is_concordant) / len(is_concordant) * (len(alignment) / len(output)) ** 0.25 * brevity**0.1


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_ngram_overlap_matches_brute_force(pairs):
    corpus = Corpus.from_sentences([*(reference for reference, _ in pairs), *(output for _, output in pairs)])
    overlap = NgramOverlap.from_corpora(corpus[: len(pairs)], corpus[len(pairs) :])
    matches = [
        [(count_ngrams(reference, n) & count_ngrams(output, n)).total() for n in (1, 2, 3, 4)]
        for reference, output in pairs
    ]
    assert overlap.compute_bleu_statistics()[:, 2:6].tolist() == matches
    assert overlap.compute_ribes() == pytest.approx(sum(compute_ribes_naively(*pair) for pair in pairs) / len(pairs))
    assert overlap.max_match_lengths.tolist() == [
        sum(bool(find_ngram_starts(output, reference[start:end])) for end in range(start + 1, len(reference) + 1))
        for reference, output in pairs
        for start in range(len(reference))
    ]


def test_analysis_statistics_on_toy_corpus(write):
    reference = write("ref", ["We support the new report.", "The vote ends."])
    bad = write("bad", ["We support the report new.", "The ballot ends."])
    train = write("train", ["The vote, the vote, the report."])
    systems = {"bad": bad, "mixed": [reference, bad]}
    results = treephrase.evaluate(reference, systems, lang="en", raw=True, lowercase=True, analysis=True, train=train)
    baseline, mixed = results["analysis"]["systems"]
    assert baseline["precisions"] == pytest.approx({"1": 90, "2": 100 * 3 / 8, "3": 100 / 6, "4": 0})
    assert baseline["length_ratio"] == 1
    assert baseline["f1_by_frequency"] == pytest.approx({"0": 100 * 8 / 9, "1": 100, "2": 0, "3": 100})
    assert results["analysis"]["sizes"]["f1_by_frequency"] == {"0": 4, "1": 3, "2": 1, "3": 2}
    assert (baseline["f1_by_tag"]["NN"], baseline["f1_by_tag"]["DT"]) == (50, 100)
    assert baseline["recall_by_label"] == {"S": 0, "NP": 0, "VP": 0}
    assert baseline["gained"] == baseline["lost"] == baseline["changes"] == mixed["lost"] == []

    assert mixed["recall_by_label"]["NP"] == 50
    assert mixed["ribes"] == pytest.approx((100 + baseline["ribes"]) / 2)
    assert mixed["bleu_by_length"]["0-9"] == pytest.approx(results["systems"][1]["bleu"])
    assert {(change["baseline"], change["system"]) for change in mixed["gained"]} == {(0, 0.5)}
    assert [(change["line"], change["baseline"]) for change in mixed["changes"][:1]] == [(2, "The ballot ends.")]


def test_analysis_matches_compare_mt(cli, shared):
    files = [shared / "reference" / "metrics" / f"{name}.es.xz" for name in ("ref", "base")]
    options = "--lang", "es", "--parser", "none", "--metrics", "bleu", "--resamples", 1, "--json"
    (system,) = json.loads(cli("evaluate", *files, *options).stdout)["analysis"]["systems"]
    # From compare-mt 0.2.10.
    assert [system["ribes"], system["length_ratio"]] == pytest.approx([82.73892, 0.99155], abs=1e-4)
    assert list(system["bleu_by_length"].values())[:4] == pytest.approx(
        [25.37924, 30.91802, 33.00713, 35.66286], abs=1e-4
    )
    assert system["f1_by_tag"] == system["recall_by_label"] == system["f1_by_frequency"] == {}


def test_analysis_handles_empty_output_and_unspaced_script(write):
    reference = write("ref", ["我们支持", ""])
    empty = write("empty", ["", ""])
    analysis = treephrase.evaluate(
        reference, [empty, reference], lang="zh", raw=True, analysis=True, train=write("train", ["我们我们"])
    )["analysis"]
    assert analysis["sizes"]["f1_by_frequency"] == {"0": 2, "2": 2}
    assert [system["ribes"] for system in analysis["systems"]] == [0, 50]


def test_training_text_requires_analysis_and_matching_language(cli, sample):
    arguments = "evaluate", sample[1], sample[1], "--lang", "es", "--raw", "--train", sample[0]
    assert re.search("--train .* only to the error analysis.* JSON and HTML", cli(*arguments, status=1).stderr)
    assert "sample.en" in cli(*arguments, "--json", status=1).stderr
