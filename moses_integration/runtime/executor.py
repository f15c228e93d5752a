"""Resources for jobs that exceed memory: workers, a memory limit, and spill files in a temporary directory."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.jit import kernel, map_in_threads
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.validation import ValidationError

_MAX_PARTITION_SIZE = 500_000  # records; a larger partition does not fit the CPU caches
_MIN_PARTITION_SIZE = 50_000
_INTERPRETER_BYTES = 500_000_000


@dataclass(frozen=True)
class Workers:
    """Runs jobs on local threads. A subclass may run them remotely, so functions and items must be picklable.

    Attributes:
        threads: The number of threads.
    """

    threads: int

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], multithreaded: bool = False
    ) -> Iterator[Result]:
        """Run one job for each item, with a bounded number of pending results.

        Args:
            function: The job.
            items: The argument of each job.
            multithreaded: Whether one job may use `threads` threads itself.

        Returns:
            An iterator over the results, in the order of `items`.
        """
        return map_in_threads(function, items, 1 if multithreaded else self.threads)

    def map_concurrently[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run independent tasks in this process, each of which submits its jobs through `map`.

        This class runs them sequentially, because one task saturates one machine.

        Args:
            function: The task.
            items: The argument of each task.

        Returns:
            The results, in the order of `items`.
        """
        return list(map(function, items))


@dataclass(frozen=True)
class Workspace:
    """The resources of a partitioned computation.

    Attributes:
        workers: Runs the jobs.
        temp_directory: A directory that all workers can access. The caller removes it.
        memory: The memory limit in bytes, or None for no limit.
    """

    workers: Workers
    temp_directory: Path
    memory: int | None = None

    def compute_partition_size(self, resident_bytes: int, bytes_per_record: int) -> int:
        """Compute how many records one job may process within the memory limit.

        Args:
            resident_bytes: The size of the data that stays in memory throughout.
            bytes_per_record: The memory that a job needs for each record.

        Returns:
            The number of records.

        Raises:
            ValidationError: `memory` is too small for the minimum partition size.
        """
        if self.memory is None:
            return _MAX_PARTITION_SIZE
        fixed_bytes = resident_bytes + _INTERPRETER_BYTES
        record_bytes = bytes_per_record * (self.workers.threads + 1)  # one job on each thread, and the result in use
        min_memory = fixed_bytes + _MIN_PARTITION_SIZE * record_bytes
        if self.memory < min_memory:
            raise ValidationError(
                f"this corpus needs a `memory` of at least {math.ceil(min_memory / 10**8) / 10}G, "
                f"got {self.memory / 10**9:.3g}G"
            )
        return min(_MAX_PARTITION_SIZE, (self.memory - fixed_bytes) // record_bytes)


class SpillFile(NamedTuple):
    """A temporary file of fixed-size records, grouped by partition.

    Attributes:
        path: The file.
        dtype: The type of a record.
        offsets: int64 [partitions + 1]. Partition k has the records from ``offsets[k]`` to ``offsets[k + 1]``.
    """

    path: Path
    dtype: np.dtype
    offsets: np.ndarray


def write_spill(
    directory: Path, records: np.ndarray, partitions: np.ndarray | None = None, partition_count: int = 1
) -> SpillFile:
    """Write records to a new spill file.

    Args:
        directory: The directory for the file.
        records: The records. Their order is kept within each partition.
        partitions: The partition index of each record, or None for a single partition.
        partition_count: The number of partitions.

    Returns:
        The file's description.
    """
    sizes = np.array([len(records)])
    if partitions is not None:
        sizes = np.bincount(partitions, minlength=partition_count)
        records = records.take(_sort_by_partition(partitions.astype(np.int64), compute_offsets(sizes)))
    path = directory / secrets.token_hex(8)  # a retried job must not overwrite a file that another job is reading
    path.write_bytes(records.view(np.uint8).data)
    return SpillFile(path, records.dtype, compute_offsets(sizes))


def read_partition(spills: Sequence[SpillFile], partition: int = 0) -> np.ndarray:
    """Read one partition from several spill files.

    Args:
        spills: At least one file. All have the same record type.
        partition: The partition's index.

    Returns:
        The records, in the order of `spills`.

    Raises:
        OSError: A file is missing or truncated.
    """
    dtype = spills[0].dtype
    byte_ranges = [(spill.offsets[partition : partition + 2] * dtype.itemsize).tolist() for spill in spills]
    data = np.empty(sum(end - start for start, end in byte_ranges), np.uint8)
    offset = 0
    for spill, (start, end) in zip(spills, byte_ranges, strict=True):
        if end > start:
            with spill.path.open("rb") as stream:
                stream.seek(start)
                offset += stream.readinto(data[offset : offset + end - start].data)
    if offset < len(data):
        raise OSError(f"the temporary files in {spills[0].path.parent} are truncated")
    return data.view(dtype)


def delete_spills(spills: Iterable[SpillFile]) -> None:
    """Delete the files of `spills`."""
    for spill in spills:
        spill.path.unlink()


@kernel
def _sort_by_partition(partitions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the row indexes sorted by partition. This is a stable counting sort that overwrites `offsets`."""
    order = np.empty(len(partitions), np.int64)
    for row in range(len(partitions)):
        order[offsets[partitions[row]]] = row
        offsets[partitions[row]] += 1
    return order
