"""The paper's systems on three sentence pairs. The expected tables are derived from the paper's definitions."""

import json
import math
from collections import Counter

import pytest

import treephrase
from moses_integration.config.reader import read_config
from tests.helpers import PHRASE_TABLE, REORDERING_TABLE, assert_sums_to_one, parse_floats, read_table
from treephrase.systems import build_recipes

LONG_SOURCE = "a b c d e f g h"
SENTENCE_PAIRS = [
    # The word aligner also aligns "red" to "casa", wrongly; the treebank leaves "the" unaligned.
    ("the red house", "la casa roja", [[0, 3, 0, 3], [1, 3, 1, 3], [1, 2, 2, 3], [2, 3, 1, 2]]),
    # The word aligner and the treebank each align one word of this pair.
    ("very good", "muy bueno", [[0, 2, 0, 2], [0, 1, 0, 1]]),
    # Only the whole sentence pair is consistent, and it is too long for the heuristic.
    (LONG_SOURCE, "x y", [[0, 8, 0, 2]]),
]
WORD_ALIGNMENT = ["0-0 1-1 2-1 1-2", "1-1", "0-0 7-0 0-1"]


def count_pairs(*texts):
    return Counter(tuple(text.split(" = ")) for text in texts)


COMMON = count_pairs("red house = casa roja", "the red house = la casa roja", "very good = muy bueno")
HEURISTIC = COMMON + count_pairs("the = la", "good = bueno", "very good = bueno", "good = muy bueno")
STRICT = COMMON + count_pairs(f"{LONG_SOURCE} = x y")
WORD_PAIRS = count_pairs("red = roja", "house = casa", "very = muy")
TREE = STRICT + WORD_PAIRS
FROM_TREEBANK_ALIGNMENT = (
    COMMON
    + WORD_PAIRS
    + count_pairs("the red = roja", "house = la casa", "red house = la casa roja", "the red house = casa roja")
    + count_pairs("very = muy bueno", "very good = muy")
)
FROM_UNION = COMMON + count_pairs("the = la", "very = muy", "good = bueno")

EXPECTED_COUNTS = {
    "baseline": [HEURISTIC],
    "tree": [HEURISTIC + TREE],
    "tree-only": [TREE],
    "strict": [HEURISTIC + STRICT],
    "tree-x2": [sum([TREE] * 2, HEURISTIC)],
    "tree-x3": [sum([TREE] * 3, HEURISTIC)],
    "tree-x5": [sum([TREE] * 5, HEURISTIC)],
    "two-tables": [HEURISTIC, TREE],
    "tree-max7": [HEURISTIC + COMMON + WORD_PAIRS],
    "tbx": [FROM_TREEBANK_ALIGNMENT],
    "tbx-tree": [FROM_TREEBANK_ALIGNMENT + TREE],
    "unionx": [FROM_UNION],
    "unionx-tree": [FROM_UNION + TREE],
    "tb-words": [HEURISTIC + TREE],
    "union-words": [HEURISTIC + TREE],
}
# The alignment, lex(f|e) and lex(e|f) of "very good = muy bueno". The word aligner leaves 7 source words and
# 1 target word unaligned, and the treebank 10 and 4.
BY_ALIGNER = ("1-1", 1 / 7, 1)
BY_TREEBANK = ("0-0", 1 / 10, 1 / 4)
BY_UNION = ("0-0 1-1", 1, 1)
EXPECTED_LEXICAL_WEIGHTS = dict.fromkeys(["tbx", "tbx-tree", "tb-words"], BY_TREEBANK)
EXPECTED_LEXICAL_WEIGHTS |= dict.fromkeys(["unionx", "unionx-tree", "union-words"], BY_UNION)


@pytest.fixture
def build_tables(cli, write, write_treebank, tmp_path):
    def run_build_table(*options, extra_pairs=()):
        sentence_pairs = [*SENTENCE_PAIRS, *extra_pairs]
        files = [write(name, [pair[side] for pair in sentence_pairs]) for side, name in enumerate("fe")]
        alignment = write("links", WORD_ALIGNMENT + ["0-0"] * len(extra_pairs))
        result = cli(
            "build-table",
            *files,
            alignment,
            "--treebank",
            write_treebank(sentence_pairs),
            "-o",
            tmp_path,
            "--json",
            *options,
        )
        return [read_table(path) for path in sorted(tmp_path.glob("phrase-table*"))], json.loads(result.stdout)

    return run_build_table


def assert_counts(table, expected):
    assert table.keys() == expected.keys()
    for pair, (scores, _, counts, *_) in table.items():
        totals = [sum(count for other, count in expected.items() if other[side] == pair[side]) for side in (1, 0)]
        assert parse_floats(counts) == [*totals, expected[pair]]
        assert scores[:4:2] == pytest.approx([expected[pair] / total for total in totals], rel=1e-5)


def test_expected_tables_cover_all_paper_systems():
    assert list(EXPECTED_COUNTS) == list(build_recipes(["paper"]))
    assert len(EXPECTED_COUNTS) == 15


@pytest.mark.parametrize("system", EXPECTED_COUNTS)
def test_system_table_matches_definition(build_tables, tmp_path, system):
    tables, statistics = build_tables("--system", system)
    for table, expected in zip(tables, EXPECTED_COUNTS[system], strict=True):
        assert_counts(table, expected)
    scores, alignment, *_ = tables[0]["very good", "muy bueno"]
    expected_alignment, *weights = EXPECTED_LEXICAL_WEIGHTS.get(system, BY_ALIGNER)
    assert (alignment, scores[1::2]) == (expected_alignment, pytest.approx(weights, rel=1e-5))
    assert read_table(tmp_path / REORDERING_TABLE).keys() == {pair for table in tables for pair in table}
    assert statistics["rows"] == sum(map(len, tables))


@pytest.mark.parametrize("system", EXPECTED_COUNTS)
def test_probabilities_sum_to_one(demo, demo_corpus, tmp_path, system):
    treephrase.build_table(*demo_corpus, tmp_path, treebank=demo / "treebank" / "train.jsonl", system=system)
    for table in read_config(tmp_path / "moses.ini").tables:
        assert_sums_to_one(read_table(table.arguments["path"]))


def test_new_pairs_use_internal_alignment_and_lexicon_floor(build_tables, tmp_path):
    (table,), statistics = build_tables()
    assert table["house", "casa"][:2] == [[1, 0.5, 1, 1], "0-0"]
    assert table["very", "muy"][:2] == [[1, 1e-7, 1, 1e-7], "0-0"]
    reordering = read_table(tmp_path / REORDERING_TABLE)
    assert reordering["very", "muy"][0] == pytest.approx([0.6, 0.2, 0.2] * 2)
    assert reordering["very good", "muy bueno"][0] == pytest.approx([5 / 7, 1 / 7, 1 / 7] * 2, rel=1e-5)
    assert statistics == {
        **{"base_tokens": 7, "base_types": 7, "added_tokens": 7, "added_types": 7, "shared_types": 3, "rows": 11},
        **{"added_word_tokens": 3, "added_word_types": 3},
        **{"new_percent": pytest.approx(400 / 7), "word_pair_percent": pytest.approx(300 / 7)},
    }


def test_options_override_system_settings(build_tables):
    (table,), _ = build_tables(
        "--system", "strict", "--weight", 2, "--treebank-max-length", 7, "--extract-from", "union"
    )
    assert_counts(table, FROM_UNION + COMMON + COMMON)


def test_max_length_limits_only_extracted_pairs(build_tables):
    assert_counts(build_tables("--max-length", 1)[0][0], count_pairs("the = la", "good = bueno") + TREE)


def test_pruning_keeps_short_pairs_and_preserves_scores(build_tables):
    (full_table,), _ = build_tables()
    (table,), statistics = build_tables("--min-count", 2, "--keep-length", 1)
    assert table == {pair: full_table[pair] for pair in COMMON + WORD_PAIRS + count_pairs("the = la", "good = bueno")}
    assert statistics["rows"] == len(table)


def test_fill_up_preserves_baseline_entries(build_tables):
    (baseline,), (tree_only,) = (build_tables("--system", system)[0] for system in ("baseline", "tree-only"))
    assert build_tables("--combination", "fill-up")[0] == [tree_only | baseline]


def test_interpolation_averages_tables_that_contain_phrase(build_tables):
    (table,), _ = build_tables("--combination", "interpolate", "--share", 0.2)
    probabilities = {pair: entry[0][2] for pair, entry in table.items()}
    assert [
        probabilities["very good", "muy bueno"],
        probabilities["very good", "bueno"],
        probabilities["very", "muy"],
    ] == [0.6, 0.4, 1]
    assert_sums_to_one(table)


def test_provenance_scores_mark_treebank_only_and_shared_pairs(build_tables, tmp_path):
    (table,), _ = build_tables("--provenance")
    for pair, entry in table.items():
        flags = [pair in TREE and pair not in HEURISTIC, pair in TREE and pair in HEURISTIC]
        assert entry[0][4:] == pytest.approx([math.exp(flag) for flag in flags], rel=1e-5)
    assert read_config(tmp_path / "moses.ini").weights["TranslationModel0"] == [0.2] * 4 + [0, 0]


@pytest.mark.parametrize("system", ["tree", "two-tables"])
def test_decoder_uses_treebank_pairs_of_any_length(build_tables, cli, tmp_path, system):
    source = " ".join(f"w{k}" for k in range(70))
    build_tables("--system", system, extra_pairs=[(source, "p q", [[0, 70, 0, 2]])])
    assert cli("translate", "-f", tmp_path / "moses.ini", text=f"the {source}").stdout == "la p q\n"


def test_build_table_rejects_treebank_of_other_sentences(cli, write, write_treebank, tmp_path):
    files = write("f", ["a b"]), write("e", ["x"]), write("links", ["0-0"])
    result = cli(
        "build-table", *files, "--treebank", write_treebank([("A c", "x", [])]), "-o", tmp_path / "m", status=1
    )
    assert "line 1: the leaves are not the sentence's tokens: from word 2 the tree has 'c'" in result.stderr
    assert not (tmp_path / PHRASE_TABLE).exists()
