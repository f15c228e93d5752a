import csv
import json

import nltk
import pytest
from hypothesis import given

import treephrase
from tests.helpers import make_alignment, trees
from treephrase.parsing.parse import to_nltk
from treephrase.report.page import rank_typical_pairs
from treephrase.treebank.formats import iter_treebank

SOURCE_TEMPLATE = "(ROOT (S (NP-SBJ (D {}) (N vote)) (VP (V ends))))"
TARGET_TEMPLATE = "(ROOT (S (sn (d {}) (n {})) (v acaba)))"
NODE_PAIRS = [[0, 3, 0, 3], [0, 2, 0, 2], [1, 2, 1, 2], [2, 3, 2, 3]]
TREE_PAIRS = [
    (SOURCE_TEMPLATE.format("The"), TARGET_TEMPLATE.format("La", "votación"), NODE_PAIRS),
    (SOURCE_TEMPLATE.format("The"), TARGET_TEMPLATE.format("El", "voto"), NODE_PAIRS),
    (
        '(ROOT (S (Q ") (NP (D the) (N vote)) (Q ") (P -LRB-) (N R&D) (P -RRB-)))',
        "(ROOT (S (sn (d la) (n votación)) (X (d l') (n eau)) (n =A1) (f .)))",
        [[0, 4, 2, 4], [1, 3, 0, 2], [3, 4, 5, 6], [4, 7, 4, 5]],
    ),
]


@pytest.fixture
def treebank(write):
    return write("treebank", [json.dumps({"source": f, "target": e, "links": spans}) for f, e, spans in TREE_PAIRS])


@given(trees())
def test_to_nltk_matches_nltk_reader(tree):
    assert to_nltk(tree) == nltk.Tree.fromstring(str(tree))


def test_parser_returns_tree_for_string_and_list_for_list(cli):
    parser = treephrase.Parser("es")
    lines = ["Apoyamos el informe.", "", "Sí,\r\ngracias."]
    stdout = cli("parse", "-", "--model", "es", text="Apoyamos el informe.\n\nSí, gracias.\n").stdout
    assert parser.parse(lines) == list(map(nltk.Tree.fromstring, stdout.splitlines()))
    assert parser.parse("a. ( &amp;", tokenized=True).leaves() == ["a.", "(", "&"]
    assert parser.parse([]) == []
    with pytest.raises(ValueError, match="line 2: 5,001 tokens"):
        parser.parse(["a", "a " * 5001])
    with pytest.raises(TypeError, match="tokenized=True"):
        parser.parse([["a", "b"]])


def test_tree_pair_has_trees_aligned_nodes_and_svg(treebank):
    first, _, last = treephrase.read_treebank(treebank)
    assert first.source == nltk.Tree.fromstring(TREE_PAIRS[0][0])
    labels = [(nodes.source.label(), nodes.target.label()) for nodes in first.links]
    assert labels == [("S", "S"), ("NP-SBJ", "sn"), ("N", "n"), ("VP", "v")]
    assert first.links[1].source is first.source[0, 0]
    assert (last.number, last.links[-1].source_span, last.links[-1].source.leaves()) == (3, (4, 7), ["(", "R&D", ")"])
    assert ">R&amp;D</text>" in last._repr_svg_()


@pytest.mark.parametrize(
    ("phrase", "pair_numbers"),
    [("the VOTE", [1, 2, 3]), ("voto acaba", [2]), ("L’eau", [3]), ("(R&D)", [3]), ("vot", []), ("ends la", [])],
)
def test_read_treebank_finds_whole_words_on_either_side(treebank, phrase, pair_numbers):
    assert [pair.number for pair in treephrase.read_treebank(treebank, find=phrase)] == pair_numbers


def test_show_lists_matches_or_draws_first_match(cli, treebank):
    assert cli("show", treebank, "--find", "voto").stdout == "2\tThe vote ends\tEl voto acaba\n"
    assert (
        cli("show", treebank, "--find", "voto", "-o", "-").stdout
        == cli("show", treebank, "--pair", 2, "-o", "-").stdout
    )
    assert "contains 'votos'" in cli("show", treebank, "--find", "votos", status=1).stderr
    assert "--output" in cli("show", treebank, status=2).stderr


def test_term_list_is_ranked_detokenized_and_spreadsheet_safe(treebank, tmp_path):
    assert treephrase.extract(treebank, tmp_path / "terms.tsv") == 9
    assert (tmp_path / "terms.tsv").read_bytes().startswith(b"\xef\xbb\xbfsource\t")
    with (tmp_path / "terms.tsv").open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t")
    assert rows[0][:7] == ["ends", "acaba", "VP", "v", "2", "1", "1"]
    assert rows[1][:7] == ["the vote", "la votación", "NP", "sn", "2", "0.6667", "1"]
    assert rows[1][7:] == ["3", '"the vote" (R&D)', "la votación l'eau =A1."]
    assert [row[:4] for row in rows[2:4]] == [['"the vote"', "l'eau", "", "X"], ["(R&D)", "'=A1", "", "n"]]


def test_csv_suffix_selects_csv(treebank, tmp_path):
    tables = []
    for name, delimiter in (("terms.CSV", ","), ("terms.tsv", "\t")):
        treephrase.extract(treebank, tmp_path / name)
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            tables.append(list(csv.reader(file, delimiter=delimiter)))
    assert tables[0] == tables[1]
    assert tables[0][1][:2] == ["ends", "acaba"]


def test_extract_filters_by_label_count_and_length(cli, treebank):
    def extract_pairs(*options):
        return cli("extract", treebank, *options).stdout.splitlines()

    noun_phrases = ["The vote ||| El voto ||| 1", "The vote ||| La votación ||| 1", "the vote ||| la votación ||| 1"]
    assert (
        extract_pairs("--labels", "NP")
        == extract_pairs("--labels", "sn")
        == extract_pairs("--min-length", 2, "--max-length", 2)
        == noun_phrases
    )
    assert extract_pairs("--min-count", 2) == extract_pairs("--labels", "V") == ["ends ||| acaba ||| 2"]
    assert extract_pairs("--labels", "V", "--format", "tsv")[1].startswith("ends\tacaba\tV\tv\t2\t")
    assert len(extract_pairs("--min-count", 9, "--format", "tsv")) == 1
    assert "unknown --labels 'PP'; choose from D, N, NP" in cli("extract", treebank, "--labels", "PP", status=1).stderr


def test_typical_pairs_are_ranked_by_length_and_median_quality(write_treebank):
    words = "a b c d e f"
    diagonal = [(k, k) for k in range(6)]
    correct_counts = [0, 6, 3, 1, 5]
    pairs = [(words, words, [[k, k + 1, k, k + 1] for k in range(count)]) for count in correct_counts]
    block = next(iter_treebank(write_treebank([("a b", "a b", [[0, 1, 0, 1]]), *pairs])))
    ranking = rank_typical_pairs(block, make_alignment([diagonal[:2], *[diagonal] * 5])).tolist()
    assert ranking == [3, 5, 2, 4, 1, 0]
