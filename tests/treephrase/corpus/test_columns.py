"""Selection of columns in tables and of fields in JSON Lines."""

import gzip
import json

import pytest

from treephrase.corpus.reader import read_parallel_text
from treephrase.errors import ValidationError

PAIRS = [("Open the file.", "Buka berkas itu."), ("It is late.", "Sudah larut.")]


def read_pairs(path, languages=("en", "id"), columns=(), target=None):
    return list(zip(*read_parallel_text(path, target, languages, columns).sides, strict=True))


def format_table(header, row_template):
    rows = (row_template.format(index=index, source=pair[0], target=pair[1]) for index, pair in enumerate(PAIRS))
    return [header, *rows]


def format_records(create_record):
    return [json.dumps(create_record(*pair)) for pair in PAIRS]


@pytest.mark.parametrize(
    ("header", "row_template", "target_language"),
    [
        ("id,source,target", "{index},{source},{target}", "id"),
        ("No,source,target", "{index},{source},{target}", "no"),
        ("sentence_id,en,Indonesian", "menu.open,{source},{target}", "id"),
        ("source_id,source,target", "s{index},{source},{target}", "es"),
        ("id,en,id", "{index},{source},{target}", "id"),
        ("id,en", "{target},{source}", "id"),
        ("no,en,target", "{target},{source},web", "no"),
        ("bam,eng", "{target},{source}", "bm"),
        ("bm,en", "{target},{source}", "bam"),
        ("tur,eng", "{target},{source}", "tr"),
        ("tur_Latn,eng_Latn", "{target},{source}", "tr"),
        ("Spanish (Spain),English (United States)", "{target},{source}", "es"),
        ("Spanish (Spain),Spanish (Mexico),English", "x,{target},{source}", "es-MX"),
        ("Source (Spanish),Target (English)", "{target},{source}", "es"),
        ("Türkisch,Englisch", "{target},{source}", "tur"),
    ],
)
def test_header_selects_columns(write, header, row_template, target_language):
    assert read_pairs(write("a.csv", format_table(header, row_template)), ("en", target_language)) == PAIRS


@pytest.mark.parametrize(
    ("header", "row_template", "message"),
    [
        ("id,en", "{index},{source}", "line 1: the column 'id' contains identifiers"),
        ("id,en,notes", "{index},{source},x", "contains identifiers"),
        ("id,source,target", "key,{source},{target}", "could be the column 'id' or 'target'"),
        ("en,Indonesian,ind", "{source},{target},{target}", "could be the column 'Indonesian' or 'ind'"),
        ("tur,eng", "{target},{source}", "the columns are 'tur', 'eng', not en and id"),
    ],
)
def test_ambiguous_header_is_rejected(write, header, row_template, message):
    with pytest.raises(ValidationError, match=message):
        read_pairs(write("a.csv", format_table(header, row_template)))


@pytest.mark.parametrize("first_row", [("Spanish", "español"), ("French", "francés"), ("end", "fin"), ("no", "no")])
def test_glossary_entry_is_not_a_header(write, first_row):
    pairs = [first_row, ("file", "archivo")]
    assert read_pairs(write("a.tsv", map("\t".join, pairs)), ("en", "es")) == pairs


@pytest.mark.parametrize(
    "create_record",
    [
        lambda source, target: {"translation": {"id": target, "en": source}},
        lambda source, target: {"id": "7", "translation": {"en": source, "id": target, "fr": None}},
        lambda source, target: {"translations": {"language": ["id", "en"], "translation": [target, source]}},
        lambda source, target: {"id": 7, "source": source, "target": target},
        lambda source, target: {"id": 7, "sentence_ind_Latn": target, "sentence_eng_Latn": source},
        lambda source, target: {"sourceLang": "eng", "sourceString": source, "targetString": target},
        lambda source, target: {"en": source, "translation": target},
    ],
)
def test_json_lines_layouts(write, create_record):
    assert read_pairs(write("train.json", format_records(create_record))) == PAIRS


def test_json_lines_containers(write):
    lines = format_records(lambda source, target: {"en": source, "id": target})
    unnamed = write("train", [lines[0], "", lines[1]])
    assert read_pairs(unnamed) == read_pairs(unnamed, target=unnamed) == PAIRS
    assert read_pairs(write("a.jsonl.gz", gzip.compress("\n".join(lines).encode()))) == PAIRS
    assert read_pairs(write("array.json", ["[", lines[0] + ",", lines[1], "]"])) == PAIRS
    with pytest.raises(ValidationError, match="train is JSON Lines"):
        read_pairs(write("train.en", ["a", "b"]), target=unnamed)


def test_json_lines_missing_text_and_line_breaks(write):
    lines = ['{"q": "a\\r\\nb"}', '{"q": null, "r": "c"}']
    assert read_pairs(write("a.jsonl", lines), columns=["q", "r"]) == [("a  b", ""), ("", "c")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"en": "a", "id": "b"}\n{"en": "c"', "line 2: expected one JSON object"),
        ("a.jsonl", '{"en": "a", "id": "b"}\n\n{"en": ["c"]}', "line 3: the field 'en' must be text"),
        ("a.jsonl", '{"translation": {"en": "a", "fr": "b"}}', "both en and id: its fields are 'en', 'fr'"),
        ("a.jsonl", '// exported\n{"en": "a", "id": "b"}', "line 1: expected one JSON object"),
        ("a.jsonl", '{"en": "a\\u0000", "id": "b"}', "line 1: the field 'en' has a NUL character"),
        ("a.json", '["a"]', "expected a JSON array of objects"),
        ("id.po", '# A comment\n#, fuzzy\n\nmsgid ""\nmsgstr ""\n', "is a gettext PO file"),
        ("id.mo", b"\xde\x12\x04\x95\0\0\0\0", "is a gettext MO file"),
        ("a.parquet", b"PAR1\x15\x04\x15\0", "is a Parquet or Arrow file"),
    ],
    ids=range(9),
)
def test_invalid_file_is_rejected(write, name, content, message):
    with pytest.raises(ValidationError, match=message):
        read_pairs(write(name, content))
