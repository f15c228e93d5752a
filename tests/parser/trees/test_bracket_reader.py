import pytest
from hypothesis import given
from hypothesis import strategies as st

from parser.trees.bracket_reader import read_tree_batch
from parser.trees.tree import Tree
from tests.helpers import trees


def read_trees(text):
    return list(read_tree_batch(text.encode(), "trees.mrg"))


@given(st.lists(trees(words=("a", "(", "a(b)c", "é\u00a0b", "\r", "中文")), max_size=4))
def test_bracketed_trees_round_trip(expected):
    assert read_trees("".join(f"{tree}\n" for tree in expected)) == expected


def test_read_tree_batch_joins_indented_trees():
    batch = read_tree_batch(b"\n( (S\n    (NP (D the) (N cat))\n\t(V sat) ))\n\n(X (Y z))")
    assert list(batch) == read_trees("( (S (NP (D the) (N cat)) (V sat)))\n(X (Y z))\n")
    assert batch.line_numbers.tolist() == [2, 6]
    assert batch.texts == ["( (S (NP (D the) (N cat)) (V sat) ))", "(X (Y z))"]


@pytest.mark.parametrize("failed_parse", ["", "(())", "(ROOT)", "()"])
def test_read_tree_batch_keeps_failed_parse_as_empty_tree(failed_parse):
    assert read_trees(f"(A (B c))\n{failed_parse}\n(A (B d))\n")[1] == Tree([], [], [])


@pytest.mark.parametrize(
    ("line", "message"),
    [("(A (B c)", "never closed"), ("(A (B c", "never closed"), ("(A (B c)))", "never opened"), ("plain text", "TAG")],
)
def test_read_tree_batch_reports_line_of_syntax_error(line, message):
    with pytest.raises(ValueError, match=f"trees.mrg, line 2: .*{message}"):
        read_trees(f"(A (B c))\n{line}\n(A (B c))\n")


def test_read_tree_batch_enforces_max_depth():
    text = "(A " * 5000 + "(B c)" + ")" * 5000
    assert [str(tree) for tree in read_trees(text)] == [text]
    with pytest.raises(ValueError, match="line 1: this tree is nested more than 10,000 deep"):
        read_trees("(A " * 10**6)


@given(st.text("() \nab", max_size=30))
def test_read_tree_batch_returns_valid_spans_or_raises(text):
    try:
        actual = read_trees(text)
    except ValueError as error:
        assert "line" in str(error)
    else:
        assert all(0 <= start < end <= len(tree.words) for tree in actual for _, start, end in tree.spans)
