"""Writing file paths to a moses.ini, and resolving them after the model directory was copied or moved."""

import filecmp
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from moses_integration.runtime.io import StrPath

_FILE_SUFFIXES = ("", ".gz", ".minphr", ".minlexr", ".binphr.idx", ".binlexr.idx")  # Moses tries each of these
_MANIFEST_GLOB = ".treephrase-*.json"
_FILTERED_MODEL_GLOB = "systems/*/filtered"
_SHARED_LM_PATH = Path("..", "..", "..", "lm.arpa")
"""The only file that belongs to a model but is outside its directory: an experiment's filtered models share it."""


def is_moses_readable(path: StrPath) -> bool:
    """Test whether Moses can parse `path` in a moses.ini, where whitespace ends it and ``#`` starts a comment."""
    return not re.search(r"[\s#]", os.fspath(path))


def encode_path(path: StrPath) -> str:
    """Percent-encode the whitespace, ``#`` and ``%`` in `path`, so that it is one token of a moses.ini.

    >>> encode_path("/my models/lm#2")
    '/my%20models/lm%232'
    """
    return re.sub(r"[\s#%]", lambda match: quote(match[0]), os.fspath(path))


def format_path(path: StrPath, directory: StrPath) -> str:
    """Format a path for a moses.ini.

    Args:
        path: The file to refer to.
        directory: The directory of the moses.ini.

    Returns:
        The absolute path, which Moses finds from any working directory, or else the relative path, if Moses can parse
        only that. If Moses can parse neither, the percent-encoded absolute path, which only `locate_file` resolves.
    """
    absolute = os.path.abspath(path)  # noqa: PTH100
    candidates = filter(None, [absolute, _get_relative_path(path, directory)])
    return next(filter(is_moses_readable, candidates), encode_path(absolute))


def find_existing_file(path: Path) -> Path | None:
    """Return the file that Moses would open for `path`, which may have an additional suffix, or None."""
    return next((file for suffix in _FILE_SUFFIXES if (file := Path(f"{path}{suffix}")).exists()), None)


def is_copied_model(raw_paths: Iterable[str], directory: Path, origin: Path | None) -> bool:
    """Distinguish a copy of a whole model from a copy of only its moses.ini, which reads the original's files.

    Args:
        raw_paths: The paths in the moses.ini, except those of language models, which other directories have too.
        directory: The current directory of the moses.ini.
        origin: The directory into which it was written, if known.

    Returns:
        Whether `directory` is not `origin`, and has any of the model's files, even decompressed, or its manifest.
    """
    if origin is None or directory.resolve() == origin.resolve():
        return False
    paths = (Path(text) for raw_path in raw_paths for text in (raw_path, unquote(raw_path)))
    copy_paths = (_map_to_copy(path, directory, origin) for path in paths)
    if any(find_existing_file(Path(str(path).removesuffix(".gz"))) for path in copy_paths if path):
        return True
    with suppress(OSError):
        return any(filecmp.cmp(path, origin / path.name, shallow=False) for path in directory.glob(_MANIFEST_GLOB))
    return False


def locate_file(raw_path: str, directory: Path, origin: Path | None, is_copy: bool) -> str:
    """Find a file that a moses.ini refers to.

    Args:
        raw_path: The path as it is written in the moses.ini.
        directory: The current directory of the moses.ini.
        origin: The directory into which it was written, if known.
        is_copy: The result of `is_copied_model`. A copy reads only its own files, never those of the original.

    Returns:
        The file's absolute path. If it is missing, its expected path in a copy, or else `raw_path`.
    """
    paths = [Path(raw_path), Path(unquote(raw_path))]
    copy_paths = [copy_path for path in paths if origin and (copy_path := _map_to_copy(path, directory, origin))]
    if is_copy and copy_paths:
        candidates = copy_paths
        fallback = str(copy_paths[-1])
    else:
        other_paths = (candidate for path in paths for candidate in _list_candidates(path, directory, origin))
        candidates = [*copy_paths, *other_paths]
        fallback = raw_path
    return next((str(candidate.absolute()) for candidate in candidates if find_existing_file(candidate)), fallback)


def _map_to_copy(path: Path, directory: Path, origin: Path) -> Path | None:
    """Map the file `path` of the model in `origin` to a copy in `directory`. Returns None if it is not the model's."""
    if not path.is_absolute() and not find_existing_file(origin / path):
        return None
    original = Path(os.path.normpath(origin / path))
    if not (relative := _get_relative_path(original, origin)):
        return None
    is_in_experiment = all(model.resolve().match(_FILTERED_MODEL_GLOB) for model in (directory, origin))
    if original.is_relative_to(origin) or (is_in_experiment and Path(relative) == _SHARED_LM_PATH):
        return Path(os.path.normpath(directory.absolute() / relative))
    return None


def _list_candidates(path: Path, directory: Path, origin: Path | None) -> list[Path]:
    """Return the search order for `path`: as written, as moved together with the moses.ini, and nearby."""
    relative = _get_relative_path(path, origin) if origin and path.is_absolute() else None
    moved = [Path(os.path.normpath(directory.absolute() / relative))] if relative else []
    return [directory / path, path, *moved, *_list_nearby_paths(path, directory)]


def _list_nearby_paths(path: Path, directory: Path) -> list[Path]:
    """Return candidates for a `path` from another machine: below `directory` or a sibling, as in EMS's layout.

    >>> [path.as_posix() for path in _list_nearby_paths(Path("/lm/binlm.1"), Path("/copy/model"))]
    ['/copy/model/lm/binlm.1', '/copy/model/binlm.1', '/copy/lm/binlm.1']
    """
    components = [component for component in re.split(r"[/\\]", str(path)) if component not in ("", "..")]
    suffixes = [Path(*components[start:]) for start in range(len(components))]
    parent = Path(os.path.abspath(directory)).parent  # noqa: PTH100
    return [*(directory / suffix for suffix in suffixes), *(parent / suffix for suffix in suffixes[:-1])]


def _get_relative_path(path: StrPath, directory: StrPath) -> str | None:
    """Return `path` relative to `directory`, or None if it is on another Windows drive."""
    with suppress(ValueError):
        return os.path.relpath(path, directory)
    return None
