import random
from collections import Counter
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moses_integration.text.sentence_splitter import split_sentences
from moses_integration.text.tokenizer import MOSES_TOKEN_RULES, Tokenizer, TokenizerV1, TokenRules, tokenize_corpus

get_tokenizer = cache(Tokenizer)
get_tokenizer_v1 = cache(TokenizerV1)
FRAGMENTS = [
    *"    ..,,''-`\"(aAls19é\t\xa0\x01\u0301’—:/@%\u00ad\u200b\u200d…",
    *["No.", "Mr.", "M.", "e.g.", "...", "DOTMULTI", "QzChunkEnd", "aQzChunkEnd"],
    *["<b", ' x="1">', "{{", "}}", "www.a.org", "%s"],
]
LINES = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), max_size=8)


@pytest.mark.parametrize("language", ["en", "fr", "fi"])
@pytest.mark.parametrize("factory", [get_tokenizer, get_tokenizer_v1])
@settings(max_examples=150)
@given(LINES)
def test_tokenize_corpus_matches_tokenizing_each_line(factory, language, lines):
    tokenizer = factory(language)
    assert list(tokenize_corpus(lines, tokenizer)) == list(map(tokenizer.tokenize, lines))


@given(LINES)
def test_tokens_reconstruct_line_and_contain_no_whitespace(lines):
    for line in lines:
        tokens = get_tokenizer("fr").tokenize_with_spacing(line)
        assert all(token.text.split() == [token.text] for token in tokens)
        if line.isprintable() and "\u0301" not in line:
            assert "".join(token.space_before + token.surface for token in tokens).strip() == " ".join(line.split())


def test_tokenizer_v1_keeps_literal_dotmulti():
    assert get_tokenizer_v1("en").tokenize("DOTMULTI QMULTI... MULTI") == ["DOTMULTI", "QMULTI", "...", "MULTI"]


@pytest.mark.parametrize(
    ("language", "variant", "normalized"),
    [
        ("en", "“It’s the Members’ ‘view’ – isn´t it…”", "\"It's the Members' 'view' - isn't it...\""),
        ("en", "long\u2011term ﬁnance—1990–1995", "long-term finance - 1990-1995"),
        ("fr", "«\u00a0L’eau\u202f?\u00a0» d‘abord", "\"L'eau?\" d'abord"),
        ("de", "\ufeffLandes\u00adbank\u200b „so“ \u200eja\u2060. Gut", 'Landesbank "so" ja. Gut'),
        ("uk", "мʼяч і м’яч", "м'яч і м'яч"),
    ],
)
def test_tokenizer_normalizes_typographic_variants(language, variant, normalized):
    assert get_tokenizer(language).tokenize(variant) == get_tokenizer(language).tokenize(normalized)


@pytest.mark.parametrize(
    ("language", "tokens"),
    [
        ("en", ["https://example.org/a_(b)?c=1&d", "www.example.org", "example.org/x", "first.last+1@example.co.uk"]),
        ("en", ["<b>", "</b>", "<br/>", "{0}", "{name}", "${HOME}", "%s", "%1$d", "%(count)s", "__NAME__", "@user"]),
        ("en", ["9:45", "23:59:01", "2001/18/EC", "A5-0123/2001", "3/4", "1,000.50", "snake_case"]),
        ("fi", ["YK:ssa", "20:een"]),
        ("ca", ["il·lusió"]),
        ("tr", ["İzmir'de", "1990'da"]),
        ("en", ["한국어", "ქართული", "می\u200cخواهم", "क्षत्रिय", "ግዕዝ", "👩\u200d💻", "🇪🇺"]),
    ],
)
def test_tokenizer_does_not_split_placeholders_numbers_or_words(language, tokens):
    for token in tokens:
        assert get_tokenizer(language).tokenize(f"A ({token}), {token}.") == ["A", "(", token, ")", ",", token, "."]


def test_tokenizer_distinguishes_tag_from_comparison():
    assert get_tokenizer("en").tokenize('<a href="x y">5% if a <b and c> d') == [
        '<a␣href="x␣y">',
        *"5 % if a < b and c > d".split(),  # noqa: SIM905
    ]


def test_token_rules_from_vocabulary_reproduce_tokens():
    line = "L’eau à 10:30 — «95/46/CE»"
    moses_tokens = "L ’ eau à 10 : 30 — « 95 / 46 / CE »".split()  # noqa: SIM905
    default_tokens = get_tokenizer("fr").tokenize(line)
    for tokens in (moses_tokens, default_tokens):
        assert Tokenizer("fr", TokenRules.from_vocabulary(Counter([*tokens, ":", "/"])).apart).tokenize(line) == tokens


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Mr. Li of the U.S. Navy came at 5 p.m. today.", '"Why?" he asked.', "(We left.)", "No. 5 stayed..."]),
        ("es", ["Vino el Sr. Ruiz.", "¿Por qué?", "«No sé».", "¡Ya!"]),
        ("fr", ["Il a dit : « Oui. »", "Puis M. Roy est parti."]),
        ("de", ["1. Der Tag war der 3. Oktober.", "„Gut.“", "Er ging."]),
        ("hi", ["वह आया।", "हम गए।"]),
    ],
)
def test_split_sentences_finds_boundaries(language, sentences):
    actual = split_sentences(get_tokenizer(language).tokenize_with_spacing(" ".join(sentences)), language)
    assert [
        "".join(token.space_before + token.surface for token in sentence).strip() for sentence in actual
    ] == sentences


@pytest.mark.parametrize("language", ["en", "fr", "de", "fi", "sv", "ca"])
def test_tokenizer_matches_moses_script(run_script, language):
    words = "it's l'eau Mr. No. etc. U.S. 5 1,5 a,b EU:n col·le x-y (so) ... word. Word, “q” 10:30 1/2 50% 'a'".split()  # noqa: SIM905
    rng = random.Random(1)
    lines = [" ".join(["So", *rng.choices(words, k=8), "end."]) for _ in range(300)]
    expected = run_script("tokenizer/tokenizer.perl", "-q", "-no-escape", "-l", language, lines=lines)
    tokenizer = Tokenizer(language, MOSES_TOKEN_RULES.apart)
    assert [" ".join(tokenizer.tokenize(line)) for line in lines] == expected


def test_tokenizer_composes_accents_and_keeps_combining_marks():
    tokens = Tokenizer("FR-fr").tokenize("l'e\u0301te\u0301 x\u0301y, a|b")
    assert tokens == ["l'", "été", "x\u0301y", ",", "a", "|", "b"]
