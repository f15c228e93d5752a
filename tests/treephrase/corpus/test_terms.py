"""Reading glossaries."""

import pytest

import treephrase
from treephrase.corpus.terms import read_terms
from treephrase.errors import ValidationError

LANGUAGES = "en", "es"
TERMS = ["cluster", "cluster", "data file"], ["clúster", "clústeres", "archivo de datos"]
TBX_2 = """<?xml version="1.0"?><martif type="TBX"><text><body>
<termEntry>
  <langSet xml:lang="en-US"><tig><term>cluster</term></tig></langSet>
  <langSet xml:lang="es">
    <tig><term>clúster</term></tig>
    <tig><term>racimo</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote></tig>
    <ntig><termGrp><term>clústeres</term></termGrp></ntig>
  </langSet>
</termEntry>
<termEntry><langSet xml:lang="en-US"><tig><term>untranslated</term></tig></langSet></termEntry>
<termEntry>
  <langSet xml:lang="de"><tig><term>Datei</term></tig></langSet>
  <langSet xml:lang="es"><tig><term>archivo de
     <hi>datos</hi></term></tig></langSet>
  <langSet xml:lang="en-US"><tig><term>data file</term></tig></langSet>
</termEntry></body></text></martif>"""
TBX_3 = (
    TBX_2.replace('<martif type="TBX"', '<tbx xmlns="urn:iso:std:iso:30042:ed-2"')
    .replace("martif", "tbx")
    .replace("termEntry", "conceptEntry")
    .replace("langSet", "langSec")
    .replace("ntig", "termSec")
    .replace("tig", "termSec")
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.tsv", "cluster\tclúster\ncluster\tclústeres\n\nindex\t\ndata file \tarchivo de datos"),
        ("terms.csv", '\ufeffes;note;en\r\nclúster;"a;b";cluster\r\nclústeres;;cluster\r\narchivo de datos;;data file'),
        ("terms.txt", "cluster ||| clúster ||| 3\ncluster ||| clústeres ||| 1\ndata file ||| archivo de datos ||| 1\n"),
        ("terms.tbx", TBX_2),
        ("terms.tbx", TBX_3),
    ],
)
def test_read_terms_gives_the_same_pairs_in_each_format(write, name, content):
    assert read_terms(write(name, content), LANGUAGES) == TERMS


@pytest.mark.parametrize("name", ["terms.tsv", "terms.csv", "terms.txt"])
def test_read_terms_accepts_the_output_of_extract(write_treebank, tmp_path, name):
    treebank = write_treebank([("-v option", "opción -v", [[0, 2, 0, 2]])])
    treephrase.extract(treebank, tmp_path / name)
    assert read_terms(tmp_path / name, LANGUAGES) == (["-v option"], ["opción -v"])


@pytest.mark.parametrize(
    ("name", "content", "languages", "message"),
    [
        ("terms.tsv", "", LANGUAGES, "contains no term"),
        ("terms.tsv", "cluster\tclúster\nindex\n", LANGUAGES, "line 2: expected 2 columns"),
        ("terms.tsv", "cluster\tclúster\tnoun\n", LANGUAGES, "line 1: .*source and target in a header$"),
        ("terms.tsv", "en\tes\ncluster\tclúster\n", None, "records no languages"),
        ("terms.tbx", TBX_2, None, "records no languages"),
        ("terms.tbx", TBX_2, ("en", "fr"), "its languages are de, en-us, es"),
        ("terms.tbx", TBX_2[:200], LANGUAGES, "not a well-formed TBX file: .*line"),
    ],
)
def test_read_terms_rejects_invalid_file(write, name, content, languages, message):
    with pytest.raises(ValidationError, match=message):
        read_terms(write(name, content), languages)
