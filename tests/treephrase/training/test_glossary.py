"""Writing a glossary as a phrase table."""

import pytest

import treephrase
from moses_integration.config.reader import read_config


@pytest.fixture
def augmented(cli, plain_model, write, tmp_path):
    """A model with a glossary table, which has replaced an earlier one."""
    cli("augment", plain_model, "--glossary", write("old.tsv", "support\tvetamos"), "-o", tmp_path / "old")
    glossary = write("new.tsv", ["Report\tPropuesta", "new report\treseña", "new\tflamante"])
    cli("augment", tmp_path / "old" / "moses.ini", "--glossary", glossary, "-o", tmp_path / "new")
    return tmp_path / "new" / "moses.ini"


def assert_terms_are_preferred(translator):
    translations = translator.translate(["we support the report .", "we support the new report ."])
    assert translations == ["apoyamos la propuesta .", "apoyamos la reseña ."]


def test_augment_adds_a_preferred_table_and_keeps_the_original(augmented, plain_model):
    config = read_config(augmented)
    original_table, glossary_table = config.tables
    assert config.get_file(original_table).parent == plain_model.parent
    assert not config.is_tuneable(glossary_table)
    assert_terms_are_preferred(treephrase.Translator(augmented, raw=False))


def test_stock_moses_prefers_the_glossary_table(augmented, moses):
    assert_terms_are_preferred(treephrase.Translator(augmented, raw=False, moses=moses))
