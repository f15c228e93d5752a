"""Inference on a CPU: int8 layers with dynamic quantisation, and a fused kernel for an LSTM's gates.

AVX2 multiplies 8-bit integers twice as fast as floats. Each row of a weight matrix has its own scale, and so has each
row of a layer's input, so a sentence's tree does not depend on its batch. Only the matrix products are in integers: the
activations between layers stay float32.
"""

from functools import partial

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from parser.common.jit import kernel

_MAX_QUANTIZED_INPUT = 255
_MAX_QUANTIZED_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which larger weights would overflow
_MIN_RANGE = 1e-12  # gives a row of zeros a non-zero scale
_IDENTITY_QUANTIZATION = 1.0, 0  # oneDNN's scale and zero point
_OUTPUT_OPTIONS: tuple[object, ...] = None, *_IDENTITY_QUANTIZATION, torch.float32, "none", [], ""
"""The last arguments of `qlinear_pointwise`: float32 output, with no bias and no activation."""
_TANH_SATURATION = 4.97

_fastmath_kernel = partial(kernel, fastmath=True, error_model="numpy")


class Int8Linear(nn.Module):
    """An int8 replacement for a linear layer.

    Args:
        weight: float32 [outputs, inputs].
        bias: float32 [outputs].
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._scales = weight.abs().amax(dim=1).clamp(min=_MIN_RANGE) / _MAX_QUANTIZED_WEIGHT
        quantized = (weight / self._scales[:, None]).round()
        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantized.to(torch.int8), None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._weight_sums = (quantized.sum(dim=1) * self._scales).numpy()
        self._bias = bias.numpy()

    def forward(self, values: Tensor) -> Tensor:
        """Map the float32 `values` [..., inputs] to [..., outputs]."""
        rows = values.reshape(-1, values.shape[-1]).contiguous().numpy()
        quantized, scales, minima = _quantize_rows(rows)
        weights = self._packed_weight, self._scales, self._zero_points
        products = torch.ops.onednn.qlinear_pointwise(
            torch.from_numpy(quantized), *_IDENTITY_QUANTIZATION, *weights, *_OUTPUT_OPTIONS
        )
        _dequantize_products(products.numpy(), scales, minima, self._weight_sums, self._bias)
        return products.view(*values.shape[:-1], -1)


class Int8Lstm(nn.Module):
    """An int8 replacement for an LSTM.

    Args:
        lstm: A float32 LSTM with one layer and one direction.
    """

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        input_weight, hidden_weight, input_bias, hidden_bias = lstm.parameters()
        self.hidden_size = lstm.hidden_size
        self.gates = Int8Linear(torch.cat([input_weight, hidden_weight], dim=1), input_bias + hidden_bias)

    def forward(self, inputs: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the hidden states [T, B, hidden_size] for `inputs` [T, B, N], and the last (hidden state, cell)."""
        zeros = inputs.new_zeros(inputs.shape[1], self.hidden_size)
        state = zeros, zeros
        outputs = []
        for step_inputs in inputs:
            state = self.step(step_inputs, state)
            outputs.append(state[0])
        return torch.stack(outputs), state

    def step(self, inputs: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the (hidden state, cell) that follows `state` on `inputs` [B, N]."""
        gates = self.gates(torch.cat([inputs, state[0]], dim=1))
        hidden, cell = update_lstm_state(gates.numpy(), state[1].numpy())
        return torch.from_numpy(hidden), torch.from_numpy(cell)


def quantize_layers(module: nn.Module) -> None:
    """Replace the LSTMs and linear layers among a module's children by int8 ones, which cannot be trained or stored.

    Args:
        module: A float32 module on the CPU.
    """
    for name, layer in module.named_children():
        if isinstance(layer, nn.LSTM):
            setattr(module, name, Int8Lstm(layer))
        elif isinstance(layer, nn.Linear):
            setattr(module, name, Int8Linear(layer.weight, layer.bias))


@_fastmath_kernel
def update_lstm_state(gates: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply an LSTM's gates in one pass over memory.

    Args:
        gates: float32 [B, 4 * size], the pre-activations in torch's order.
        cells: float32 [B, size], the previous cell states.

    Returns:
        The new hidden states and cell states, each [B, size].
    """
    size = cells.shape[1]
    states = np.empty(cells.shape, np.float32)
    new_cells = np.empty(cells.shape, np.float32)
    for row in range(len(cells)):
        input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates[row])
        for k in range(size):
            new_cells[row, k] = _sigmoid(forget_gate[k]) * cells[row, k] + _sigmoid(input_gate[k]) * _tanh(cell_gate[k])
        for k in range(size):
            states[row, k] = _sigmoid(output_gate[k]) * _tanh(new_cells[row, k])
    return states, new_cells


@njit(inline="always")
def _split_gates(gates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    size = len(gates) // 4
    return gates[:size], gates[size : 2 * size], gates[2 * size : 3 * size], gates[3 * size :]


@njit(inline="always")
def _tanh(x: np.float32) -> np.float32:
    """Approximate tanh within 0.0001 by Lambert's continued fraction, which vectorises, unlike the library's."""
    f32 = np.float32
    x = min(max(x, f32(-_TANH_SATURATION)), f32(_TANH_SATURATION))
    square = x * x
    numerator = f32(135135) + square * (f32(17325) + square * (f32(378) + square))
    denominator = f32(135135) + square * (f32(62370) + square * (f32(3150) + square * f32(28)))
    return x * numerator / denominator


@njit(inline="always")
def _sigmoid(x: np.float32) -> np.float32:
    half = np.float32(0.5)
    return half + half * _tanh(half * x)


@_fastmath_kernel
def _quantize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return uint8 `quantized`, `scales` and `minima`, so that ``rows[i] ≈ minima[i] + scales[i] * quantized[i]``."""
    quantized = np.empty(rows.shape, np.uint8)
    scales = np.empty(len(rows), np.float32)
    minima = np.empty(len(rows), np.float32)
    for row in range(len(rows)):
        minimum = maximum = np.float32(0)
        for k in range(rows.shape[1]):
            minimum = rows[row, k] if rows[row, k] < minimum else minimum
            maximum = rows[row, k] if rows[row, k] > maximum else maximum
        scales[row] = (maximum - minimum + _MIN_RANGE) / _MAX_QUANTIZED_INPUT
        minima[row] = minimum
        inverse_scale = np.float32(1) / scales[row]
        for k in range(rows.shape[1]):
            quantized[row, k] = np.int32((rows[row, k] - minimum) * inverse_scale + np.float32(0.5))
    return quantized, scales, minima


@_fastmath_kernel
def _dequantize_products(
    products: np.ndarray, scales: np.ndarray, minima: np.ndarray, weight_sums: np.ndarray, bias: np.ndarray
) -> None:
    """Convert the `products` of quantised rows to those of the original rows, and add `bias`, in place."""
    for row in range(len(products)):
        scale = scales[row]
        minimum = minima[row]
        for k in range(products.shape[1]):
            products[row, k] = scale * products[row, k] + minimum * weight_sums[k] + bias[k]
