"""The workspace of one command (temporary directory, workers and memory limit), and checkpointing of its jobs."""

import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, override

from moses_integration.runtime.executor import Workers, Workspace
from moses_integration.runtime.filesystem import create_locked_directory
from moses_integration.runtime.io import StrPath
from treephrase.errors import ValidationError
from treephrase.io.atomic import is_stream, write_blocks
from treephrase.progress import resolve_thread_count

_BYTES_PER_UNIT = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def parse_memory_size(memory: str | None) -> int | None:
    """Parse a memory limit.

    Args:
        memory: A size such as ``4G`` or ``900M``, in powers of 1000, or None for no limit.

    Returns:
        The number of bytes, or None.

    Raises:
        ValidationError: `memory` is malformed.
    """
    if memory is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])i?b?", str(memory).strip().lower())):
        raise ValidationError(f"`memory` must be a size such as 4G or 900M, got {memory!r}")
    return round(float(match[1]) * _BYTES_PER_UNIT[match[2]])


@contextmanager
def open_workspace(parent_directory: StrPath, threads: int | None, memory: str | None = None) -> Iterator[Workspace]:
    """Create a temporary directory for the duration of a block, and remove those of killed commands on this host.

    Args:
        parent_directory: Where to create the temporary directory.
        threads: The number of worker threads, or None for the default.
        memory: The memory limit, as `parse_memory_size` accepts it.

    Yields:
        The workspace.

    Raises:
        ValidationError: `threads` or `memory` is invalid.
    """
    workers = Workers(resolve_thread_count(threads))
    memory_limit = parse_memory_size(memory)
    # File locks may not be visible across hosts, so each host cleans up only its own directories.
    prefix = f".treephrase-scratch-{socket.gethostname()}."
    with create_locked_directory(Path(parent_directory), prefix) as temp_directory:
        yield Workspace(workers, temp_directory, memory_limit)


def get_default_temp_directory(output: StrPath) -> Path:
    """Choose the parent directory for the temporary files of one output.

    Args:
        output: The output file or stream.

    Returns:
        The file's directory, whose disk should have space for data of that size; for a stream, the system's default.
    """
    return Path(tempfile.gettempdir()) if is_stream(output) else Path(output).resolve().parent


@dataclass(frozen=True)
class CheckpointingWorkers(Workers):
    """Workers for one call of `map` that save each result, so that an interrupted call can resume.

    The results must be bytes.

    Attributes:
        workers: The workers that run the jobs.
        checkpoint_directory: Has one file for each completed item, named by its index.
    """

    workers: Workers
    checkpoint_directory: Path

    @override
    def map(self, function: Callable[[Any], Any], items: Iterable[Any], multithreaded: bool = False) -> Iterator[Any]:
        checkpoints = list(takewhile(Path.exists, (self.checkpoint_directory / str(index) for index in count())))
        yield from map(Path.read_bytes, checkpoints)
        results = self.workers.map(function, islice(items, len(checkpoints), None), multithreaded)
        for index, result in enumerate(results, len(checkpoints)):
            write_blocks(self.checkpoint_directory / str(index), [result])
            yield result
