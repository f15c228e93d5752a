"""Phrase extraction, counting and scoring, compared with Moses' output and with brute-force references."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from math import prod
from statistics import mean
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moses_integration.config.reordering_types import DEFAULT_REORDERING, parse_reordering_types
from moses_integration.phrase_table.builder import count_table
from moses_integration.phrase_table.counting import AlignedText, rank_phrases
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.format_detection import detect_table_format
from moses_integration.phrase_table.settings import COMBINATIONS, PhraseScoring
from moses_integration.phrase_table.sources import ExtractedSource, ReorderingTable, SpanSource, TableSource
from moses_integration.runtime.executor import Workers, Workspace
from moses_integration.runtime.io import read_lines
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import escape
from tests.helpers import (
    PHRASE_TABLE,
    REORDERING_TABLE,
    aligned_sentence_pairs,
    assert_same_entries,
    make_alignment,
    parse_table,
)
from treephrase.io.atomic import write_lines

REORDERING_TYPES = parse_reordering_types(DEFAULT_REORDERING)


def run_build_table(cli, moses_1k, directory, *options):
    files = (moses_1k / name for name in ("corpus.en", "corpus.es", "links.grow-diag-final"))
    cli("build-table", *files, "-o", directory, *options)


def test_baseline_tables_equal_moses(cli, moses_1k, tmp_path):
    run_build_table(cli, moses_1k, tmp_path)
    for name in (PHRASE_TABLE, REORDERING_TABLE):
        assert_same_entries(read_lines(tmp_path / name), read_lines(moses_1k / name))
    for name in ("lex.e2f", "lex.f2e"):
        assert sorted(read_lines(tmp_path / name)) == sorted(read_lines(moses_1k / name))


@pytest.mark.parametrize("smoothing", ["good-turing", "kneser-ney"])
def test_smoothed_tables_equal_moses(cli, moses_1k, tmp_path, smoothing):
    run_build_table(cli, moses_1k, tmp_path, "--smoothing", smoothing)
    assert_same_entries(
        read_lines(tmp_path / PHRASE_TABLE)[::20], read_lines(moses_1k / f"{smoothing}.every-20th-row.gz")
    )


def extract_reference_instances(pairs, max_length):
    """Yield the phrases, phrase-internal alignment and two orientations of each consistent span pair."""
    for source, target, points in pairs:
        padded = points | {(-1, -1), (len(source), len(target))}
        for a, b in combinations(range(len(source) + 1), 2):  # the source span a:b and the target span c:d
            for c, d in combinations(range(len(target) + 1), 2):
                internal = frozenset((s - a, t - c) for s, t in points if a <= s < b and c <= t < d)
                is_consistent = all((a <= s < b) == (c <= t < d) for s, t in points)
                if internal and max(b - a, d - c) <= max_length and is_consistent:
                    corners = [((a - 1, c - 1), (b, c - 1)), ((b, d), (a - 1, d))]
                    orientations = [
                        {(True, False): 0, (False, True): 1}.get((monotone in padded, swap in padded), 2)
                        for monotone, swap in corners
                    ]
                    yield (tuple(source[a:b]), tuple(target[c:d])), internal, orientations


def build_reference_tables(pairs, max_length):
    """Return the lines of the phrase table and of the reordering table of one corpus, by brute force."""
    word_counts = Counter()
    for source, target, points in pairs:
        word_counts.update((source[s], target[t]) for s, t in points)
        word_counts.update((word, None) for s, word in enumerate(source) if all(point[0] != s for point in points))
        word_counts.update((None, word) for t, word in enumerate(target) if all(point[1] != t for point in points))

    def compute_probability(pair, given_side):
        total = sum(count for other, count in word_counts.items() if other[given_side] == pair[given_side])
        return round(word_counts[pair] / total, 7)

    def group_points(points, phrase, side):
        return [sorted(point[1 - side] for point in points if point[side] == k) for k in range(len(phrase))]

    instances_by_pair = defaultdict(list)
    for pair, internal, orientations in extract_reference_instances(pairs, max_length):
        instances_by_pair[pair].append((internal, orientations))
    table = []
    reordering = []
    for pair, instances in instances_by_pair.items():
        scores = []
        totals = []
        alignment_counts = Counter(internal for internal, _ in instances)
        for side in (0, 1):
            _, aligned_positions = max(
                (count, group_points(points, pair[side], side)) for points, count in alignment_counts.items()
            )
            aligned_words = [[pair[1 - side][k] for k in positions] or [None] for positions in aligned_positions]
            weight = prod(
                mean(compute_probability((other, word) if side else (word, other), 1 - side) for other in words)
                for word, words in zip(pair[side], aligned_words, strict=True)
            )
            totals.append(
                sum(len(group) for other, group in instances_by_pair.items() if other[1 - side] == pair[1 - side])
            )
            scores += [len(instances) / totals[-1], weight]
        alignment = " ".join(f"{s}-{t}" for t, positions in enumerate(aligned_positions) for s in positions)
        prefix = "".join(f"{escape(' '.join(phrase))} ||| " for phrase in pair)
        counts = f"{totals[0]} {totals[1]} {len(instances)}"
        table.append(f"{prefix}{' '.join(map(str, scores))} ||| {alignment} ||| {counts} ||| |||")
        probabilities = [
            (sum(orientations[neighbor] == k for _, orientations in instances) + 0.5) / (len(instances) + 1.5)
            for neighbor in (0, 1)
            for k in range(3)
        ]
        reordering.append(prefix + " ".join(map(str, probabilities)))
    return sorted(table), sorted(reordering)


def create_text(pairs):
    source, target = (Corpus.from_sentences(pair[side] for pair in pairs) for side in (0, 1))
    return AlignedText.from_alignment(source, target, make_alignment([pair[2] for pair in pairs]))


def render_sources(directory, sources, scoring, partition_size, source_filter=None):
    """Return the lines of each phrase table and of the reordering table, and the statistics."""
    workspace = Workspace(Workers(1), directory)
    with mock.patch("moses_integration.runtime.executor._MAX_PARTITION_SIZE", partition_size):
        table = count_table(sources, scoring, workspace, reordering_types=REORDERING_TYPES, source_filter=source_filter)
    blocks = list(chain.from_iterable(table.render_parts()))
    texts = [
        [block.phrase_tables[index] for block in blocks if block.phrase_tables] for index in range(scoring.n_tables)
    ]
    texts.append([block.reordering_tables[0] for block in blocks if block.reordering_tables])
    return [b"".join(text).decode().splitlines() for text in texts], table.statistics


def render_corpus(tmp_path_factory, pairs, max_length, filter_text=None, partition_size=500_000, **scoring):
    sources = [ExtractedSource(create_text(pairs), max_length)]
    source_filter = filter_text and filter_text.build_phrase_index(max_length)
    return render_sources(
        tmp_path_factory.mktemp("scratch"), sources, PhraseScoring(**scoring), partition_size, source_filter
    )[0]


partition_sizes = st.sampled_from([9, 500_000])


@given(
    st.lists(aligned_sentence_pairs() | aligned_sentence_pairs(words=("a",)), min_size=1, max_size=6),
    st.integers(1, 7),
    partition_sizes,
)
def test_tables_equal_brute_force(tmp_path_factory, pairs, max_length, partition_size):
    for actual, expected in zip(
        render_corpus(tmp_path_factory, pairs, max_length, partition_size=partition_size),
        build_reference_tables(pairs, max_length),
        strict=True,
    ):
        assert_same_entries(actual, expected)


class ReferenceSource:
    """The brute-force counts, alignments and lexical weights of one phrase source."""

    def __init__(self, pairs, max_length, weight, share):
        self.weight = weight
        self.share = share
        self.entries = parse_table(build_reference_tables(pairs, max_length)[0])
        self.orientations = defaultdict(list)
        for phrases, _, orientations in extract_reference_instances(pairs, max_length):
            self.orientations[tuple(escape(" ".join(phrase)) for phrase in phrases)].append(orientations)

    def get_counts(self, pair):
        """Return the weighted c(e), c(f) and c(f,e)."""
        return self.weight * np.array(
            [
                sum(len(instances) for other, instances in self.orientations.items() if other[side] == pair[side])
                for side in (slice(1, 2), slice(0, 1), slice(0, 2))
            ]
        )


def combine_reference_tables(sources, scoring):
    """Return the lines of each phrase table and of the reordering table, by brute force."""
    groups = [sources[:1], sources[1:]] if scoring.combination == "two-tables" else [sources]
    tables = [[] for _ in groups]
    reordering = set()
    for pair in {pair for source in sources for pair in source.entries}:
        matching_sources = [source for source in sources if pair in source.entries]
        scores, alignment, *_ = matching_sources[0].entries[pair]
        prefix = f"{pair[0]} ||| {pair[1]} ||| "
        for table, group in zip(tables, groups, strict=True):
            contributors = matching_sources[:1] if scoring.combination == "fill-up" else group
            counts = sum(source.get_counts(pair) for source in contributors)
            if not counts[2] or counts[2] < scoring.min_count:
                continue
            probabilities = counts[2] / counts[:2]
            for side in (0, 1) if scoring.combination == "interpolate" else ():
                terms = [(source.share, source.get_counts(pair)) for source in sources]
                terms = [
                    (share, source_counts[2] / source_counts[side])
                    for share, source_counts in terms
                    if source_counts[side]
                ]
                probabilities[side] = sum(share * value for share, value in terms) / sum(share for share, _ in terms)
            values = [probabilities[0], scores[1], probabilities[1], scores[3]]
            if scoring.provenance:
                in_base = matching_sources[0] is sources[0]
                values += [np.e ** (not in_base), np.e ** (in_base and len(matching_sources) > 1)]
            fields = " ".join(map(str, values)), alignment, " ".join(f"{count:g}" for count in counts)
            table.append(f"{prefix}{' ||| '.join(fields)} ||| |||")
            orientation_counts = np.full((2, 3), 0.5)
            for source in matching_sources[:1] if scoring.combination == "fill-up" else matching_sources:
                for orientations in source.orientations[pair]:
                    orientation_counts[[0, 1], orientations] += source.weight
            distribution = orientation_counts / orientation_counts.sum(axis=1, keepdims=True)
            reordering.add(prefix + " ".join(map(str, distribution.ravel())))
    return [sorted(lines) for lines in (*tables, reordering)]


def generate_sentence_pairs(generator, vocabulary):
    """Return random sentence pairs, each with at least one alignment point."""
    pairs = []
    for _ in range(generator.randint(2, 4)):
        source, target = (generator.choices(vocabulary, k=generator.randint(1, 4)) for _ in range(2))
        points = {(generator.randrange(len(source)), generator.randrange(len(target))) for _ in source}
        pairs.append((source, target, points))
    return [*pairs, (vocabulary[:1], vocabulary[:1], {(0, 0)})]


def write_table_source(directory, pairs, max_length):
    for name, lines in zip(("table", "reordering"), build_reference_tables(pairs, max_length), strict=True):
        write_lines(directory / name, lines)
    reordering = [ReorderingTable(directory / "reordering", REORDERING_TYPES[0])]
    return TableSource(detect_table_format(directory / "table"), reordering)


def test_existing_table_rejects_a_weight(tmp_path):
    with pytest.raises(ValidationError, match="weight must be 1"):
        replace(write_table_source(tmp_path, [(["a"], ["b"], {(0, 0)})], 1), weight=2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("has_existing_table", [False, True])
@pytest.mark.parametrize("combination", COMBINATIONS)
def test_weighted_sources_equal_brute_force(tmp_path, combination, has_existing_table, seed):
    generator = random.Random(f"{combination} {has_existing_table} {seed}")
    vocabularies = ["a", "b"], ["b", "a", "&"], ["é", "a", "|", "a!"]
    corpora = [generate_sentence_pairs(generator, vocabulary) for vocabulary in vocabularies]
    texts = list(map(create_text, corpora))
    sources = []
    references = []
    for _ in range(generator.randint(3, 5)):
        index = generator.randrange(len(corpora))
        max_length = generator.randint(1, 3)
        weight = generator.choice([0.5, 1.0, 3.0])
        share = generator.choice([0.1, 0.5, 2.0])
        source = ExtractedSource(texts[index], max_length)
        if has_existing_table and not sources:
            source = write_table_source(tmp_path, corpora[index], max_length)
            weight = 1.0
        elif generator.random() < 0.5:
            source = SpanSource(source.text, source.get_instances())
        sources.append(replace(source, weight=weight, share=share))
        references.append(ReferenceSource(corpora[index], max_length, weight, share))
    scoring = PhraseScoring(combination=combination, provenance=seed % 2 == 1, min_count=2 if seed % 3 == 2 else 0)
    actual, statistics = render_sources(tmp_path, sources, scoring, generator.choice([9, 500_000]))
    expected = combine_reference_tables(references, scoring)
    if has_existing_table:  # pruning leaves an existing reordering table's entries in place
        kept_pairs = parse_table(expected[-1])
        actual[-1] = [line for line in actual[-1] if tuple(line.split(" ||| ")[:2]) in kept_pairs]
    for actual_lines, expected_lines in zip(actual, expected, strict=True):
        assert_same_entries(actual_lines, expected_lines)
    added_pairs = {pair for reference in references[1:] for pair in reference.entries}
    assert statistics.rows == sum(map(len, expected[:-1]))
    assert (statistics.base_types, statistics.added_types) == (len(references[0].entries), len(added_pairs))
    assert statistics.shared_types == len(added_pairs & references[0].entries.keys())


@pytest.mark.parametrize(
    ("sentence", "spans", "message"),
    [(1, [0, 1, 0, 1], "sentence indices"), (0, [0, 3, 0, 1], "span 0:3"), (0, [0, 1, 1, 1], "span 1:1")],
)
def test_span_source_rejects_spans_outside_its_text(sentence, spans, message):
    text = create_text([(["a", "b"], ["c"], {(0, 0)})])
    with pytest.raises(ValidationError, match=message):
        SpanSource(text, PhraseInstances(np.array([sentence], np.int32), np.array([spans], np.int16)))


@given(
    st.lists(aligned_sentence_pairs(), min_size=1, max_size=6),
    aligned_sentence_pairs(),
    st.sampled_from(["good-turing", "kneser-ney"]),
    partition_sizes,
)
def test_filtering_pruning_and_partitioning_preserve_entries(tmp_path_factory, pairs, text, smoothing, partition_size):
    render_smoothed = partial(render_corpus, tmp_path_factory, pairs, 3, smoothing=smoothing)
    full_table = parse_table(render_smoothed()[0])
    assert all(0 < score <= 1 for entry in full_table.values() for score in entry[0])
    filtered, reordering = render_smoothed(Corpus.from_sentences(text[:1]), partition_size)
    assert parse_table(filtered) == {
        pair: entry for pair, entry in full_table.items() if f" {pair[0]} " in f" {escape(' '.join(text[0]))} "
    }
    assert list(parse_table(reordering)) == list(parse_table(filtered))
    pruned, reordering = render_smoothed(partition_size=partition_size, min_count=2)
    assert parse_table(pruned) == {pair: entry for pair, entry in full_table.items() if int(entry[2].split()[2]) >= 2}
    assert list(parse_table(reordering)) == list(parse_table(pruned))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=70), max_size=20), st.integers(0, 70))
def test_rank_phrases_equals_sequence_order(suffixes, prefix_length):
    phrases = [[1] * prefix_length + suffix for suffix in suffixes]
    word_ranks = np.array([3, 0, 2, 1])
    lengths = np.array(list(map(len, phrases)), np.int16)
    keys = [word_ranks[[*phrase, -1]].tolist() for phrase in phrases]
    ranks = rank_phrases(np.fromiter(chain(*phrases), np.int32), word_ranks, compute_offsets(lengths)[:-1], lengths)
    assert ranks.tolist() == [sum(other < key for other in keys) for key in keys]


def test_memory_limit_spills_and_cleans_temp_directory(cli, moses_1k, tmp_path):
    run_build_table(
        cli, moses_1k, tmp_path / "out", "--memory", "0.6G", "--threads", 1, "--temp-dir", tmp_path / "spill"
    )
    assert_same_entries(read_lines(tmp_path / "out" / PHRASE_TABLE), read_lines(moses_1k / PHRASE_TABLE))
    assert not list((tmp_path / "spill").iterdir())
    with pytest.raises(ValueError, match=r"needs a `memory` of at least 0\.6G"):
        Workspace(Workers(1), tmp_path, 10**8).compute_partition_size(0, 700)
