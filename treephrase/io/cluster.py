"""Running jobs on a dask.distributed cluster.

This needs the extra ``dask``, and a temporary directory on a file system that all workers share.
"""

import hashlib
import os
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, override
from urllib.parse import urlsplit

lazy from distributed import Client, KilledWorker, get_client, get_worker
lazy from distributed.client import ClosedClientError

from moses_integration.runtime.executor import Workers
from moses_integration.runtime.jit import map_buffered
from treephrase.errors import ValidationError
from treephrase.progress import Progress
from treephrase.version import __version__

_MAX_CONCURRENT_CALLS = 32
_function_cache: dict[str, Callable[[Any], Any]] = {}  # on a worker: the last function, by its digest
_function_cache_lock = Lock()


@dataclass(frozen=True)
class Cluster(Workers):
    """Workers on a Dask cluster. Each job uses one thread of a worker.

    Functions and items are passed as pickle files, so no data is lost when a worker dies.

    Attributes:
        client: The connected `distributed.Client`.
        temp_directory: The shared directory for the pickle files.
    """

    client: Any
    temp_directory: Path

    @override
    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], multithreaded: bool = False
    ) -> Iterator[Result]:
        pickled_function = pickle.dumps(function)
        function_path = self._write_pickle(pickled_function)
        # The directory is hashed too, because in another run the same function may read different files.
        digest = hashlib.sha256(bytes(self.temp_directory) + pickled_function).hexdigest()
        job = partial(_run_job, __version__, function_path, digest)
        item_paths = (self._write_pickle(pickle.dumps(item)) for item in items)
        try:
            max_pending_jobs = 2 * max(1, sum(self.client.nthreads().values()))
            yield from map_buffered(self.client.get_executor(pure=False), job, item_paths, max_pending_jobs)
        except KilledWorker:
            raise ChildProcessError("a job killed every worker that ran it; give the workers more memory") from None
        except CancelledError, ClosedClientError:
            raise ConnectionError("the connection to the scheduler was lost; run again to resume") from None
        finally:
            function_path.unlink(missing_ok=True)

    @override
    def map_concurrently[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # closing the client ends the threads that still wait

    def _write_pickle(self, content: bytes) -> Path:
        """Write `content` to a new file in the shared directory, and return its path."""
        path = self.temp_directory / secrets.token_hex(8)
        path.write_bytes(content)
        return path


def validate_dask_installed() -> None:
    """Raise `ValidationError` unless dask.distributed is installed."""
    if not find_spec("distributed"):
        raise ValidationError("`scheduler` needs the extra 'dask': pip install '.[dask]'")


@contextmanager
def connect_to_cluster(address: str, temp_directory: Path, progress: Progress) -> Iterator[Cluster]:
    """Connect to a Dask scheduler for the duration of a block.

    Args:
        address: The scheduler's address, such as ``tcp://127.0.0.1:8786``.
        temp_directory: A directory that all workers can read.
        progress: Receives a message if the cluster has no worker yet.

    Yields:
        The cluster's workers.

    Raises:
        OSError: The scheduler cannot be reached.
    """
    with Client(address, set_as_default=False) as client:
        if not client.nthreads():
            progress.note(f"waiting for a worker to join {address}")
        yield Cluster(1, client, temp_directory)


def _compute_local_rank(address: str, worker_addresses: Iterable[str]) -> int:
    """Return the index of the worker at `address` among the `worker_addresses` on the same host.

    >>> _compute_local_rank("tcp://b:9", ["tcp://a:7", "tcp://b:9", "tcp://b:8"])
    1
    """
    return sum(other < address for other in worker_addresses if urlsplit(other).hostname == urlsplit(address).hostname)


def _run_job(client_version: str, function_path: Path, digest: str, item_path: Path) -> Any:
    """Apply a pickled function to a pickled item, on a worker.

    The last function is cached by `digest`, with any model that it has loaded.
    """
    if client_version != __version__:
        raise ValidationError(f"a worker has treephrase {__version__}, but the client has {client_version}")
    if not item_path.exists():
        raise ValidationError(
            f"a worker cannot read {item_path.parent}; the experiment and `temp_dir` must be on a shared file system"
        )
    with _function_cache_lock:
        if "LOCAL_RANK" not in os.environ:  # it selects one of the host's GPUs
            os.environ["LOCAL_RANK"] = str(_compute_local_rank(get_worker().address, get_client().nthreads()))
        if digest not in _function_cache:
            _function_cache.clear()
            _function_cache[digest] = pickle.loads(function_path.read_bytes())
        function = _function_cache[digest]
    return function(pickle.loads(item_path.read_bytes()))
