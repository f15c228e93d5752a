"""Selecting a torch device, its numeric precision and the number of CPU threads."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

from parser.config import PRECISIONS


def resolve_device(name: str) -> torch.device:
    """Convert a device name to a torch device.

    Args:
        name: ``auto``, which selects CUDA if it is available, ``cpu``, ``cuda`` or ``cuda:N``.

    Returns:
        The device. Processes with a ``LOCAL_RANK``, such as torchrun's and a cluster's workers, are assigned to their
        host's GPUs round-robin, unless `name` has an index.

    Raises:
        ValueError: `name` is invalid, or the device does not exist.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ and (gpu_count := torch.cuda.device_count()):
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % gpu_count}"
    device_type, _, index = name.partition(":")
    if name != "cpu" and (device_type != "cuda" or not (index or "0").isdecimal()):
        raise ValueError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch {torch.__version__} finds no device {name!r}; set `device` to auto or cpu")
    return torch.device(name)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with AVX-512 bfloat16 instructions that oneDNN may use.

    Emulation is slower than float32. Under ``ONEDNN_MAX_CPU_ISA=AVX2``, oneDNN has no bfloat16 LSTM on any CPU.
    """
    has_instructions = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_fast_int8(device: torch.device) -> bool:
    """Return whether int8 is faster than float32 on `device`. With AVX-512, float32 can be as fast."""
    return has_int8(device) and torch.backends.cpu.get_cpu_capability() == "AVX2"


def has_int8(device: torch.device) -> bool:
    """Return whether `device` can run the int8 layers, which need oneDNN and AVX2."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


def disable_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that disables TF32, cuDNN's default, so that a GPU `device` gives the CPU's results."""
    return _set_cuda_fp32_precision("ieee") if device.type == "cuda" else nullcontext()


def enable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context for a forward pass in bfloat16, if `device` is a CPU with it. For a GPU, see `enable_tf32`."""
    return torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16(device))


def enable_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which a GPU `device` multiplies matrices in TF32.

    Autocast would run cuDNN's LSTM in float16, in which small gradients underflow.
    """
    return _set_cuda_fp32_precision("tf32") if device.type == "cuda" else nullcontext()


@contextmanager
def _set_cuda_fp32_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Set `fp32_precision` temporarily. Reading the legacy `allow_tf32` raises once a caller has used the former."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.rnn, cudnn.conv]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = precision
    try:
        yield
    finally:
        for backend, previous_precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = previous_precision


def resolve_precision(name: str, device: torch.device) -> torch.dtype:
    """Convert a precision name to the dtype for inference.

    Args:
        name: One of `PRECISIONS`. ``auto`` is bfloat16 or int8 on a CPU where that is faster, and otherwise float32.
        device: The device that will run the parser.

    Returns:
        The dtype.

    Raises:
        ValueError: `name` is invalid, or is ``int8`` and `device` does not support it.
    """
    if name not in PRECISIONS:
        raise ValueError(f"`precision` must be one of {', '.join(PRECISIONS)}, got {name!r}")
    if name == "auto":
        name = "bfloat16" if has_fast_bfloat16(device) else "int8" if has_fast_int8(device) else "float32"
    if name == "int8" and not has_int8(device):
        raise ValueError("`precision` int8 requires an x86 CPU with AVX2; choose auto")
    return getattr(torch, name)


@contextmanager
def use_torch_threads(threads: int | None) -> Iterator[None]:
    """Set torch's number of CPU threads to `threads` temporarily. None keeps the current number."""
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads or previous_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)
