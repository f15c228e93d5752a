"""numba decorators and intrinsics, and an ordered map over threads. All use of numba's internals is here."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros
from numba.extending import intrinsic, register_jitable
from xxhash import xxh3_128

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _hash_sources(package: str) -> bytes:
    """Return a digest of all Python source files of the top-level `package`."""
    digest = xxh3_128()
    for directory in getattr(import_module(package), "__path__", ()):
        for path in sorted(Path(directory).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk.

    numba validates a cache entry by the function's own file, which misses changes to the helpers and constants that
    are compiled into it. The entry is therefore validated by all sources of this package and of the function's.

    Args:
        function: The function to compile on its first call.

    Returns:
        The numba dispatcher. Without a writable cache directory, it compiles once in each process.
    """
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # numba found no writable cache directory
        dispatcher.enable_caching()
        packages = (name.partition(".")[0] for name in (__name__, function.__module__))
        dispatcher._cache._cache_file._source_stamp = tuple(map(_hash_sources, packages))
    return dispatcher


jitable = register_jitable(**_OPTIONS)
"""Decorates a function that kernels call. It compiles faster than a kernel, and Python callers run it uncompiled."""

fma_jitable = register_jitable(fastmath={"contract"}, **_OPTIONS)
"""Like `jitable`, but allows fused multiply-add instructions, which round only once."""

inline_kernel = register_jitable(_nrt=False, forceinline=True, **_OPTIONS)
"""Like `jitable`, for a function that does not allocate. It is inlined, without the overhead of reference counting."""

reassoc_jitable = register_jitable(_nrt=False, forceinline=True, fastmath={"reassoc"}, **_OPTIONS)
"""Like `inline_kernel`, but allows floating-point sums to be reassociated, so that they can be vectorised."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Apply a function to each item in a thread pool, with a bounded number of pending results.

    Args:
        function: The function to apply.
        items: Its arguments, which are consumed lazily.
        threads: The number of threads. With 1, `function` runs in the calling thread.

    Yields:
        The results, in the order of `items`.
    """
    if threads == 1:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(function, items, buffersize=threads + 1)


def map_buffered[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Run `Executor.map` with a `buffersize`, also on an executor whose own `map` lacks that parameter, as dask's does.

    Args:
        executor: The executor. This generator keeps it alive, since `Executor.map` holds only a weak reference.
        function: The function to apply.
        items: Its arguments, which are consumed lazily.
        buffer_size: The maximum number of tasks that are submitted ahead of the requested result; at least 1.

    Yields:
        The results, in the order of `items`. Closing the generator cancels the pending tasks.
    """
    yield from Executor.map(executor, function, items, buffersize=buffer_size)


def make_slices(total: int, size: int) -> list[slice]:
    """Split the range from 0 to `total` into slices of length `size`. The last one may be shorter."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


@intrinsic
def prefetch(typing_context: Any, array: types.Array, index: types.Integer) -> tuple:
    """Load ``array[index]`` into the CPU cache asynchronously. Compiled code calls it as ``prefetch(array, index)``.

    Args:
        typing_context: Supplied by numba.
        array: The array's type.
        index: The index's type. An index out of range is harmless.

    Returns:
        The signature and the code generator, as `numba.extending.intrinsic` requires.
    """

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        offset = context.cast(builder, arguments[1], index, types.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        flags = map(cgutils.int32_t, (0, 3, 1))  # for reading, into all cache levels, of the data cache
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type), [address, *flags])

    return types.void(array, index), generate_code
