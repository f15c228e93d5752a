"""Translating with a glossary."""

import pytest

import treephrase
from treephrase.errors import ValidationError

TERMS = [
    "report\tpropuesta E/S",
    "Commission\tjunta rectora",
    "Commission\tComisión",
    "psql\tpsql",
    "the new important proposal\tplan B",
    "new rules\tcódigo ACME",
]


@pytest.fixture
def glossary(write):
    return write("terms.tsv", TERMS)


@pytest.mark.parametrize("model", ["model", "rewriting-model"])
def test_translator_spells_terms_as_the_glossary_does(demo, glossary, model):
    translator = treephrase.Translator(demo / model / "moses.ini", glossary=glossary)
    assert translator.translate("We support the report.") == "Apoyamos la propuesta E/S."
    assert translator.translate(["Report", "psql"]) == ["Propuesta E/S", "psql"]
    assert translator.translate("We support the new important proposal.") == "Apoyamos plan B."
    assert "código ACME" in translator.translate("We support the new rules.")


def test_translator_chooses_among_alternatives_and_keeps_other_lines(demo, glossary):
    config = demo / "model" / "moses.ini"
    lines = ["The Commission supports the proposal.", "We support the proposal."]
    expected = treephrase.Translator(config).translate(lines)
    assert "Comisión" in expected[0]
    assert treephrase.Translator(config, glossary=glossary).translate(lines) == expected


def test_translator_forces_a_term_longer_than_the_maximum_phrase_length(demo, write):
    term = " ".join(["we support the report"] * 7)
    translator = treephrase.Translator(demo / "model" / "moses.ini", glossary=write("terms.tsv", f"{term}\tlema"))
    assert translator.translate(f"{term}.") == "Lema."


def test_translate_command_applies_glossary_to_tokenized_input(cli, demo, glossary):
    options = "-q", "-f", demo / "model" / "moses.ini", "--glossary", glossary
    assert cli("translate", *options, text="we support the report .\n").stdout == "apoyamos la propuesta e / s .\n"


def test_translate_rejects_glossary_as_output(demo, glossary, write):
    with pytest.raises(ValidationError):
        treephrase.translate(demo / "model" / "moses.ini", write("text", "a\n"), glossary, glossary=glossary)
    assert glossary.read_text("utf-8").splitlines() == TERMS


@pytest.mark.parametrize("model", ["model", "rewriting-model"])
def test_external_moses_uses_terms(demo, glossary, moses, model):
    translator = treephrase.Translator(demo / model / "moses.ini", glossary=glossary, moses=moses)
    assert translator.translate("We support the report.") == "Apoyamos la propuesta E/S."


def test_translator_translates_each_occurrence_of_a_term(demo, write):
    glossary = write("terms.tsv", ["the\tinforme", "report\tinforme"])  # the entry "the report" has only one
    translator = treephrase.Translator(demo / "model" / "moses.ini", glossary=glossary)
    assert translator.translate("We support the report.").count("informe") == 2
