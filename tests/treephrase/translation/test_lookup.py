"""`lookup` on small tables."""

import json
import math
import subprocess
import sys

import pytest

import treephrase
from moses_integration.phrase_table import lookup
from treephrase.errors import ValidationError

TABLE = [
    "the house ||| la casa ||| 0.5 0.25 0.125 0.5 ||| 0-0 1-1 ||| 2 8 1 ||| |||",
    "the houses ||| las casas ||| 1 1 1 1 ||| 0-0 1-1 ||| 1 1 1 ||| |||",
    "the ||| the house ||| 1 1 1 1 ||| 0-0 ||| 1 1 1 ||| |||",
    "it &apos;s ||| es &quot; ||| 1 1 1 0 ||| 0-0 ||| 1 1 1 ||| |||",
    "the§la  house|||la cámara ||| 0.5 0.5 0.875 0.5 ||| 0-0 1-1 ||| 14 8 7 ||| |||",
]
CONFIG = """\
# treephrase: source-lang=en target-lang=es case=lower
[feature]
PhraseDictionaryMemory name=Main path=table
LexicalReordering name=Reordering type=wbe-msd-backward-fe path=reordering
[weight]
Main= 1 0 2 0
Reordering= 1 1 1
"""


@pytest.fixture
def config(write):
    write("table", TABLE)
    write("reordering", ["the house ||| la casa ||| 0.6 0.3 0.1"])
    return write("moses.ini", CONFIG)


@pytest.mark.parametrize("block_bytes", [7, 100, 10_000])
def test_lookup_lists_named_entries_best_first(config, monkeypatch, block_bytes):
    monkeypatch.setattr(lookup, "_BLOCK_BYTES", block_bytes)
    best, second = treephrase.lookup(config, " The  house", reordering=True)
    assert (best.source, best.target, best.reordering) == ("the§la house", "la cámara", {})
    assert second == treephrase.PhraseEntry(
        source="the house",
        target="la casa",
        score=pytest.approx(math.log(0.5 * 0.125**2)),
        scores={"p(f|e)": 0.5, "lex(f|e)": 0.25, "p(e|f)": 0.125, "lex(e|f)": 0.5},
        counts={"c(e)": 2, "c(f)": 8, "c(f,e)": 1},
        alignment="0-0 1-1",
        table="Main",
        provenance=[],
        reordering={"Reordering": {"previous-monotone": 0.6, "previous-swap": 0.3, "previous-discontinuous": 0.1}},
    )


@pytest.mark.parametrize(("phrase", "raw"), [("it 's", False), ("it &apos;s", False), ("It's", True)])
def test_lookup_matches_escaped_and_raw_phrases(config, phrase, raw):
    assert [entry.target for entry in treephrase.lookup(config, phrase, raw=raw)] == ['es "']


def test_lookup_ignores_byte_order_mark_and_carriage_returns(config, write):
    expected = treephrase.lookup(config, "the house")
    write("table", "\ufeff" + "\r\n".join(TABLE))
    assert treephrase.lookup(config, "the house") == expected


def test_lookup_rejects_bare_carriage_returns(config, write):
    write("table", "\r".join(TABLE))
    with pytest.raises(ValidationError, match="table: lines end in a bare CR"):
        treephrase.lookup(config, "the")


def test_lookup_names_provenance_of_added_pairs(write):
    indicators = {"x": "1 1", "y": "2.71828 1", "z": "1 2.71828", "other": "0.5 0.5"}
    table = write("table", [f"a ||| {target} ||| 1 1 1 1 {scores}" for target, scores in indicators.items()])
    provenances = [entry.provenance for entry in treephrase.lookup(table, "a")]
    assert provenances == [["base"], ["added"], ["base", "added"], []]


@pytest.mark.parametrize("combination", ["fill-up", "interpolate"])
def test_lookup_names_models_of_combined_table(write, tmp_path, combination):
    first = str(write("first", ["a ||| x ||| 1 1 1 1"]))
    second = str(write("my, second", ["a ||| x ||| 1 1 1 1", "a ||| y ||| 0.5 1 1 1"]))
    treephrase.combine([first, second], tmp_path / "out", combination=combination, provenance=True)
    provenances = [entry.provenance for entry in treephrase.lookup(tmp_path / "out" / "moses.ini", "a")]
    assert provenances == [[first] if combination == "fill-up" else [first, second], [second]]


def test_lookup_reports_line_of_malformed_entry(config, write):
    write("table", [*TABLE, "the ||| el ||| 1 1 x 1"])
    with pytest.raises(ValidationError, match="table, line 6: expected 4 non-negative numbers"):
        treephrase.lookup(config, "the")


def test_lookup_command_prints_columns_and_json(cli, config):
    result = cli("lookup", "-f", config, "the", "house", "--limit", 1)
    heading, row = (line.split() for line in result.stdout.splitlines())
    assert heading[:6] == ["target", "score", "p(f|e)", "lex(f|e)", "p(e|f)", "lex(e|f)"]
    assert row == "la cámara -0.960 0.5 0.5 0.875 0.5 14 8 7 0-0 1-1 Main".split()  # noqa: SIM905
    assert "1 of 2 entries" in result.stderr
    assert json.loads(cli("lookup", "-f", config, "the house", "--json").stdout)[1]["counts"]["c(f,e)"] == 1
    assert "no entry for 'house'" in cli("lookup", "-f", config, "house", status=1).stderr
    assert "must have at least one word" in cli("lookup", "-f", config, " ", status=1).stderr


def test_lookup_loads_no_heavy_library(config):
    code = "import sys, treephrase; treephrase.lookup(sys.argv[1], 'the', reordering=True); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, config], text=True).split()
    assert not {"numba", "numpy", "torch"} & set(modules)
