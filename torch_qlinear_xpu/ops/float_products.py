"""Products with a dequantized weight, in float32, which the linear operators' derivatives are made of.

They dequantize one block of rows at a time. As operators they are opaque to compilers, which keeps that memory bound.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.linear import broadcast_parameter, get_weight_shape
from ..reference.rotation import rotate_blocks
from .arguments import Arguments, call_by_name
from .autograd import Call, DerivativeRule, TensorKey, Tensors
from .limits import PANEL_WIDTH
from .native import ops
from .registry import Operator

_BLOCK_ELEMENT_COUNT = 1 << 20


def _multiply_by_blocks(
    x: Tensor, weight_shape: Sequence[int], dequantize_rows: Callable[[int, int], Tensor], backward: bool
) -> Tensor:
    """x · weightᵀ, or x · weight if `backward`. `dequantize_rows` takes the first row and the row count."""
    out_features, in_features = weight_shape
    block_size = max(_BLOCK_ELEMENT_COUNT // max(in_features, 1) // PANEL_WIDTH, 1) * PANEL_WIDTH
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    result = x.new_zeros((*x.shape[:-1], in_features if backward else out_features), dtype=torch.float32)
    result_rows = result.view(len(rows), result.shape[-1])
    rows = rows if backward else rows.float()
    for start in range(0, out_features, block_size):
        block = dequantize_rows(start, min(block_size, out_features - start))
        if backward:
            result_rows.addmm_(rows[:, start : start + block_size].float(), block)
        else:
            result_rows[:, start : start + block_size].addmm_(rows, block.T)
    return result


def _multiply_prepacked(
    x: Tensor, backward: bool, packed: Tensor, w_scale: Any, w_zero_point: Any, rotate: bool
) -> Tensor:
    weight_shape = get_weight_shape(packed)
    scales, zero_points = (
        torch.as_tensor(broadcast_parameter(each, (-1, 1)), device=x.device).expand(weight_shape[0], 1)
        for each in (w_scale, w_zero_point)
    )

    def dequantize_rows(first_row: int, row_count: int) -> Tensor:
        rows = slice(first_row, first_row + row_count)
        values = ops._unpack_rows(packed, first_row, row_count)
        return values.float().sub_(zero_points[rows]).mul_(scales[rows])

    x = rotate_blocks(x.float()) if rotate and not backward else x
    result = _multiply_by_blocks(x, weight_shape, dequantize_rows, backward)
    return rotate_blocks(result, inverse=True) if rotate and backward else result


def _multiply_packed(x: Tensor, backward: bool, expert_indices: Tensor | None, **weight: Any) -> Tensor:
    out_features, in_features = weight["out_features"], weight["in_features"]

    def multiply_expert(rows: Tensor, expert: int) -> Tensor:
        def dequantize_rows(first_row: int, row_count: int) -> Tensor:
            indices = torch.arange(row_count, device=x.device) + (expert * out_features + first_row)
            return call_by_name(ops.embedding.default, weight | {"indices": indices, "dtype": torch.float32})

        return _multiply_by_blocks(rows, (out_features, in_features), dequantize_rows, backward)

    if expert_indices is None:
        return multiply_expert(x, 0)
    result = _fake_packed(x, backward, out_features, in_features).zero_()
    for expert in expert_indices.unique().tolist():
        if 0 <= expert < len(weight["packed"]):
            is_selected = expert_indices == expert
            result[..., is_selected, :] = multiply_expert(x[..., is_selected, :], expert)
    return result


def _fake_packed(x: Tensor, backward: bool, out_features: int, in_features: int, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], in_features if backward else out_features), dtype=torch.float32)


class _ProductRule(DerivativeRule):
    def __init__(self, name: str) -> None:
        self.name = name

    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return ("x",)

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        return arguments | {"x": None}

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> list[Tensor]:
        transposed = call.arguments | {"x": gradients[0], "backward": not call.arguments["backward"]}
        return [call_by_name(getattr(ops, self.name).default, transposed)]

    def compute_tangents(self, call: Call, tangents: Tensors) -> list[Tensor]:
        return [call_by_name(getattr(ops, self.name).default, call.arguments | {"x": tangents["x", None]})]


OPERATORS = [
    Operator(
        "_float_linear",
        fake=lambda x, backward, packed, **_: _fake_packed(x, backward, *get_weight_shape(packed)),
        reference=_multiply_prepacked,
        derivative=_ProductRule("_float_linear"),
        row_arguments=("x",),
        schema="(Tensor x, bool backward, Tensor packed, Tensor? w_scale, float? w_scale_number, "
        "Tensor? w_zero_point, int? w_zero_point_number, bool rotate) -> Tensor",
    ),
    # With expert_indices [T, S], x is [..., T, S, features].
    Operator(
        "_float_weight_linear",
        fake=_fake_packed,
        reference=_multiply_packed,
        derivative=_ProductRule("_float_weight_linear"),
        row_arguments=("x",),
        schema="(Tensor x, bool backward, Tensor packed, int format, int out_features, int in_features, "
        "int input_flags, Tensor? row_sums, Tensor? input_factors, Tensor? expert_indices) -> Tensor",
    ),
]
