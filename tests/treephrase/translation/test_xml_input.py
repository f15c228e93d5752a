"""XML input through `translate`, `Translator` and `tune`, against the stored output of Moses."""

import subprocess
import tarfile
from collections import defaultdict

import pytest

import treephrase
from moses_integration.config.reader import build_default_config
from moses_integration.decoder.external_moses import find_moses
from moses_integration.runtime.io import read_lines
from tests.conftest import ROOT
from tests.moses_integration.decoder.test_decoder import iter_nbest_entries
from tests.moses_model import unpack_moses_model
from treephrase.errors import ValidationError
from treephrase.model_directory import write_config

MODES = ["exclusive", "inclusive", "constraint", "ignore"]
RAW_OPTIONS = {"source_lang": "en", "target_lang": "es", "case": "lower"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The directory of Moses' model and of its output for XML input; see fixtures/README.md."""
    directory = unpack_moses_model(tmp_path_factory.mktemp("xml"))
    with tarfile.open(ROOT / "tests" / "fixtures" / "moses-xml-input.tar.xz") as archive:
        archive.extractall(directory)
    entries = read_lines(directory / "phrase-table")
    del entries[::5]
    (directory / "pruned-table").write_text("\n".join([*entries, ""]), "utf-8")
    return directory


@pytest.fixture
def config(write):
    entries = ["the ||| el", "file ||| archivo", "opens ||| abre", ". ||| ."]
    table = write("model/table", [f"{entry} ||| 0.5 0.5 0.5 0.5" for entry in entries])
    write_config(table.with_name("moses.ini"), build_default_config([table], 4, None, None))
    return table.with_name("moses.ini")


def read_nbest_lists(path):
    lists = defaultdict(dict)
    for sentence_id, words, values, total, _ in iter_nbest_entries(path):
        lists[sentence_id][" ".join(words)] = total, values
    return lists


def assert_same_nbest_lists(actual_path, expected_path, min_length):
    """Assert the same best translations, scores by rank, and feature values. Later ties can be in any order."""
    actual_lists, expected_lists = read_nbest_lists(actual_path), read_nbest_lists(expected_path)
    assert actual_lists.keys() == expected_lists.keys()
    for sentence_id, expected in expected_lists.items():
        actual = actual_lists[sentence_id]
        expected_totals = [total for total, _ in expected.values()]
        assert len(actual) >= min(min_length, len(expected))
        assert next(iter(actual)) == next(iter(expected))
        assert [total for total, _ in actual.values()] == pytest.approx(
            expected_totals[: len(actual)], abs=1e-3, rel=1e-5
        )
        for text, (total, values) in actual.items():
            if text in expected:
                assert values == {name: pytest.approx(row, abs=1e-3) for name, row in expected[text][1].items()}
            else:
                assert total == pytest.approx(expected_totals[-1], abs=1e-3, rel=1e-5)


@pytest.mark.parametrize("mode", [*MODES, "pass-through"])
def test_nbest_lists_equal_moses(cli, model, tmp_path, mode):
    text = model / ("input.en" if mode in MODES else "pass-through.en")
    options = "--xml-input", mode, "--pop-limit", 5_000, "--n-best-list", tmp_path / "nbest", 5, "--trust-input"
    cli("translate", "-f", model / "xml.ini", text, *options)
    assert_same_nbest_lists(tmp_path / "nbest", model / f"{mode}.nbest", min_length=5)


@pytest.mark.parametrize("mode", MODES)
def test_external_moses_applies_markup(original_moses, model, tmp_path, mode):
    options = {"xml_input": mode, "n_best_list": (tmp_path / "nbest", 1), "moses": original_moses}
    treephrase.translate(model / "xml.ini", model / "input.en", tmp_path / "output", **options)
    assert_same_nbest_lists(tmp_path / "nbest", model / f"{mode}.nbest", min_length=1)


def test_exported_files_keep_markup(original_moses, model, tmp_path):
    treephrase.translate(model / "xml.ini", model / "input.en", xml_input="constraint", for_moses=tmp_path)
    command = [find_moses(original_moses), "-f", tmp_path / "moses.ini", "-n-best-list", tmp_path / "nbest", "1"]
    subprocess.run(command, input=(tmp_path / "input").read_bytes(), capture_output=True, check=True)
    assert_same_nbest_lists(tmp_path / "nbest", model / "constraint.nbest", min_length=1)


def test_config_section_sets_default_mode(cli, config):
    text = 'the <n translation="fichero">file</n>\n'
    assert "&lt;n" in cli("translate", "-f", config, text=text).stdout
    config.write_text(config.read_text() + "[xml-input]\nexclusive\n")
    assert cli("translate", "-f", config, text=text).stdout == "el fichero\n"
    assert cli("translate", "-f", config, "--xml-input", "ignore", text=text).stdout == "el archivo\n"
    assert treephrase.Translator(config, raw=False).translate(text) == "el fichero\n"


@pytest.mark.parametrize("invalid_line", ["<n>file", f"<n translation='x'>{'file ' * 21}</n>", "<wall/>" + "a " * 2001])
def test_invalid_markup_rejects_file_and_truncates_stream(cli, config, write, invalid_line):
    text = "<zone>file</zone>\n" * 3 + f"{invalid_line}\nfile\n"
    command = "translate", "-f", config, "--xml-input", "exclusive"
    from_file = cli(*command, write("text", text), status=1)
    from_stream = cli(*command, text=text, status=1)
    assert (from_file.stdout, from_stream.stdout) == ("", "archivo\n" * 3)
    assert "text, line 4" in from_file.stderr
    assert "line 4" in from_stream.stderr


def test_translator_reports_line_of_invalid_markup(config):
    with pytest.raises(ValidationError, match="line 2: malformed markup"):
        treephrase.Translator(config, raw=False, xml_input="ignore").translate(["file", "file</n>"])


def test_markup_survives_byte_order_mark_and_crlf(cli, config, write):
    path = write("text", b'\xef\xbb\xbf<n translation="x">file</n>\r\n\r\nthe <wall/>\r\n<wall/>\r\n')
    assert cli("translate", "-f", config, "--xml-input", "exclusive", path).stdout == "x\n\nel\n\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('The <n translation="PDF de iPhone">file</n> opens.', "El PDF de iPhone abre."),
        ('<n translation="fichero">File</n>. The <n translation="Fichero">file</n>.', "Fichero. El Fichero."),
        ('The <n translation="R&amp;D">file</n>opens', "El R&D abre"),
        ('The <n translation="x">file. The file</n> opens. The <n translation="y">file</n>.', "El x abre. El y."),
        ('The \u200bfile. The <n translation="x" span="4"/>file &lt;b&gt;', "El archivo. El x <b>"),
    ],
)
def test_raw_markup_keeps_spelling_and_positions(config, text, expected):
    assert treephrase.Translator(config, xml_input="exclusive", **RAW_OPTIONS).translate(text) == expected


def test_input_only_writes_markup_with_line_positions(cli, config):
    options = "--raw", "--source-lang", "en", "--target-lang", "es", "--case", "lower", "--xml-input", "inclusive"
    text = 'The file. The <n translation="X" prob="0.5">file</n><wall/>.\n'
    result = cli("translate", "-f", config, "--input-only", *options, text=text)
    assert result.stdout == 'the file . the <n translation="x" prob="0.5"> file </n> <wall/> .\n'


def test_tune_applies_markup_under_config_section(config, write, tmp_path):
    config.write_text(config.read_text() + "[xml-input]\nexclusive\n")
    source = write("dev.en", ['the <n translation="fichero">file</n> opens .'])
    tuned = treephrase.tune(config, source, write("dev.es", ["el fichero abre ."]), tmp_path / "out.ini", iterations=1)
    assert tuned.bleu == pytest.approx(100)
