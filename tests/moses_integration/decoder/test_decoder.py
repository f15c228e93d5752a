"""The built-in decoder's scores and search, against Moses' output and an exhaustive search."""

import gzip
import math
import random
import re
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import FeatureFunction, build_default_config, read_config
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.settings import SearchSettings
from moses_integration.decoder.translation_options import OptionCollector
from moses_integration.lm.kenlm_binary import load_kenlm
from moses_integration.runtime.io import read_lines
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import unescape
from tests.helpers import make_corpus, parse_floats


def iter_nbest_entries(path):
    for line in read_lines(path):
        sentence_id, text, features, total, *segments = line.split(" ||| ")
        values = {name: parse_floats(field) for name, field in re.findall(r"(\w+)=([-+\d. e]+)", features)}
        yield int(sentence_id), unescape(text).split(), values, float(total), segments


def test_feature_values_match_moses_nbest_list(moses_1k):
    assert_same_values_as_moses(moses_1k / "moses.ini", moses_1k / "input.en", moses_1k / "nbest.txt")


def assert_same_values_as_moses(config_path, source_path, nbest_path):
    source = Corpus.read(source_path)
    config = read_config(config_path)
    unlimited_features = [
        line.with_arguments({"table-limit": 0}) if line.is_table else line for line in config.features
    ]
    decoder = BuiltinDecoder(replace(config, features=unlimited_features))
    options = OptionCollector(decoder.model, config.weights).collect_options(source)
    targets = list(map(tuple, options.targets))
    keys = zip(
        *(array.tolist() for array in (options.sentences, options.starts, options.ends, options.pair_indices)),
        strict=True,
    )
    option_by_key = {(*span, targets[pair]): option for option, (*span, pair) in enumerate(keys)}
    entries = list(iter_nbest_entries(nbest_path))
    option_indices = []
    lengths = []
    for sentence_id, words, _, _, (segments,) in entries:
        for segment in segments.split():
            (source_start, source_end), (target_start, target_end) = (
                (int(span.split("-")[0]), int(span.split("-")[-1]) + 1) for span in segment.split("=")
            )
            option_indices.append(
                option_by_key[sentence_id, source_start, source_end, tuple(words[target_start:target_end])]
            )
        lengths.append(len(segments.split()))
    lists = decoder.build_nbest_lists(
        options, np.array(option_indices), compute_offsets(lengths), np.array([0]), np.empty(0)
    )
    assert list(lists.text) == [entry[1] for entry in entries]
    assert list(lists.features) == list(entries[0][2])
    for name, values in lists.features.items():
        np.testing.assert_allclose(values, [entry[2][name] for entry in entries], atol=1e-3, rtol=0)


def test_unpruned_search_matches_moses_best_scores(moses_1k):
    decoder = BuiltinDecoder(read_config(moses_1k / "moses.ini"))
    lists = decoder.translate(Corpus.read(moses_1k / "short.en"), SearchSettings(pop_limit=1_000_000), threads=2)
    expected = [entry[3] for entry in iter_nbest_entries(moses_1k / "short.best.txt")]
    np.testing.assert_allclose(lists.total_scores, expected, atol=1e-3, rtol=0)


def write_random_model(rng, write, lm_count=1):
    def draw_phrase(words):
        return " ".join(rng.choices(words, k=rng.randint(1, 2)))

    def draw_scores(count):
        return [round(rng.uniform(0.05, 1), 3) for _ in range(count)]

    def write_table(name, entries):
        return write(
            name,
            [f"{source} ||| {target} ||| {' '.join(map(str, values))}" for (source, target), values in entries.items()],
        )

    tables = [{(draw_phrase("abc"), draw_phrase("xyz")): draw_scores(4) for _ in range(5)} for _ in range(2)]
    reordering = {pair: draw_scores(6) for pair in [*tables[0], *tables[1], ("c", "c")][1:]}
    lms = [write(f"lm{k}", "") for k in range(lm_count)]
    for k, lm in enumerate(lms):
        treephrase.train_lm(
            write("text", [f"{draw_phrase('xyz')} {draw_phrase('xy')}" for _ in range(9)]), lm, order=3 - k % 2
        )
    config = build_default_config(
        [write_table("t0", tables[0]), write_table("t1", tables[1])], 4, write_table("r", reordering), None
    )
    lines = [FeatureFunction("KENLM", f"LM{k}", {"path": str(lm)}) for k, lm in enumerate(lms)]
    config = replace(config, features=[*config.features, *lines])
    weights = {line.name: [rng.uniform(-0.3, 1) for _ in config.get_weights(line)] for line in config.features}
    return config.with_weights(weights), tables, reordering, list(map(load_kenlm, lms))


class PositionScorer:
    """An `OptionScorer` whose values depend on the source position of an option."""

    name = "Position"
    candidate_count = 30
    shortlist_weights = MappingProxyType({})

    @staticmethod
    def compute_values(start, end, target):
        return [math.sin(3 * start + end + ord(target[0][0])), start * len(target)]

    def score_options(self, options):
        targets = options.targets.select(options.pair_indices)
        return np.array(list(map(self.compute_values, options.starts, options.ends, targets, strict=True)))


def search_exhaustively(words, limit, scorer_weights, config, tables, reordering, lms):
    """Enumerate all derivations, and return the best score of each translation."""
    weights = config.weights
    best_scores = {}

    def list_options(source):
        options = [
            (target, np.dot(weights[f"TranslationModel{k}"], np.log(scores)))
            for k, table in enumerate(tables)
            for (entry_source, target), scores in table.items()
            if entry_source == source
        ]
        return options or [(source, -100 * weights["UnknownWordPenalty0"][0])] * (" " not in source)

    def extend_hypothesis(uncovered, last_start, last_end, forward_scores, text, score):
        if not uncovered:
            total = score + math.log(10) * sum(
                weights[f"LM{k}"][0] * lm.score(" ".join(text)) for k, lm in enumerate(lms)
            )
            best_scores[" ".join(text)] = max(total, best_scores.get(" ".join(text), -math.inf))
        for start, end in ((start, start + size) for start in uncovered for size in (1, 2)):
            if (
                end - 1 in uncovered
                and abs(start - last_end) <= limit
                and (start == min(uncovered) or end - min(uncovered) <= limit)
            ):
                orientation = 0 if start == last_end else 1 if end == last_start else 2
                source = " ".join(words[start:end])
                for target, step_score in list_options(source):
                    reordering_scores = (
                        np.log(reordering.get((source, target), [1] * 6)) * weights["LexicalReordering0"]
                    )
                    step_score += (
                        reordering_scores[orientation]
                        + forward_scores[orientation]
                        - weights["Distortion0"][0] * abs(start - last_end)
                    )
                    step_score += weights["PhrasePenalty0"][0] - weights["WordPenalty0"][0] * len(target.split())
                    step_score += np.dot(scorer_weights, PositionScorer.compute_values(start, end, target.split()))
                    extend_hypothesis(
                        uncovered - set(range(start, end)),
                        start,
                        end,
                        reordering_scores[3:],
                        [*text, target],
                        score + step_score,
                    )

    extend_hypothesis(set(range(len(words))), 0, 0, [0, 0, 0], [], 0.0)
    return best_scores


@pytest.mark.parametrize("seed", range(25))
def test_n_best_lists_equal_exhaustive_search(write, seed):
    rng = random.Random(seed)
    model = write_random_model(rng, write, lm_count=seed % 4)
    words = rng.choices("abc", k=rng.randint(1, 5))
    limit = rng.choice([0, 2, 3, 6])
    text = Corpus.from_sentences([words])
    scorers = [PositionScorer()] if seed % 3 else []
    scorer_weights = [0.7, -0.2] if scorers else [0, 0]
    lists = BuiltinDecoder(model[0], filter_text=text if seed % 5 else None).translate(
        text, SearchSettings(50_000, limit, 200), weights={PositionScorer.name: scorer_weights}, scorers=scorers
    )
    expected = search_exhaustively(words, limit, scorer_weights, *model)
    assert len(lists.total_scores) >= min(5, len(expected))
    assert lists.total_scores == pytest.approx([expected[" ".join(text)] for text in lists.text], abs=1e-3)
    assert lists.total_scores == pytest.approx(
        sorted(expected.values(), reverse=True)[: len(lists.total_scores)], abs=1e-3
    )

    weights = {**model[0].weights, PositionScorer.name: scorer_weights}
    weighted_sums = sum(values @ weights[name] for name, values in lists.features.items())
    for hypothesis, target in enumerate(lists.text):
        phrases = lists.get_trace(hypothesis)
        assert [word for phrase in phrases for word in phrase.words] == target
        assert sorted(k for phrase in phrases for k in range(phrase.start, phrase.end)) == list(range(len(words)))
        unknown_penalty = -100 * weights["UnknownWordPenalty0"][0] * sum(word in "abc" for word in target)
        assert lists.total_scores[hypothesis] == pytest.approx(weighted_sums[hypothesis] + unknown_penalty, abs=1e-3)


@pytest.mark.parametrize("pop_limit", [1, 3, 50])
@pytest.mark.parametrize("distortion_limit", [6, -1])
def test_search_completes_for_any_length_and_pop_limit(write, pop_limit, distortion_limit):
    rng = random.Random(1)
    config = write_random_model(rng, write)[0].with_weights({"UnknownWordPenalty0": [0.0]})
    text = Corpus.from_sentences([[], [*rng.choices("abc", k=300), "?"], ["?"]])
    lists = BuiltinDecoder(config).translate(text, SearchSettings(pop_limit, distortion_limit), threads=2)
    assert [sentence.count("?") for sentence in lists.get_best_text()] == [0, 1, 1]
    totals = sum(values @ config.weights[name] for name, values in lists.features.items())
    assert lists.total_scores == pytest.approx(totals, rel=1e-4)


def test_table_limit_keeps_best_options(write):
    table = write("table", [f"a ||| x{k} ||| {k / 100} 1 1 1" for k in range(1, 31)])
    decoder = BuiltinDecoder(build_default_config([table], 4, None, None))

    def get_kept_entries(**options):
        return [
            int(word[1:]) for (word,) in decoder.translate(make_corpus("a"), SearchSettings(n_best=50), **options).text
        ]

    assert get_kept_entries() == list(range(30, 10, -1))
    assert get_kept_entries(weights={"TranslationModel0": [-1, 0, 0, 0]}) == list(range(1, 21))

    class ReverseScorer:
        name = "Reverse"
        candidate_count = 25
        shortlist_weights = MappingProxyType({})

        def score_options(self, options):
            return -options.get_feature_values("TranslationModel0")[:, :1]

    assert get_kept_entries(weights={"Reverse": [9]}, scorers=[ReverseScorer()]) == list(range(6, 26))
    ReverseScorer.shortlist_weights = {"TranslationModel0": [-1, 0, 0, 0]}
    assert get_kept_entries(weights={"Reverse": [0]}, scorers=[ReverseScorer()]) == list(range(25, 5, -1))


MOSES_INI = """[mapping]
T 0
[feature]
WordPenalty  # no name
PhraseDictionaryMemory num-features=1 path=table
UnknownWordPenalty
[weight]
PhraseDictionaryMemory0= 1
WordPenalty0= 1
"""


def test_table_path_resolves_relative_to_config_and_without_gz_suffix(cli, write):
    write("model/table.gz", gzip.compress(b"it 's ||| c' est ||| 1\n"))
    result = cli("translate", "-f", write("model/moses.ini", MOSES_INI), text="it &apos;s\n\nit 's\n")
    assert result.stdout == "c&apos; est\n\nc&apos; est\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("WordPenalty ", "OpSequenceModel ", "line 4: the feature OpSequenceModel .*`moses`"),
        ("PhraseDictionaryMemory", "ProbingPT", "line 5: ProbingPT is a binarised table.*`moses`"),
        ("path=table", "path=table output-factor=0,1", "line 5: .*factored"),
        ("path=table", "path=gone", "line 5: .*missing: 'gone'"),
        ("Memory0= 1", "Memory0= 1 2", "line 5: .*1 scores but 2 weights"),
        ("Memory0= 1", "Memory0= one", "line 8: expected a name and its weights"),
        ("[mapping]", "[search-algorithm]\n3\n[mapping]", "hierarchical"),
        ("[mapping]", "[ttable-file]", "line 2: .*old-style"),
        ("num-features=1 path=table", "num-features=1 path=other", "other, line 2: expected 1 scores"),
    ],
)
def test_invalid_config_error_names_cause(write, old, new, message):
    write("table", ["a ||| x ||| 1"])
    write("other", ["a ||| x ||| 1", "a ||| y ||| 1 1"])
    with pytest.raises(ValueError, match=message):
        BuiltinDecoder(read_config(write("moses.ini", MOSES_INI.replace(old, new))))
