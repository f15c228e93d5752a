import inspect
import pickle
from dataclasses import fields, replace
from typing import get_type_hints

import pytest

import treephrase
from treephrase.errors import ValidationError
from treephrase.experiment.experiment_file import ExperimentOverrides

CORPUS = 'source = "a.en"\ntarget = "a.es"\nsource_lang = "en"\ntarget_lang = "es"\n'


@pytest.fixture
def experiment():
    return treephrase.Experiment("a.en", "a.es", "en", "es", runs=5, metrics=["chrf"], lm="lm.arpa")


def test_groups_hold_the_constructor_keywords(experiment):
    groups = [getattr(experiment, field.name) for field in fields(experiment) if not field.init]
    grouped = {field.name: getattr(group, field.name) for group in groups for field in fields(group)}
    options = experiment.get_options()
    assert options.keys() - grouped.keys() == {"systems", "outside", "export", "lowercase", "glossary"}
    assert grouped == {name: options[name] for name in grouped}


def test_replace_rebuilds_and_validates_the_groups(experiment):
    changed = replace(experiment, runs=2)
    assert (changed.runs, changed.tuning.runs, experiment.tuning.runs) == (2, 2, 5)
    assert pickle.loads(pickle.dumps(changed)).tuning == changed.tuning
    with pytest.raises(ValidationError, match="`lm` or `lm_text`"):
        replace(experiment, lm_text="text")


def test_recorded_options_reproduce_the_experiment(experiment):
    assert treephrase.Experiment(**experiment.get_options()) == replace(experiment, systems=experiment.recipes)


def test_overrides_match_the_fields_of_experiment_and_recipe(experiment):
    annotations = get_type_hints(treephrase.Experiment)
    expected = {name: annotations[name] for name in experiment.get_options()} | get_type_hints(treephrase.Recipe)
    actual = get_type_hints(ExperimentOverrides)
    del expected["systems"], actual["systems"], actual["custom"]
    assert actual == expected


def test_read_experiment_resolves_only_paths(write, tmp_path):
    keys = 'source_parser = "none"\ntarget_parser = "none"\nlex = "lex"\ncolumns = ["en", "es"]\nsystems = []\n'
    experiment = treephrase.read_experiment(write("x.toml", CORPUS + keys))
    assert (experiment.source, experiment.lex) == (tmp_path / "a.en", tmp_path / "lex")
    assert (experiment.source_parser, experiment.source_lang, experiment.columns) == ("none", "en", ["en", "es"])


def test_read_experiment_accepts_recipes_as_an_override(write):
    recipes = {"plain": treephrase.recipe("baseline"), "tree": treephrase.recipe("tree", weight=4)}
    assert treephrase.read_experiment(write("x.toml", CORPUS), systems=recipes).recipes == recipes


@pytest.mark.parametrize("name", [name for name in treephrase.__all__ if name != "SYSTEMS"])
def test_public_signature_has_no_untyped_keywords(name):
    parameters = inspect.signature(getattr(treephrase, name)).parameters.values()
    assert all("Unpack" in str(item.annotation) for item in parameters if item.kind is item.VAR_KEYWORD)
