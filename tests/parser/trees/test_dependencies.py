import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parser.decoders.arc_hybrid import ArcHybridSystem, encode_left_arc, to_actions, to_constituents
from parser.metrics.attachment import score_attachments
from parser.trees.bracket_reader import read_tree_batch
from parser.trees.conll import format_conllu, read_conll
from parser.trees.dependencies import (
    NO_HEAD,
    DependencyTree,
    get_ancestors,
    lift_crossing_arcs,
    project_dependencies,
    to_constituency_tree,
    to_dependency_tree,
)
from tests.helpers import format_conllu_sentence, trees

RELATIONS = ["a", "b", "root"]


@st.composite
def draw_dependency_tree(draw, max_words=9):
    """Draw any dependency tree, including non-projective ones."""
    order = draw(st.permutations(range(draw(st.integers(1, max_words)))))
    heads = [NO_HEAD] * len(order)
    for k, word in enumerate(order[1:], 1):
        heads[word] = draw(st.sampled_from(order[:k]))
    relations = ["root" if head == NO_HEAD else draw(st.sampled_from("ab")) for head in heads]
    return DependencyTree([f"w{k}" for k in range(len(heads))], ["T"] * len(heads), heads, relations)


def is_projective(heads):
    arcs = [sorted((word, head)) for word, head in enumerate(heads)]
    return not any(a < c < b < d for a, b in arcs for c, d in arcs)


def assert_is_tree(heads):
    assert list(heads).count(NO_HEAD) == 1
    for word in range(len(heads)):
        for _ in heads:
            word = heads[word] if word != NO_HEAD else word
        assert word == NO_HEAD


@given(draw_dependency_tree())
def test_lift_crossing_arcs_reattaches_only_crossing_arcs_to_ancestors(sentence):
    lifted = lift_crossing_arcs(sentence.heads)
    assert is_projective(lifted)
    assert (lifted == sentence.heads) == is_projective(sentence.heads)
    assert all(head in get_ancestors(sentence.heads, word) for word, head in enumerate(lifted) if head != NO_HEAD)


@given(draw_dependency_tree())
def test_constituency_encoding_round_trip(sentence):
    (tree,) = read_tree_batch(str(to_constituency_tree(sentence)).encode())
    assert to_dependency_tree(tree) == DependencyTree(
        sentence.words, sentence.tags, lift_crossing_arcs(sentence.heads), sentence.relations
    )


@given(trees())
def test_to_dependency_tree_is_always_projective(tree):
    heads = to_dependency_tree(tree).heads
    assert_is_tree(heads)
    assert is_projective(heads)


@given(draw_dependency_tree())
def test_arc_hybrid_oracle_actions_are_valid_and_round_trip(sentence):
    length = len(sentence.words)
    actions = to_actions(lift_crossing_arcs(sentence.heads), list(map(RELATIONS.index, sentence.relations)))
    system = ArcHybridSystem(torch.tensor([length]), length)
    for step, action in enumerate(actions):
        assert system.is_finished().item() == (step == 2 * length - 2)
        assert system.mask_scores(torch.zeros(1, encode_left_arc(2)))[0, action] == 0
        system.apply_actions(torch.tensor([action]))
    constituents = to_constituents(np.array([actions]), np.array([length]), RELATIONS.index("root"))
    assert (
        constituents.get_spans(0, length, [(relation,) for relation in RELATIONS])
        == to_constituency_tree(sentence).spans
    )


@given(draw_dependency_tree(), st.data())
def test_project_dependencies_always_returns_tree(sentence, data):
    increments = data.draw(
        st.lists(st.integers(0, 2), min_size=len(sentence.words) - 1, max_size=len(sentence.words) - 1)
    )
    word_to_token = np.cumsum([data.draw(st.integers(0, 1)), *increments]).tolist()
    assert_is_tree(project_dependencies(sentence, ["x"] * (word_to_token[-1] + 2), word_to_token).heads)


@given(draw_dependency_tree())
def test_conllu_round_trip(sentence):
    empty = DependencyTree([], [], [], [])
    text = "".join(map(format_conllu, [empty, sentence, empty, sentence]))
    assert [parsed.analysis for parsed in read_conll(text.encode())] == [empty, sentence, empty, sentence]


def test_project_onto_aligns_tokens_by_characters():
    text = format_conllu_sentence(
        "1 Geh VERB 0 root", "2-3 zum", "2 zu ADP 4 case", "3 dem DET 4 det", "3.1 ist AUX _ _",
        "4 A/B-Test NOUN 1 obl:arg SpaceAfter=No", "5 ! PUNCT 1 punct",
    )  # fmt: skip
    (sentence,) = read_conll(f"# newdoc\n\n# sent_id = 1\n{text}".encode())
    assert (sentence.text, sentence.line_number) == ("Geh zum A/B-Test!", 4)
    assert sentence.analysis.words == ["Geh", "zu", "dem", "A/B-Test", "!"]
    assert str(to_constituency_tree(sentence.project_onto(["Geh", "zum", "A", "/", "B-Test", "!"]))) == (
        "(ROOT (root (VERB Geh) (obl (case (ADP zum)) (NOUN A) (punct (PUNCT /)) (flat (NOUN B-Test))) "
        "(punct (PUNCT !))))"
    )
    assert sentence.project_onto(["geh", "zum", "AB-Test", "..."]).heads == [-1, 2, 0, 0]


def test_conll_x_allows_several_roots_and_brackets_in_tags():
    (tree,) = read_tree_batch(b"1\tJa\t_\tITJ\tITJ\t_\t0\tROOT\t_\t_\n2\t(\t_\t$(\t$(\t_\t0\t--\t0\t--\n")
    assert str(tree) == "(ROOT (root (ITJ Ja) (dep ($[ -LRB-))))"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_conllu_sentence("1 a X 2 dep", "2 b X 1 dep"), "line 3: the heads of this sentence form a cycle"),
        (
            format_conllu_sentence("1 a X 3 dep", "2 b X 0 root"),
            "line 3: each HEAD of this sentence must be between 0 and 2",
        ),
        (format_conllu_sentence("1 a X _ _"), "line 3: each HEAD of this sentence must be between 0 and 1"),
        (
            format_conllu_sentence("1 a X 0 root", "1 b X 0 root"),
            "line 4: expected word ID 2 or a blank line, got ID 1",
        ),
        (format_conllu_sentence("1 a X one root"), "line 3: in this sentence, .*'one'"),
        ("1\ta\tX\t0\n", "line 3: expected 10 non-empty, tab-separated CoNLL columns"),
        (
            format_conllu_sentence(*(f"{k} a X 0 root" for k in range(1, 1002))),
            "line 3: this sentence has more than 1,000 words",
        ),
    ],
    ids=range(7),
)
def test_read_conll_reports_line_of_malformed_sentence(text, message):
    with pytest.raises(ValueError, match=f"treebank, {message}"):
        read_tree_batch((format_conllu_sentence("1 a X 0 root") + text).encode(), "treebank")


def test_score_attachments_computes_uas_and_las():
    gold = DependencyTree(list("abcd"), ["T"] * 4, [1, -1, 1, 2], ["x", "root", "y", "z"])
    test = DependencyTree(list("abcd"), ["T"] * 4, [1, -1, 1, 1], ["y", "root", "y", "z"])
    scores = score_attachments([gold], [test])
    assert (scores.words, scores.uas, scores.las) == (4, 75, 50)
