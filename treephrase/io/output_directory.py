"""Staging, locking, recording and committing the files that a command writes to a directory.

A manifest lists what the command wrote, so that it replaces its own files and no others. New files are written to a
staging directory, and get their final names only when all are complete::

    output = OutputDirectory(Path("data"), "prepare")
    output.validate_writable(["train.en", "train.es"])  # before the work
    with output.stage() as staging:
        write_lines(staging.path / "train.en", ...)
        write_lines(staging.path / "train.es", ...)
        staging.commit()
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moses_integration.runtime.filesystem import (
    KEEP_MARKER,
    compute_file_digest,
    create_locked_directory,
    find_temporary_directories,
    is_inside,
    is_safe_relative_path,
    remove_abandoned_directories,
)
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_blocks

_MANIFEST_NAME = ".treephrase-{command}.json"
_MANIFEST_VERSION = 2
_STAGING_PREFIX = ".treephrase-draft-{command}-"
_BLOCK_BYTES = 1 << 20


class _Manifest(msgspec.Struct):
    """The SHA-256 digest of each file by name. During a commit, a file has both its old and its new digest.

    Version 1 has ``SIZE:CRC32`` checksums instead.
    """

    version: int
    files: dict[str, list[str]] = {}


@dataclass(frozen=True)
class OutputDirectory:
    """The files that one command writes to a directory.

    Attributes:
        path: The directory.
        command: The command's name. Each command has its own manifest and its own lock.
        overwrite: Whether to replace files that the manifest does not list, or that were modified since.
        has_manifest: False if the caller keeps its own record of the files, as an experiment does.
    """

    path: Path
    command: str
    overwrite: bool = False
    has_manifest: bool = True

    @property
    def manifest_path(self) -> Path:
        """The file that lists what the command wrote."""
        return self.path / _MANIFEST_NAME.format(command=self.command)

    @property
    def staging_prefix(self) -> str:
        """The start of the names of the command's staging directories."""
        return _STAGING_PREFIX.format(command=self.command)

    def read_manifest(self) -> dict[str, list[str]]:
        """Return the digests of the files that the command wrote, by name.

        Raises:
            ValidationError: The manifest is corrupt, too new, or names a file outside the directory.
        """
        return _read_manifest(self.manifest_path) if self.has_manifest else {}

    def is_unmodified(self, name: str) -> bool:
        """Check that a file is exactly as the command wrote it.

        Args:
            name: The file's path relative to the directory.

        Returns:
            False also if the file is missing, unlisted, or reached through a symbolic link.
        """
        path = self.path / name
        digests = self.read_manifest().get(name)
        if not digests or path.is_symlink() or not path.is_file() or not is_inside(path, self.path):
            return False
        return any(_matches_digest(path, digest) for digest in digests)

    def is_recorded(self, name: str, content: bytes) -> bool:
        """Check what the command last wrote to a file, regardless of later changes to that file.

        Args:
            name: The file's path relative to the directory.
            content: The content to compare with.

        Returns:
            Whether the manifest lists `name` with the digest of `content`.
        """
        return self.read_manifest().get(name) in ([hashlib.sha256(content).hexdigest()], [_compute_crc([content])])

    def select_files_to_write(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Drop the files of which the user has already put an identical copy in the directory.

        Args:
            files: File contents by name.

        Returns:
            The remaining files.
        """
        manifest = self.read_manifest()
        return {
            name: content
            for name, content in files.items()
            if name in manifest or not (self.path / name).is_file() or (self.path / name).read_bytes() != content
        }

    def validate_writable(self, names: Iterable[str]) -> None:
        """Check that writing some files destroys nothing but the command's own earlier output.

        Args:
            names: Paths relative to the directory.

        Raises:
            ValidationError: A file exists that the command did not write or that was modified since, or a symbolic
                link leads out of the directory.
        """
        conflicts = []
        for name in names:
            path = self.path / name
            if not path.parent.resolve().is_relative_to(self.path.resolve()):
                raise ValidationError(f"{path.parent} is a symbolic link that leads out of {self.path}; remove it")
            if not self.overwrite and os.path.lexists(path) and not self.is_unmodified(name):
                conflicts.append(name)
        if not conflicts:
            return
        first, *others = conflicts
        if first in self.read_manifest():
            cause = f"has been changed since {self.command} wrote it"
        else:
            cause = f"already exists, and is not listed in the manifest of {self.command}"
        files = ", ".join(["it", *others[:-1]]) + (f" and {others[-1]}" if others else "")
        raise ValidationError(f"{self.path / first} {cause}; choose another directory, or move or delete {files}")

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Stage and commit files that fit in memory.

        Args:
            files: File contents by name.
        """
        with self.stage() as staging:
            staging.write_files(files)
            staging.commit()

    @contextmanager
    def stage(self) -> Iterator[StagingDirectory]:
        """Lock the directory for this command, and remove what killed processes left.

        Yields:
            An empty staging directory. No output file changes until `StagingDirectory.commit`.

        Raises:
            ValidationError: Another process runs the same command in this directory.
        """
        with create_locked_directory(self.path, self.staging_prefix, mode=0o777) as path:
            if any(locked.name != path.name for locked in remove_abandoned_directories(self.path, self.staging_prefix)):
                raise ValidationError(f"another {self.command} is writing to {self.path}")
            try:
                yield StagingDirectory(self, path)
            except OSError as error:
                if isinstance(error.filename, str | Path) and Path(error.filename).is_relative_to(path):
                    error.filename = str(self.path / Path(error.filename).relative_to(path))
                raise


@dataclass(frozen=True)
class StagingDirectory:
    """The next files of an `OutputDirectory`.

    Attributes:
        output: The directory that receives the files.
        path: Where to write them. Names that start with a dot are not committed.
    """

    output: OutputDirectory
    path: Path

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Stage files that fit in memory.

        Args:
            files: File contents by name.
        """
        for name, content in files.items():
            write_blocks(self.path / name, [content])

    def commit(self, obsolete: Iterable[str] = (), index: str | None = None, interim: bytes | None = None) -> None:
        """Give the staged files their final names, and record them in the manifest.

        Several files cannot be replaced atomically, but an index to them, such as a moses.ini, can. With `interim`,
        the index names a complete set of files at whatever moment the process is killed.

        Args:
            obsolete: Files to delete, if they are unmodified output of the command and are not being replaced.
            index: The staged file to commit last.
            interim: Content for `index` that names the staged files. It is in effect while the others are replaced.

        Raises:
            ValidationError: See `OutputDirectory.validate_writable`.
        """
        output = self.output
        names = sorted(self._list_files(), key=lambda name: (name == index, name))
        output.validate_writable(names)
        deleted = [name for name in dict.fromkeys(obsolete) if name not in names and output.is_unmodified(name)]
        old = {name: digests for name, digests in output.read_manifest().items() if (output.path / name).exists()}
        new = {name: [compute_file_digest(self.path / name)] for name in names if output.has_manifest}
        transitional = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        if index and interim:
            transitional.setdefault(index, []).append(hashlib.sha256(interim).hexdigest())
        self._write_manifest(transitional)

        if index and interim:
            (self.path / KEEP_MARKER).touch()
            self._replace_with_content(output.path / index, interim)
        for name in deleted:
            (output.path / name).unlink()
        for name in names:
            _replace_file(output.path / name, self._duplicate_file(name) if interim else self.path / name)
        self._write_manifest({name: digests for name, digests in (old | new).items() if name not in deleted})

        if interim:  # no index names a staging directory any more, not even that of a killed process
            for directory in find_temporary_directories(output.path, output.staging_prefix):
                (directory / KEEP_MARKER).unlink(missing_ok=True)
            remove_abandoned_directories(output.path, output.staging_prefix)

    def _list_files(self) -> list[str]:
        names = (path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())
        return [name for name in names if not name.startswith(".")]

    def _duplicate_file(self, name: str) -> Path:
        """Return a second name for a staged file, which the interim index needs under its first."""
        duplicate = self.path / ".duplicate"
        try:
            duplicate.hardlink_to(self.path / name)
        except OSError:  # not every file system has hard links
            shutil.copyfile(self.path / name, duplicate)
        return duplicate

    def _write_manifest(self, files: Mapping[str, list[str]]) -> None:
        if self.output.has_manifest:
            encoded = msgspec.json.encode(_Manifest(_MANIFEST_VERSION, dict(sorted(files.items()))))
            self._replace_with_content(self.output.manifest_path, msgspec.json.format(encoded) + b"\n")

    def _replace_with_content(self, target: Path, content: bytes) -> None:
        source = self.path / ".content"
        source.write_bytes(content)
        _replace_file(target, source)


def read_manifests(directory: Path) -> list[dict[str, list[str]]]:
    """Read the manifests of all commands that wrote to a directory.

    Args:
        directory: Any directory.

    Returns:
        The digests by file name of each manifest that is readable.
    """
    manifests = []
    for path in directory.glob(_MANIFEST_NAME.format(command="*")):
        with suppress(ValidationError, OSError):
            manifests.append(_read_manifest(path))
    return manifests


def _read_manifest(path: Path) -> dict[str, list[str]]:
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=_Manifest)
    except FileNotFoundError, NotADirectoryError:
        return {}
    except msgspec.DecodeError as error:
        raise ValidationError(f"{path} is corrupt ({error}); delete it, or choose another directory") from None
    if manifest.version > _MANIFEST_VERSION:
        raise ValidationError(f"{path} has version {manifest.version}; upgrade treephrase to write to this directory")
    for name in manifest.files:
        if not is_safe_relative_path(name):
            raise ValidationError(f"{path} lists {name!r}, which is outside its directory; delete this manifest")
    return manifest.files


def _replace_file(target: Path, source: Path) -> None:
    """Rename `source` to `target` atomically. A symbolic link at `target` is replaced, not followed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file():
        shutil.copymode(target, source)  # a private file stays private
    source.replace(target)


def _matches_digest(path: Path, digest: str) -> bool:
    if ":" not in digest:
        return compute_file_digest(path) == digest
    with path.open("rb") as stream:
        return _compute_crc(iter(lambda: stream.read(_BLOCK_BYTES), b"")) == digest


def _compute_crc(blocks: Iterable[bytes]) -> str:
    """Return the ``SIZE:CRC32`` checksum that a manifest of version 1 stores."""
    size = checksum = 0
    for block in blocks:
        size += len(block)
        checksum = zlib.crc32(block, checksum)
    return f"{size}:{checksum:08x}"
