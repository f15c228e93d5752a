"""Parsing and writing Moses' XML input, and reconciling its constraints with a pre-ordering."""

import random
from dataclasses import replace

import pytest

from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.constrained_order import constrain_order
from moses_integration.decoder.source import Constraints, ForcedTranslation, OverlapPolicy
from moses_integration.decoder.xml_reader import XmlReader
from moses_integration.decoder.xml_writer import MosesInput, add_markup
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus

CONFIG = MosesConfig([], {}, {"distortion-limit": ["6"]}, name="moses.ini")
SPECIAL_TOKENS = ["a", "<", ">", "<b>", "||", "&", "&amp;", '"', "\\", "span=", "[x]", "\x01", "é"]


def parse_line(line, mode="exclusive"):
    return XmlReader(mode).parse_line(line, "line 3").split_tokens()


def draw_constraints(rng, length, policy=OverlapPolicy.EXCLUSIVE):
    def draw_spans():
        spans = (tuple(sorted(rng.sample(range(length + 1), 2))) for _ in range(rng.randint(0, 3)))
        return list(dict.fromkeys(spans))

    target_tokens = [token for token in SPECIAL_TOKENS if token.isprintable()]
    translations = [
        ForcedTranslation(*span, rng.choices(target_tokens, k=rng.randint(1, 2)), rng.choice([1.0, 1e-5, 2.5]), policy)
        for span in draw_spans()
        for _ in range(rng.randint(1, 2))
    ]
    zones = draw_spans()
    return Constraints(translations, zones, sorted(rng.sample(range(1, length + 1), rng.randint(0, 2))))


def test_reader_keeps_escaped_separator_and_bare_ampersand():
    tokens, constraints = parse_line("r&d &lt; <n translation='a &#124;&#124; b||&bar; &'>x\x01</n>y", "inclusive")
    assert tokens == ["r&d", "<", "x\x01", "y"]
    assert constraints.translations == [
        (2, 3, ["a", "||", "b"], 1, "inclusive"),
        (2, 3, ["|", "&"], 1, "inclusive"),
    ]


def test_reader_ignore_mode_keeps_zones_and_walls():
    _, constraints = parse_line('<zone>a <n translation="x">b</n></zone> <wall/> c', "ignore")
    assert constraints == Constraints([], [(0, 2)], [2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a < b", '"<" in column 3 has no ">"'),
        ("<n>a", "<n> is not closed"),
        ("a</n>", "</n> has no opening tag"),
        ("<n><zone>a</n></zone>", "<zone> is closed by </n>"),
        ("<n>a</n/>", "both a closing and an empty tag"),
        ("<n translation=x>a</n>", "invalid tag"),
        ('<n translation="x" translation="y">a</n>', "duplicate attribute"),
        ('<n translation="x||">a</n>', "empty translation"),
        ('<n translation="x||y" prob="1">a</n>', "got 1 for 2"),
        ('<n translation="x" prob="0,5">a</n>', "prob must be numbers"),
        ('<n translation="x" prob="-1">a</n>', "finite and non-negative"),
        ('<n translation="x" prob="inf">a</n>', "finite and non-negative"),
        ('<n translation="x" span="0-1"/> a', "span must be"),
        ('<n translation="x" span="1-0"/> a b', "span must be"),
        ('<zone span="first"/> a', "span must be"),
        ("a <zone/>", "at least one token"),
        ("<ne>a b</ne>", "must contain 1 token"),
        ('<weight-overwrite weights="LM0= 1"/> a', "not supported"),
    ],
)
def test_reader_rejects_invalid_markup_with_location(line, message):
    with pytest.raises(ValidationError, match=f"^line 3: .*{message}"):
        parse_line(line)


def test_reader_from_config_reads_mode_and_brackets():
    config = CONFIG.with_sections({"xml-input": ["inclusive"], "xml-brackets": ["{{ }}"]})
    line = XmlReader.from_config(config).parse_line('< {{n translation="<b>"}}a{{/n}}', "line 1")
    assert line.split_tokens() == (["<", "a"], Constraints([(1, 2, ["<b>"], 1, "inclusive")], [], []))
    assert XmlReader.from_config(config, "ignore").mode == "ignore"
    assert XmlReader.from_config(config, "pass-through") is None
    assert XmlReader.from_config(CONFIG) is None


@pytest.mark.parametrize(
    ("sections", "mode", "message"),
    [
        ({"xml-input": ["exclusiv"]}, None, r"moses.ini: unknown \[xml-input\].*'exclusive'"),
        ({}, "strict", "unknown `xml_input`"),
        ({"xml-brackets": ["{{"]}, "ignore", r"\[xml-brackets\] must have 2"),
    ],
)
def test_reader_from_config_rejects_invalid_settings(sections, mode, message):
    with pytest.raises(ValidationError, match=message):
        XmlReader.from_config(CONFIG.with_sections(sections), mode)


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("policy", [OverlapPolicy.EXCLUSIVE, OverlapPolicy.INCLUSIVE, OverlapPolicy.CONSTRAINT])
def test_markup_round_trip(policy, escaped):
    rng = random.Random(1)
    for _ in range(100):
        tokens = rng.choices([token for token in SPECIAL_TOKENS if escaped or token != "&amp;"], k=5)
        expected = draw_constraints(rng, len(tokens), policy)
        if not expected or (not escaped and "&amp;" in repr(expected)):  # that token needs an escaped model
            continue
        plain_input = MosesInput(Corpus.from_sentences([tokens]).to_bytes(escaped), CONFIG)
        content, config = add_markup(plain_input, [expected], escaped)
        actual_tokens, actual = XmlReader.from_config(config).parse_line(content.decode()[:-1], "").split_tokens()
        assert actual_tokens == tokens
        assert sorted(actual.translations) == sorted(expected.translations)
        assert policy != OverlapPolicy.CONSTRAINT or actual.translations == expected.translations
        assert sorted(actual.zones) == sorted(expected.zones)
        assert [(wall, actual.get_wall_scope(wall, 5)) for wall in actual.walls] == [
            (wall, expected.get_wall_scope(wall, 5)) for wall in expected.walls
        ]


def test_writer_replaces_unlimited_distortion_by_sentence_length():
    plain_input = MosesInput(b"a b c\n", replace(CONFIG, sections={}))
    assert add_markup(plain_input, [Constraints(walls=[1])], True).config.get_integer("distortion-limit", -1) == 3
    assert add_markup(plain_input, [Constraints()], True) is plain_input


@pytest.mark.parametrize(
    ("translations", "is_moses2", "message"),
    [
        ([(0, 1, [])], False, "empty forced translation"),
        ([(0, 21, ["x"])], False, r"covers 21 tokens, but \[max-phrase-length\] is 20"),
        ([(0, 1, ["x"]), (1, 2, ["y"], 1, OverlapPolicy.INCLUSIVE)], False, "got exclusive and inclusive"),
        ([(0, 1, ["x"]), (0, 1, ["y"])], True, "moses2 supports no alternative"),
        ([(0, 1, ["x"], 0.5, OverlapPolicy.INCLUSIVE)], True, "moses2 supports no alternative"),
    ],
)
def test_writer_rejects_constraints_that_moses_cannot_apply(translations, is_moses2, message):
    constraints = Constraints([ForcedTranslation(*fields) for fields in translations])
    with pytest.raises(ValidationError, match=message):
        add_markup(MosesInput(b"a " * 20 + b"a\n", CONFIG), [constraints], True, is_moses2)


def test_writer_omits_constant_probability_for_moses2():
    constraints = Constraints([ForcedTranslation(0, 1, ["x"], 0.1, OverlapPolicy.STRICT)])
    assert add_markup(MosesInput(b"a\n", CONFIG), [constraints], True, True).content == b'<n translation="x"> a </n>\n'


def test_constrain_order_keeps_the_tokens_of_each_constraint():
    rng = random.Random(1)
    for _ in range(2_000):
        length = rng.randint(2, 9)
        constraints = draw_constraints(rng, length)
        order, mapped = constrain_order(rng.sample(range(length), length), constraints)
        assert sorted(order) == list(range(length))
        spans = zip([*constraints.translations, *constraints.zones], [*mapped.translations, *mapped.zones], strict=True)
        for (start, end, *_), (new_start, new_end, *_) in spans:
            assert sorted(order[new_start:new_end]) == list(range(start, end))
        for wall, new_wall in zip(constraints.walls, mapped.walls, strict=True):
            start, _ = constraints.get_wall_scope(wall, length)
            new_start, _ = mapped.get_wall_scope(new_wall, length)
            assert sorted(order[new_start:new_wall]) == list(range(start, wall))
        assert constrain_order(order, constraints)[0] == order


def test_constrain_order_moves_span_as_a_block():
    order, mapped = constrain_order([0, 2, 3, 1, 4], Constraints([ForcedTranslation(2, 4, ["x"])], walls=[4]))
    assert (order, mapped.translations[0][:2], mapped.walls) == ([0, 2, 3, 1, 4], (1, 3), [4])
