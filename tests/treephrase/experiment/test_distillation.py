"""Choosing a distilled system's teacher, and rejecting settings that cannot be distilled."""

import pytest

import treephrase
from treephrase.errors import ValidationError
from treephrase.experiment.experiment_file import make_experiment

EXISTING_MODEL = {"baseline": "moses.ini", "dev": ["dev.f", "dev.e"], "test": ["test.f", "test.e"]}


def create_experiment(**options):
    return make_experiment(**{"source": "f", "target": "e", "source_lang": "en", "target_lang": "es", **options})


def test_source_text_adds_distilled_to_the_default_systems():
    assert list(create_experiment(source_text="text").recipes) == [*create_experiment().recipes, "distilled"]


@pytest.mark.parametrize(
    ("options", "teacher"),
    [
        ({}, "rewrite-context"),
        ({"source_parser": "none"}, "context"),
        ({"source_trees": "trees", "input_trees": ["test.trees"]}, "context"),
        (EXISTING_MODEL, "context"),
        ({"teacher": "rewrite"}, "rewrite"),
    ],
)
def test_distilled_system_adds_its_teacher(options, teacher):
    recipes = create_experiment(systems=["distilled"], source_text="text", **options).recipes
    assert list(recipes) == ["baseline", teacher, "distilled"]
    assert recipes["distilled"].teacher == teacher


def test_read_experiment_resolves_source_text(write, tmp_path):
    path = write("e.toml", 'source = "f"\nsource_lang = "en"\ntarget_lang = "es"\nsource_text = ["a", "b"]\n')
    assert list(treephrase.read_experiment(path).training.source_text) == [tmp_path / "a", tmp_path / "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"systems": ["tree"], "source_text": "text"}, "add distilled to `systems`"),
        ({"source_limit": 10}, "add distilled to `systems`"),
        ({"systems": ["distilled"], "source_parser": "none"}, "makes its text from the source trees"),
        ({"systems": ["distilled"], "teacher": "distilled"}, "must be a system of this experiment"),
        ({"systems": ["distilled"], "teacher": "unknown"}, "got 'unknown'"),
        ({"systems": ["distilled"], "context": "words"}, "a distilled system is a plain model"),
    ],
)
def test_experiment_rejects_invalid_distillation(options, message):
    with pytest.raises(ValidationError, match=message):
        create_experiment(**options)
