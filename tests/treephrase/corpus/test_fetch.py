"""The `fetch` command, against an HTTP server on loopback."""

import io
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import treephrase

FILES = {"europarl-v7.es-en.es": "Sí.\nNo.\n", "europarl-v7.es-en.en": "Yes.\nNo.\n"}


def create_archive(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return stream.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_extracts_only_the_corpus_and_downloads_once(cli, mirror, write, tmp_path):
    archive_path = write("site/es-en.tgz", create_archive({"../unrelated": "x", **FILES}))
    paths = cli("fetch", "europarl", "--pair", "EN-es", "--mirror", mirror, "-o", tmp_path / "out").stdout.split()
    assert [path[-3:] for path in paths] == [".en", ".es"]
    assert {path.name: path.read_text("utf-8") for path in (tmp_path / "out").iterdir()} == FILES
    assert not (tmp_path / "unrelated").exists()
    archive_path.unlink()
    assert treephrase.fetch("europarl", tmp_path / "out", pair="es-en", mirror=mirror)[0].suffix == ".es"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_archive(FILES)[:-20], "truncated"),
        (create_archive(FILES)[:-8] + bytes(8), "corrupt"),
        (b"<html>Log in</html>", "corrupt"),
        (create_archive(dict(list(FILES.items())[:1])), "contains no europarl-v7.es-en.en"),
        (create_archive(FILES | {"europarl-v7.es-en.en": "Yes.\n"}), "has 2 lines but"),
        (None, "cannot fetch .*es-en.tgz: File not found"),
    ],
    ids=range(6),
)
def test_failed_fetch_leaves_no_file(cli, mirror, write, tmp_path, content, message):
    write("site/es-en.tgz" if content else "site/other", content or b"")
    with pytest.raises((OSError, ValueError), match=message):
        treephrase.fetch("europarl", tmp_path / "out", pair="es-en", mirror=mirror)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("pair", "message"), [("es-fr", "must be English and one other"), ("zh-en", "choose from bg")])
def test_fetch_rejects_unavailable_language_pair(mirror, tmp_path, pair, message):
    with pytest.raises(ValueError, match=message):
        treephrase.fetch("europarl", tmp_path, pair=pair, mirror=mirror)
