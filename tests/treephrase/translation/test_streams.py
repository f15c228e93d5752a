"""`translate` on files and pipes with invalid lines or markup, and commands with a closed standard stream."""

import io
from types import SimpleNamespace

import pytest

import treephrase
from moses_integration.config.reader import build_default_config
from treephrase.cli import main
from treephrase.model_directory import write_config

INVALID_LINES = {"too many tokens": b"a " * 2001, "not UTF-8": b"\xe9", "NUL": b"a\0"}


@pytest.fixture
def config(write):
    table = write("model/table", ["a ||| x ||| 1 1 1 1"])
    write_config(table.with_name("moses.ini"), build_default_config([table], 4, None, None))
    return table.with_name("moses.ini")


@pytest.mark.parametrize("invalid_line", INVALID_LINES.values(), ids=INVALID_LINES)
def test_invalid_line_rejects_file_and_truncates_stream(cli, config, write, invalid_line):
    text = b"a\n" * 50 + invalid_line + b"\na\n"
    command = "translate", "-f", config, "--trust-input"
    from_file = cli(*command, write("text", text), status=1)
    from_stream = cli(*command, text=text, status=1)
    assert (from_file.stdout, from_stream.stdout) == ("", "x\n" * 50)
    assert "line 51" in from_file.stderr
    assert "line 51" in from_stream.stderr


def test_invalid_line_in_stream_creates_no_output_file(cli, config, tmp_path):
    for option in ("--output", "--for-moses"):
        cli("translate", "-f", config, "--trust-input", option, tmp_path / "result", text="a\n" + "a " * 2001, status=1)
        assert not (tmp_path / "result").exists()


@pytest.mark.parametrize("first_line", ["<!DOCTYPE html>", "<doc a>", "<seg a>"])
def test_non_wmt_markup_is_translated_without_buffering(config, monkeypatch, first_line):
    output = io.BytesIO()
    line_counts = []
    chunks = [b"", b"a\n", f"{first_line}\n".encode()]

    def read_chunk(size):
        line_counts.append(output.getvalue().count(b"\n"))
        return chunks.pop()

    pipe = SimpleNamespace(buffer=SimpleNamespace(read1=read_chunk), fileno=output.fileno)
    monkeypatch.setattr("sys.stdin", pipe)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(output))
    treephrase.translate(config, trust_input=True)
    assert line_counts == [0, 1, 2]


@pytest.mark.parametrize(
    ("stream", "command"),
    [
        ("stdin", "translate -f model/moses.ini"),
        ("stdin", "train-lm - -o lm"),
        ("stdin", "evalb - text"),
        ("stdout", "translate -f model/moses.ini text"),
    ],
)
def test_closed_standard_stream_reports_error(config, write, monkeypatch, capsys, stream, command):
    monkeypatch.chdir(write("text", ["a"]).parent)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(f"sys.{stream}", None)
        main(command.split())
    assert f"standard {stream.removeprefix('std')}put: it is closed" in capsys.readouterr().err
