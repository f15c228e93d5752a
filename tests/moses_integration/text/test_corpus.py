from hypothesis import given
from hypothesis import strategies as st

from moses_integration.text.corpus import Corpus, find_near_duplicates
from moses_integration.text.escapes import escape, unescape


@given(st.lists(st.sampled_from([*"&|<>'\"[];a", "amp;", "&bar;"])).map("".join))
def test_escape_round_trip(word):
    assert unescape(escape(word)) == word


def test_near_duplicates_match_symbol_only_sentences_exactly():
    queries = Corpus.from_sentences([["Go", "!"], ["..."], ["?"], []])
    other = Corpus.from_sentences([[], ["..."], ["go", "?"]])
    assert find_near_duplicates(queries.hash_normalized(), other.hash_normalized()).tolist() == [
        True,
        True,
        False,
        False,
    ]
