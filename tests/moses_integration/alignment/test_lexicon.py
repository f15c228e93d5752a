from moses_integration.alignment.lexicon import BACKWARD, FORWARD, Lexicon
from tests.helpers import make_alignment, make_corpus


def test_lexicon_distinguishes_literal_null_from_null_word(write):
    lexicon = Lexicon.estimate(make_corpus("NULL a"), make_corpus("x"), make_alignment([[(0, 0)]]))
    assert lexicon.to_bytes(FORWARD) == b"x &#78;ULL 1.0000000\nNULL a 1.0000000\n"
    write("lex.f2e", lexicon.to_bytes(FORWARD))
    reloaded = Lexicon.read(write("lex.e2f", lexicon.to_bytes(BACKWARD)).with_suffix(""))
    assert reloaded.to_bytes(BACKWARD) == lexicon.to_bytes(BACKWARD)
    assert reloaded.source_words == ["NULL", "a"]
