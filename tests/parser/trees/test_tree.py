import pytest

from moses_integration.text.tokenizer import Tokenizer
from parser.trees.bracket_reader import read_tree_batch
from parser.trees.tree import clean_tree, retokenize_tree


@pytest.mark.parametrize(
    ("language", "gold", "expected"),
    [
        (
            "en",
            "( (S (NP-SBJ-1 (-NONE- *)) (VP=2 (VB do) (RB n't) (VP (VB go)))))",
            "(ROOT (S (VP (VB don) (RB 't) (VP (VB go)))))",
        ),
        (
            "en",
            "(TOP (NP (`` ``) (ADJP (NP (NNP US)) (HYPH -) (VBN based)) (NN firm) ('' '') (-RRB- -RRB-)))",
            """(ROOT (NP (`` ") (ADJP (VBN US-based)) (NN firm) ('' ") (-RRB- -RRB-)))""",
        ),
        ("es", "(sentence (sn (np Gobierno_Vasco)))", "(ROOT (sentence (sn (np Gobierno) (np Vasco))))"),
        ("fr", "( (NP (DET l') (NC eau)))", "(ROOT (NP (DET l') (NC eau)))"),
        ("en", "( (CODE <TURN>))", "(ROOT)"),
    ],
)
def test_retokenize_tree_matches_translation_tokenization(language, gold, expected):
    (tree,) = read_tree_batch(gold.encode())
    assert str(retokenize_tree(clean_tree(tree), Tokenizer(language).tokenize)) == expected
