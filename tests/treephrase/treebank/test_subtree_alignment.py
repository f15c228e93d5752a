import json
from fractions import Fraction
from itertools import combinations, product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.alignment.lexicon import NULL, Lexicon
from moses_integration.runtime.io import read_lines
from parser.trees.bracket_reader import read_tree_batch
from tests.helpers import trees
from treephrase.treebank.compatibility import extract_leaves
from treephrase.treebank.formats import read_treebank
from treephrase.treebank.subtree_aligner import align_subtrees


def to_tuple_set(node_pairs):
    return set(map(tuple, np.column_stack([node_pairs.sentences, node_pairs.spans]).tolist()))


def read_expected_node_pairs(path):
    return {
        (index, *map(int, node_pair.replace("-", ":").split(":")))
        for index, line in enumerate(read_lines(path))
        for node_pair in line.split()
    }


def compute_f1(actual, expected):
    return 200 * len(actual & expected) / (len(actual) + len(expected))


def test_alignment_from_lexicon_matches_dublin_aligner(shared, treebank_1k):
    expected = read_expected_node_pairs(shared / "reference" / "subtree" / "links-1k.txt")
    assert compute_f1(to_tuple_set(read_treebank(treebank_1k).node_pairs), expected) >= 99


def test_alignment_from_word_alignment_matches_dublin_aligner_on_45k_pairs(shared, tmp_path):
    directory = shared / "reference" / "subtree"
    alignment = shared / "reference" / "moses-45k" / "links.grow-diag-final.xz"
    output = tmp_path / "treebank"
    treephrase.align_trees(directory / "train.en.mrg.xz", directory / "train.es.mrg.xz", output, links=alignment)
    expected = read_expected_node_pairs(directory / "links-45k.txt.xz")
    assert compute_f1(to_tuple_set(read_treebank(output).node_pairs), expected) >= 99


def build_translation_matrix(source, target, lexicon):
    """Return p(e | f) with a row for each source word f. Row 0 and column 0 are NULL, which is None in `lexicon`."""
    rows = [[0, *(lexicon.get((None, e), 0) if any((f, e) in lexicon for f in source) else 1 for e in target)]]
    for f in source:
        null_probability = lexicon.get((f, None), 0 if any((f, e) in lexicon for e in target) else 1)
        rows.append([null_probability, *(lexicon.get((f, e), 0) for e in target)])
    return rows


def align_subtrees_naively(source, target, forward, backward):
    """Implement the method directly from its definition, in exact arithmetic."""
    forward_matrix = build_translation_matrix(source.words, target.words, forward)
    backward_matrix = build_translation_matrix(target.words, source.words, backward)

    def get_nodes(tree):
        return {(start, end) for _, start, end in tree.spans} | {(k, k + 1) for k in range(len(tree.words))}

    def get_indexes(words, node, inside):
        return [0, *(k + 1 for k in range(len(words)) if (node[0] <= k < node[1]) == inside)]

    def multiply_means(matrix, rows, columns):
        return prod(Fraction(sum(matrix[i][j] for i in rows) or j == 0) / len(rows) for j in columns)

    def score_hypothesis(s, t):
        regions = [
            (get_indexes(source.words, s, inside), get_indexes(target.words, t, inside)) for inside in (True, False)
        ]
        return prod(
            multiply_means(forward_matrix, rows, columns) * multiply_means(backward_matrix, columns, rows)
            for rows, columns in regions
        )

    def has_conflict(first, second):
        source_relation, target_relation = (
            (p[0] <= q[0] and q[1] <= p[1], q[0] <= p[0] and p[1] <= q[1]) for p, q in zip(first, second, strict=True)
        )
        return source_relation != target_relation or all(source_relation)

    def find_best_group(hypotheses):
        skipped = set()
        for score in sorted({scores[pair] for pair in hypotheses}, reverse=True):
            group = [pair for pair in hypotheses if scores[pair] == score and not skipped & set(enumerate(pair))]
            if group and not any(has_conflict(first, second) for first, second in combinations(group, 2)):
                return group
            skipped |= {node for pair in group for node in enumerate(pair)}
        return []

    scores = {
        pair: score for pair in product(get_nodes(source), get_nodes(target)) if (score := score_hypothesis(*pair))
    }
    active = set(scores)
    selected = []
    while True:
        phrasal = [pair for pair in active if all(end - start > 1 for start, end in pair)]
        lexical = [pair for pair in active if any(end - start == 1 for start, end in pair)]
        if not (group := find_best_group(phrasal) or find_best_group(lexical)):
            return {(0, *s, *t) for s, t in selected}
        selected += group
        active = {pair for pair in active if not any(has_conflict(pair, other) for other in group)}


WORDS = ["a", "b", "c", None]
LEXICONS = st.dictionaries(st.tuples(*[st.sampled_from(WORDS)] * 2), st.sampled_from([0, 1, 2, 5]), min_size=4)


@given(trees(max_words=6), trees(max_words=6), LEXICONS, LEXICONS)
def test_align_subtrees_matches_brute_force(source, target, forward, backward):
    forward, backward = ({pair: Fraction(n, 8) for pair, n in lexicon.items()} for lexicon in (forward, backward))
    pairs = list(product(WORDS, WORDS))
    ids = np.array([[NULL if word is None else WORDS.index(word) for word in pair] for pair in pairs])
    values = np.array([[forward.get(pair, np.nan), backward.get(pair[::-1], np.nan)] for pair in pairs], float)
    tree_batches = tuple(read_tree_batch(str(tree).encode()) for tree in (source, target))
    leaves = list(map(extract_leaves, tree_batches))
    actual = align_subtrees(leaves, tree_batches, Lexicon(WORDS[:3], WORDS[:3], ids, values).build_table(*leaves))
    assert to_tuple_set(actual) == align_subtrees_naively(source, target, forward, backward)


def test_read_treebank_accepts_dublin_format(shared):
    directory = shared / "reference" / "subtree"
    treebank = read_treebank(directory / "dublin-output-sample.txt")
    assert treebank.leaves[1].get_sentence(0)[:3] == ["seamos", "claros", ":"]
    assert to_tuple_set(treebank.node_pairs) == {
        pair for pair in read_expected_node_pairs(directory / "links-1k.txt") if pair[0] < len(treebank)
    }


def test_dublin_pair_without_node_pairs_keeps_its_index(write):
    treebank = read_treebank(write("treebank", "(X-1 a)\n(X-1 x)\n\n\n(S-1 (X-2 a)(X-3 b))\n(N::X-2 y)\n3 2 \n"))
    assert to_tuple_set(treebank.node_pairs) == {(1, 1, 2, 0, 1)}


def test_align_trees_projects_nodes_onto_unparsed_side(cli, write, tmp_path):
    parsed = write("trees", ["(S (NP (D the) (N vote)) (VP (V is) (A over)))", "(())"])
    text = write("text", ["acabó ya la votación", "sí"])
    cli(
        "align-trees",
        parsed,
        text,
        "--unparsed",
        "target",
        "--links",
        write("alignment", ["0-2 1-3 2-0 3-0", "0-0"]),
        "-o",
        tmp_path / "treebank",
    )
    first, second = map(json.loads, read_lines(tmp_path / "treebank"))
    assert first["links"] == [[0, 4, 0, 4], [0, 2, 2, 4], [0, 1, 2, 3], [1, 2, 3, 4], [2, 4, 0, 1]]
    assert first["target"] == "(ROOT (X (XX acabó) (XX ya) (X (XX la) (XX votación))))"
    assert second["links"] == []


def test_extract_counts_aligned_phrase_pairs(cli, write_treebank):
    treebank = write_treebank([("It 's", "c' est", [[0, 2, 0, 2], [0, 1, 0, 1], [1, 2, 0, 2]])] * 2)
    lines = ["&apos;s ||| c&apos; est ||| 2", "It &apos;s ||| c&apos; est ||| 2", "It ||| c&apos; ||| 2"]
    assert cli("extract", treebank).stdout.splitlines() == lines
    assert cli("extract", treebank, "--strict").stdout.splitlines() == lines[1:2]
    assert cli("extract", treebank, "--max-length", 1).stdout.splitlines() == lines[2:]


VALID_LINE = '{"version":1,"source":"(X a)","target":"(X b)","links":[[0,1,0,1]]}'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0,1]]", "0,2]]", "out-of-range span for trees of 1 and 1 words"),
        ("0,1]]", "0]]", "four integers"),
        ("0,1]]", "0,1.0]]", "four integers"),
        ("}", "", "expected a JSON object"),
        ("(X b)", "(X b", "never closed"),
        (":1,", ":2,", "newer format"),
    ],
)
def test_malformed_treebank_error_has_line_number(write, old, new, message):
    with pytest.raises(ValueError, match=f"treebank, line 3: .*{message}"):
        read_treebank(write("treebank", [VALID_LINE, "", VALID_LINE.replace(old, new)]))
