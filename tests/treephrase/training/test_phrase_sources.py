"""A registered phrase source takes part in `build_table` and `augment`."""

from dataclasses import fields

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import PHRASE_TABLE, REORDERING_TABLE, parse_table, read_architecture_example
from treephrase.errors import ValidationError
from treephrase.systems import Recipe, RecipeOverrides
from treephrase.training.phrase_sources import PHRASE_SOURCES


@pytest.fixture(autouse=True)
def register_number_source(monkeypatch):
    names = {}
    exec(read_architecture_example("create_number_source"), names)
    monkeypatch.setitem(PHRASE_SOURCES, "numbers", names["create_number_source"])


@pytest.fixture
def corpus_files(write):
    source = write("en", ["article 5", "article 7"])
    target = write("es", ["artículo cinco", "artículo 7"])
    return source, target, write("links", ["0-0 1-1"] * 2)


def test_registered_source_adds_weighted_pairs(corpus_files, tmp_path):
    system = treephrase.recipe("baseline", extra_sources="numbers=3")
    statistics = treephrase.build_table(*corpus_files, tmp_path / "model", system=system, threads=1)
    entries = parse_table(read_lines(tmp_path / "model" / PHRASE_TABLE))
    assert entries["5", "5"][:3] == [[1, 1, 0.75, 1], "0-0", "3 4 3"]
    assert entries["5", "cinco"][:3] == [[1, 1, 0.25, 1], "0-0", "1 4 1"]
    assert list(parse_table(read_lines(tmp_path / "model" / REORDERING_TABLE))) == list(entries)
    assert (statistics.added_types, statistics.shared_types) == (2, 1)


@pytest.mark.parametrize("combination", ["counts", "fill-up", "interpolate"])
def test_augment_with_registered_source_equals_build_table(corpus_files, tmp_path, combination):
    system = treephrase.recipe("baseline", extra_sources="numbers=3", combination=combination)
    treephrase.build_table(*corpus_files, tmp_path / "base", threads=1)
    treephrase.build_table(*corpus_files, tmp_path / "built", system=system, threads=1)
    model = tmp_path / "base" / "moses.ini"
    treephrase.augment(model, tmp_path / "augmented", corpus=corpus_files[:2], system=system, threads=1)
    for name in (PHRASE_TABLE, REORDERING_TABLE):
        assert read_lines(tmp_path / "augmented" / name) == read_lines(tmp_path / "built" / name)


def test_empty_source_changes_no_entry(write, tmp_path):
    files = write("en", ["the law"]), write("es", ["la ley"]), write("links", ["0-0 1-1"])
    for name, sources in (("base", ""), ("extended", "numbers")):
        system = treephrase.recipe("baseline", extra_sources=sources)
        treephrase.build_table(*files, tmp_path / name, system=system, threads=1)
    assert read_lines(tmp_path / "extended" / PHRASE_TABLE) == read_lines(tmp_path / "base" / PHRASE_TABLE)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("number", "did you mean 'numbers'"),
        ("numbers=0", "greater than 0"),
        ("numbers=x", "NAME=WEIGHT"),
        ("numbers,numbers", "distinct"),
        ("treebank", "distinct"),
    ],
)
def test_invalid_extra_sources_are_rejected(corpus_files, tmp_path, sources, message):
    with pytest.raises(ValidationError, match=message):
        treephrase.build_table(
            *corpus_files, tmp_path / "model", system=treephrase.recipe("baseline", extra_sources=sources)
        )


def test_recipe_overrides_match_recipe_fields():
    assert RecipeOverrides.__annotations__ == {field.name: field.type for field in fields(Recipe)}
