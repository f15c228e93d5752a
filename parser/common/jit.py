"""The numba decorator of this package, which may not import the one in `moses_integration.runtime.jit`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from xxhash import xxh3_128_digest

_SOURCES_DIGEST = xxh3_128_digest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))


def kernel(function: Callable[..., Any], **numba_options: Any) -> Any:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk.

    numba validates a cache entry by the function's own file only, so it is validated by all sources of this package.

    Args:
        function: The function to compile on its first call.
        **numba_options: Further options of `numba.njit`.

    Returns:
        The numba dispatcher. Without a writable cache directory, it compiles once in each process.
    """
    dispatcher = njit(nogil=True, **numba_options)(function)
    with suppress(RuntimeError):  # numba found no writable cache directory
        dispatcher.enable_caching()
        dispatcher._cache._cache_file._source_stamp = _SOURCES_DIGEST
    return dispatcher
