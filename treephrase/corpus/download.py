"""Downloading a public parallel corpus: the `fetch` command."""

import gzip
import tarfile
import urllib.request
import zlib
from contextlib import ExitStack
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, get_args
from urllib.error import URLError

from moses_integration.runtime.io import StrPath, validate_parallel
from moses_integration.runtime.validation import suggest_choice, validate_choice
from moses_integration.text.languages import is_language_code, resolve_language
from treephrase.defaults import EUROPARL_URL
from treephrase.errors import ValidationError
from treephrase.io.atomic import open_output
from treephrase.io.output_directory import OutputDirectory
from treephrase.progress import SILENT, Advance, Progress

CorpusName = Literal["europarl"]

_EUROPARL_LANGUAGES = (
    *("bg", "cs", "da", "de", "el", "es", "et", "fi", "fr", "hu"),
    *("it", "lt", "lv", "nl", "pl", "pt", "ro", "sk", "sl", "sv"),
)
_BLOCK_BYTES = 1 << 20
_MAX_FILE_BYTES = 4 << 30  # ten times the size of the largest Europarl file
_TIMEOUT_SECONDS = 60


def fetch(
    corpus: CorpusName, output: StrPath, *, pair: str, mirror: str = EUROPARL_URL, progress: Progress = SILENT
) -> tuple[Path, Path]:
    """Download a public parallel corpus, unless the output directory already has it.

    Args:
        corpus: The corpus; ``europarl`` is its release 7.
        output: The output directory.
        pair: Two language codes, one of them English, such as ``es-en`` or ``eng-fra``.
        mirror: The URL of the directory that has the archives.
        progress: Receives progress reports.

    Returns:
        The two files of raw text, in the order of `pair`.

    Raises:
        ValidationError: A parameter is invalid, or the archive lacks a side.
        OSError: The download failed or is corrupt.
    """
    validate_choice("corpus", corpus, get_args(CorpusName))
    languages = [resolve_language(code) if is_language_code(code) else code for code in pair.split("-")]
    if len(languages) != 2 or languages.count("en") != 1:
        raise ValidationError(f"`pair` must be English and one other language, as in es-en, got {pair!r}")
    other_language = languages[1 - languages.index("en")]
    if other_language not in _EUROPARL_LANGUAGES:
        suggestion = suggest_choice(other_language, _EUROPARL_LANGUAGES)
        raise ValidationError(f"`pair` must name a language of Europarl, got {other_language!r}; {suggestion}")
    if not mirror.startswith(("http://", "https://")):
        raise ValidationError(f"`mirror` must begin with https:// or http://, got {mirror!r}")
    files = [Path(output, f"europarl-v7.{other_language}-en.{language}") for language in languages]
    if missing_files := [file for file in files if not file.exists()]:
        with OutputDirectory(Path(output), "download", has_manifest=False).stage() as staging:
            staged_files = [staging.path / file.name for file in missing_files]
            _download_archive(f"{mirror.rstrip('/')}/{other_language}-en.tgz", files, staged_files, progress)
            staging.commit()
    else:
        progress.note(f"{output} already has this corpus")
    return files[0], files[1]


class _ProgressReader:
    """A wrapper of `stream` that passes the size of each read to `advance`."""

    def __init__(self, stream: IO[bytes], advance: Advance) -> None:
        self._stream = stream
        self._advance = advance

    def read(self, size: int = -1) -> bytes:
        """Read and return at most `size` bytes."""
        data = self._stream.read(size)
        self._advance(len(data))
        return data


def _download_archive(url: str, expected_files: list[Path], output_files: list[Path], progress: Progress) -> None:
    """Stream a gzipped tar archive, and write some of its members.

    No file gets its final name before gzip's CRC is verified, which detects corruption in transit but does not
    authenticate the archive. Members are matched by base name, so paths in the archive are never used.

    Args:
        url: The URL of the archive.
        expected_files: The two sides, which the archive must contain with equal line counts.
        output_files: Where to write the members with the same base names.
        progress: Receives the number of bytes read.
    """
    try:
        with ExitStack() as stack:
            response = stack.enter_context(urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS))
            outputs = {file.name: stack.enter_context(open_output(file)) for file in output_files}
            reader: Any = _ProgressReader(response, stack.enter_context(progress.task(f"fetch {url}", response.length)))
            decompressed = stack.enter_context(gzip.open(reader))
            archive = stack.enter_context(tarfile.open(fileobj=decompressed, mode="r|"))
            line_counts = _extract_members(archive, expected_files, outputs)
            while decompressed.read(_BLOCK_BYTES):  # gzip verifies the CRC at the end of the stream
                pass
            for file in expected_files:
                if not line_counts.get(file.name):
                    raise ValidationError(f"{url} contains no {file.name}")
            validate_parallel(*line_counts.items())
    except (URLError, HTTPException, ConnectionError, TimeoutError) as error:
        raise OSError(f"cannot fetch {url}: {getattr(error, 'reason', error)}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise OSError(f"the download of {url} is corrupt or truncated ({error}); try again") from None


def _extract_members(archive: tarfile.TarFile, files: list[Path], outputs: dict[str, IO[bytes]]) -> dict[str, int]:
    """Copy members of `archive` to `outputs` by name, and return the line count of each of `files` that it has."""
    line_counts: dict[str, int] = {}
    for member in archive:
        name = PurePosixPath(member.name).name
        if member.isfile() and name in {file.name for file in files} - line_counts.keys():
            if member.size > _MAX_FILE_BYTES:
                raise ValidationError(f"{name} has {member.size:,} bytes; the limit is {_MAX_FILE_BYTES:,}")
            stream = archive.extractfile(member)
            line_counts[name] = 0
            while stream and (block := stream.read(_BLOCK_BYTES)):
                line_counts[name] += block.count(b"\n")
                if name in outputs:
                    outputs[name].write(block)
    return line_counts
