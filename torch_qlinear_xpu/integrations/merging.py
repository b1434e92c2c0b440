"""Writing a small update, such as an adapter's, into a quantized weight.

Rounding to nearest would return every weight to its old integer wherever the update is below half a step, and so
discard most of an adapter. The result is int8, whose steps are 16 times finer than 4-bit ones, and is rounded
stochastically, which preserves the update in expectation.
"""

import torch
from torch import Tensor

from ..config import QuantizationOptions
from ..nn.parameter import QuantizedParameter
from ..ops.native import ops
from ..quantization.rounding import quantize_matrix
from ..weight import QuantizedWeight, iterate_row_blocks


def _round_stochastically(matrix: Tensor, nearest: QuantizedWeight) -> QuantizedWeight:
    """`nearest` supplies the scales and the input transform."""
    state, generator = nearest.get_state(), torch.Generator().manual_seed(0)
    rows, values = matrix.flatten(0, -2), state["weight_int8"].flatten(0, -2)
    scales = state["weight_scale"].reshape(-1, 1)
    for block in iterate_row_blocks(rows.shape):
        transformed = (rows[block].float() / state["input_factors"]).contiguous()
        transformed = ops._rotate.default(transformed, False) if nearest.is_rotated else transformed
        levels = transformed / scales[block].where(scales[block] != 0, 1)
        noise = torch.rand(levels.shape, generator=generator, device="cpu").to(levels.device)
        values[block] = (levels + noise).floor_().clamp_(-127, 127)
    return QuantizedWeight.from_state(state | {"weight_int8": values.view(nearest.shape)}, nearest.shape)


@torch.no_grad()
def apply_update(parameter: QuantizedParameter, values: Tensor) -> QuantizedWeight | None:
    """Sets `parameter` to `values`, and returns a copy of its previous weight. None if they were equal already."""
    if torch.equal(parameter.read(), values):
        return None
    weight, matrix = parameter.quantized, parameter.view_as_matrix(values.detach())
    options = QuantizationOptions(activations="float" if weight.has_float_activations else "int8")
    factors = weight.input_factors if weight.input_permutation is None else None
    updated = _round_stochastically(matrix, quantize_matrix(matrix, options, factors))
    previous = weight.to(weight.device)
    weight.assign(updated)
    return previous
