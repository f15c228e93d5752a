"""Saving and loading parsers, rerankers and other torch modules, in the container of `parser.common.safetensors_io`."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parser.bundled_models import resolve_encoder_source
from parser.common.devices import resolve_device, resolve_precision, use_torch_threads
from parser.common.safetensors_io import create_corrupt_file_error, dump_arrays, open_arrays
from parser.config import Architecture, Preset
from parser.modules.pretrained import PretrainedEncoder
from parser.modules.vocabulary import ParserVocabulary
from parser.network import ParserNetwork
from parser.reranker import Reranker

PARSER_VERSION = 2
"""Version 1 has no dependencies, quantised weights or external encoders, and needs no migration."""

_SCALES_SUFFIX = "/scales"
_ENCODER_PREFIX = "encoder.pretrained."
_MAX_INT8 = 127


def dump_tensors(model_type: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor], version: int = 1) -> bytes:
    """Serialise a header and tensors.

    Args:
        model_type: The type of model, such as ``parser``.
        header: JSON-serialisable settings and vocabularies.
        tensors: The tensors by name, on any device.
        version: The format version of `model_type`.

    Returns:
        The content of the file.
    """
    arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    return dump_arrays(model_type, header, arrays, version)


@contextmanager
def open_tensors(
    path: Path, model_type: str, max_version: int = 1
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Read a model file as `open_arrays` does, but as tensors.

    Args:
        path: The file.
        model_type: The expected type of model.
        max_version: The highest supported format version of `model_type`.

    Yields:
        The header, and the CPU tensors by name.

    Raises:
        ValueError: The file has another type or a newer version, or is corrupt. A `RuntimeError` in the `with` block,
            as when the tensors do not match a module, counts as corruption.
    """
    with open_arrays(path, model_type, max_version) as (header, arrays):
        try:
            yield header, {name: torch.from_numpy(array) for name, array in arrays.items()}
        except torch.OutOfMemoryError:  # a RuntimeError that the file does not cause
            raise
        except RuntimeError:
            raise create_corrupt_file_error(path, model_type) from None


def dump_network(network: ParserNetwork, quantized: bool = False, with_encoder: bool = True) -> bytes:
    """Serialise a parser, with its weights in float16.

    Args:
        network: The network.
        quantized: Whether to store each matrix in int8 instead, with one scale for each row.
        with_encoder: Whether to include a pretrained encoder. Otherwise `load_network` loads it by name.

    Returns:
        The content of the parser file.
    """
    header = {
        "language": network.language,
        "architecture": asdict(network.architecture),
        "vocabulary": asdict(network.vocabulary),
    }
    if network.encoder.pretrained and with_encoder:
        header["pretrained"] = network.encoder.pretrained.description
    weights = {
        name: weight
        for name, weight in _get_float16_weights(network).items()
        if with_encoder or not name.startswith(_ENCODER_PREFIX)
    }
    return dump_tensors("parser", header, _quantize_weights(weights) if quantized else weights, PARSER_VERSION)


@use_torch_threads(1)  # for its many small operations, threading costs more than it saves
def load_network(path: Path, device: str = "auto", precision: str = "auto") -> ParserNetwork:
    """Load a parser for inference.

    Args:
        path: The parser file.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: One of `PRECISIONS`.

    Returns:
        The network, with gradients disabled.

    Raises:
        ValueError: `device` or `precision` is unavailable, the file is invalid, or its encoder cannot be loaded.
        MemoryError: The network does not fit in the device's memory.
    """
    torch_device = resolve_device(device)
    dtype = resolve_precision(precision, torch_device)
    with open_tensors(path, "parser", PARSER_VERSION) as (header, weights):
        architecture = Architecture(**header["architecture"])
        vocabulary = header["vocabulary"]
        vocabulary |= {key: [tuple(chain) for chain in vocabulary[key]] for key in ("node_labels", "word_labels")}
        pretrained = None
        if "pretrained" in header:
            pretrained = PretrainedEncoder.from_description(header["pretrained"], architecture.fine_tune)
        elif architecture.encoder:
            encoder_source = resolve_encoder_source(architecture.encoder)
            pretrained = PretrainedEncoder.from_pretrained(encoder_source, fine_tune=False)
            weights |= pretrained.state_dict(prefix=_ENCODER_PREFIX)
        network = ParserNetwork(Preset(architecture), ParserVocabulary(**vocabulary), header["language"], pretrained)
        network.load_state_dict(_dequantize_weights(weights))
    network.requires_grad_(False)
    if dtype == torch.int8:
        network.quantize()
        return network
    if (
        torch_device.type == "cuda" and dtype == torch.bfloat16
    ):  # torch cannot flatten such weights, and warns each call
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    try:
        return network.to(torch_device, dtype)
    except torch.OutOfMemoryError:
        raise MemoryError from None


def is_dependency_parser_file(path: Path) -> bool:
    """Return whether the parser in the file `path` was trained on dependencies.

    Raises:
        ValueError: The file is not a valid parser file.
    """
    with open_arrays(path, "parser", PARSER_VERSION) as (header, _):
        return Architecture(**header["architecture"]).dependencies


def dump_reranker(reranker: Reranker) -> bytes:
    """Return the content of the file for `reranker`, with its weights in float16."""
    header = {"labels": reranker.labels, "words": reranker.words}
    return dump_tensors("reranker", header, _get_float16_weights(reranker))


def load_reranker(path: Path, device: str = "auto") -> Reranker:
    """Load the reranker in the file `path` onto `device`, in float32.

    Raises:
        ValueError: The file is not a valid reranker file, or `device` is unavailable.
    """
    with open_tensors(path, "reranker") as (header, weights):
        reranker = Reranker(header["labels"], header["words"])
        reranker.load_state_dict(weights)
    return reranker.to(resolve_device(device), torch.float32)


def _get_float16_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.half() if value.is_floating_point() else value for name, value in module.state_dict().items()}


def _quantize_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert each matrix of `weights` to int8, and add a tensor with the largest magnitude in each row."""
    quantized = dict(weights)
    for name, matrix in weights.items():
        if matrix.dim() == 2 and matrix.is_floating_point():
            scales = matrix.abs().amax(dim=1, keepdim=True)
            quantized[name] = (matrix.float() / scales * _MAX_INT8).nan_to_num().round().to(torch.int8)
            quantized[name + _SCALES_SUFFIX] = scales
    return quantized


def _dequantize_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Invert `_quantize_weights`. Floating-point weights are unchanged."""
    return {
        name: weight * (weights[name + _SCALES_SUFFIX].float() / _MAX_INT8) if weight.dtype == torch.int8 else weight
        for name, weight in weights.items()
        if not name.endswith(_SCALES_SUFFIX)
    }
