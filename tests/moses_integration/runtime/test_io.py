import gzip
import lzma
import os
from types import SimpleNamespace

import pytest

from moses_integration.runtime.io import read_blocks, read_lines
from moses_integration.text.corpus import Corpus

TEXT = "él &apos;s\n\nb\u00a0c\u2028 d\re\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", TEXT.encode()),
        ("windows", b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode()),
        ("no-final-newline", TEXT[:-1].encode()),
        ("extra-whitespace", TEXT.replace(" ", " \t ").replace("\n", " \n").encode()),
        ("text.gz", gzip.compress(TEXT.encode())),
        ("text.xz", lzma.compress(TEXT.encode())),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_read_blocks_normalizes_file_variants(write, monkeypatch, name, content, block_bytes):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", block_bytes)
    assert list(Corpus.read(write(name, content))) == [["él", "'s"], [], ["b\u00a0c\u2028", "d\re"]]


def test_read_blocks_eager_yields_available_lines(monkeypatch, write):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as pipe, os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=pipe))
        blocks = read_blocks("-", eager=True)
        for line_number in (1, 2):
            writer.write(b"a b\r\n")
            assert next(blocks) == (line_number, b"a b\n")
    for name, compress in (("a.gz", gzip.compress), ("a.xz", lzma.compress)):
        assert list(read_blocks(write(name, compress(b"a\nb")), eager=True)) == [(1, b"a\nb\n")]


def test_read_lines_reports_line_of_invalid_utf8(write):
    with pytest.raises(ValueError, match=r"latin, line 2: .*UTF-8"):
        read_lines(write("latin", "a\nél\n".encode("latin-1")))
    with pytest.raises(ValueError, match=r"utf16, line 1: .*UTF-8"):
        read_lines(write("utf16", "a\n".encode("utf-16-le")))


@pytest.mark.parametrize(("name", "compress"), [("text.gz", gzip.compress), ("text.xz", lzma.compress)])
def test_read_lines_rejects_truncated_archive(write, name, compress):
    with pytest.raises(ValueError, match="is corrupt or truncated"):
        read_lines(write(name, compress(b"a b\n" * 100)[:-12]))
