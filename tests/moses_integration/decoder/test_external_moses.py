"""The configuration and the input that an external Moses is given, tested with a mock program."""

import sys

import pytest

from moses_integration.config.reader import build_default_config, read_config
from moses_integration.decoder.external_moses import ExternalMosesDecoder
from moses_integration.decoder.source import Constraints, ForcedTranslation, OverlapPolicy, SourceBatch
from moses_integration.runtime.validation import ValidationError
from tests.helpers import make_corpus

MOCK_MOSES = f"""#!{sys.executable} -S
import sys
arguments = sys.argv
with open(arguments[0] + ".log", "w") as log:
    log.write(" ".join(arguments) + "\\n" + open(arguments[arguments.index("-f") + 1]).read())
with open(arguments[arguments.index("-n-best-list") + 1], "w") as n_best:
    for index, line in enumerate(sys.stdin.read().splitlines()):
        print(index, "|||", line.upper(), "|0-0| ||| WordPenalty0= -1 ||| 1", file=n_best)
"""
"""A script that logs its arguments and its configuration, and translates to upper case."""

IO_SECTIONS = {
    "input-file": "other.txt",
    "start-translation-id": "7",
    "placeholder-factor": "1",
    "xml-input": "exclusive",
    "report-all-factors": "1",
    "report-all-factors-in-n-best": "1",
    "labeled-n-best-list": "0",
    "report-segmentation-enriched": "1",
    "print-id": "1",
    "print-alignment-info": "1",
    "output-hypo-score": "1",
    "translation-details": "/dev/stdout",
    "show-weights": "1",
}


@pytest.fixture
def create_mock_decoder(write, tmp_path):
    """Return a function that creates a decoder for the mock, with `sections` appended to its moses.ini."""
    program = write("moses", MOCK_MOSES)
    program.chmod(0o755)
    config = build_default_config([write("table", ["a ||| x ||| 1 1 1 1"])], 4, None, None)
    return lambda sections: ExternalMosesDecoder(
        read_config(write("moses.ini", [*config.format_lines(tmp_path), sections])), program
    )


def test_moses_config_keeps_only_search_sections(create_mock_decoder, tmp_path):
    sections = {**IO_SECTIONS, "drop-unknown": "1", "output-factors": "0\n1"}
    decoder = create_mock_decoder("".join(f"[{name}]\n{value}\n" for name, value in sections.items()))
    assert list(decoder.translate(make_corpus("a")).text) == [["A"]]
    log = (tmp_path / "moses.log").read_text()
    assert [name for name in IO_SECTIONS if f"[{name}]" in log] == []
    assert "[drop-unknown]\n1\n" in log
    assert "[output-factors]\n0\n\n" in log


def test_empty_sections_are_ignored(create_mock_decoder, tmp_path):
    create_mock_decoder("[lminimum-bayes-risk]\n[minimum-bayes-risk]\n[search-algorithm]").translate(make_corpus("a"))
    assert " 1 distinct -search-algorithm 1 " in (tmp_path / "moses.log").read_text()


def test_lattice_input_is_rejected(create_mock_decoder):
    with pytest.raises(ValidationError, match=r"\[inputtype\] must be 0"):
        create_mock_decoder("[inputtype]\n2")


def test_constraints_are_passed_as_xml_input(create_mock_decoder, tmp_path):
    forced = ForcedTranslation(0, 1, ["x"], policy=OverlapPolicy.STRICT)
    batch = SourceBatch.from_corpus(make_corpus("a", "", "a a"))
    batch = batch.with_constraints([Constraints(), Constraints(), Constraints([forced], walls=[1])])
    lists = create_mock_decoder("[xml-input]\nignore\n[xml-brackets]\n{{ }}").translate(batch)
    assert list(map(" ".join, lists.text)) == ["A", "", '<N TRANSLATION="X"> A </N> <WALL/> A']
    log = (tmp_path / "moses.log").read_text()
    assert "[xml-input]\nexclusive\n" in log
    assert "[xml-brackets]" not in log
