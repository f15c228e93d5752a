import pytest

from moses_integration.alignment.word_alignment import WordAlignment
from tests.helpers import make_corpus


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["0-0", "0-1 2-0"], "line 2: '2-0' .*other direction"),
        (["0-0", "5-5"], "line 2: '5-5' is out of range for a sentence pair of 2 and 3"),
        (["0:0", "0-0"], "line 1: '0:0' is not an alignment point"),
        (["", ""], "contains no alignment points"),
        (["0-0"], "2 lines but .* 1"),
    ],
)
def test_read_rejects_invalid_alignment(write, lines, message):
    path = write("alignment", lines)
    with pytest.raises(ValueError, match=message):
        WordAlignment.read(path, make_corpus("a", "a b").lengths, make_corpus("x", "x y z").lengths)


def test_read_keeps_line_numbers_across_blocks(write, monkeypatch):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", 5)
    lines = ["0-0 1-1", "", "1-0", "0-1 1-1"]
    lengths = make_corpus(*["a b"] * 4).lengths
    assert WordAlignment.read(write("alignment", lines), lengths, lengths).format_lines().to_strings() == lines
    with pytest.raises(ValueError, match="line 4: '2-2'"):
        WordAlignment.read(write("alignment", [*lines[:3], "2-2"]), lengths, lengths)
