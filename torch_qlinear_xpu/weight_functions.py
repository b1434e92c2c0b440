"""The operator calls that use a quantized weight."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._torch_compat.tensor_subclass import is_any_autocast_enabled
from .ops.native import ops

_weight_linear, _expert_linear, _embedding = ops.weight_linear.default, ops.expert_linear.default, ops.embedding.default


class WeightOperands(Protocol):
    """A `QuantizedWeight`, or the parameter that wraps one: tracers see tensors only through the parameter."""

    descriptor: tuple[int, int, int, int]
    packed: Tensor
    row_sums: Tensor | None
    input_factors: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    input_permutation: Tensor | None


def _prepare_for_dynamo(weight: Any) -> Any:
    """Strict export would copy a parameter's inner tensors into constants. Those of an alias it traces."""
    return weight.detach() if torch.compiler.is_exporting() and isinstance(weight, Tensor) else weight


def _get_output_dtype(x: Tensor) -> torch.dtype:
    """That of `F.linear`."""
    is_cast = x.dtype is not torch.float64 and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _prepare_input(weight: WeightOperands, x: Tensor) -> Tensor:
    x = x.float() if x.dtype is torch.float64 else x
    permutation = weight.input_permutation
    # With another width, the operator names the mismatch that index_select could hide.
    return x if permutation is None or x.shape[-1:] != permutation.shape else x.index_select(-1, permutation)


def apply_linear(weight: WeightOperands, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _prepare_for_dynamo(weight) if is_dynamo_compiling() else weight
    operands = (weight.packed, *weight.descriptor, bias, weight.row_sums, weight.input_factors)
    if (
        weight.input_scale is None
        and weight.input_permutation is None
        and x.dtype is not torch.float64
        and not is_any_autocast_enabled()
    ):
        return _weight_linear(x, *operands)
    dtype = _get_output_dtype(x)
    return _weight_linear(
        _prepare_input(weight, x),
        *operands,
        torch.float32 if dtype is torch.float64 else dtype,
        input_scale=weight.input_scale,
        input_zero_point=weight.input_zero_point,
    ).to(dtype)


def multiply_by_weight(weight: WeightOperands, x: Tensor) -> Tensor:
    """x · weight in float arithmetic, as the backward pass of a linear layer needs it, one block of rows at a time."""
    operands = (weight.packed, *weight.descriptor, weight.row_sums, weight.input_factors, None)
    return _restore_column_order(weight, ops._float_weight_linear.default(x, True, *operands)).to(x.dtype)


def _restore_column_order(weight: WeightOperands, rows: Tensor) -> Tensor:
    return rows if weight.input_permutation is None else rows.index_select(-1, weight.input_permutation.argsort())


def apply_experts(weight: WeightOperands, x: Tensor, expert_indices: Tensor, bias: Tensor | None) -> Tensor:
    """[T, S, N], for `x` [T, K] or [T, S, K] and `expert_indices` [T, S]."""
    weight = _prepare_for_dynamo(weight) if is_dynamo_compiling() else weight
    operands = (weight.packed, *weight.descriptor, bias, weight.row_sums, weight.input_factors)
    return _expert_linear(_prepare_input(weight, x), expert_indices, *operands).to(_get_output_dtype(x))


def gather_rows(weight: WeightOperands, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of the float weight. In a stack, row n of expert e has index e * N + n."""
    weight = _prepare_for_dynamo(weight) if is_dynamo_compiling() else weight
    kernel_dtype = dtype if dtype.itemsize in (2, 4) else torch.float32
    rows = _embedding(indices, weight.packed, *weight.descriptor, kernel_dtype, weight.row_sums, weight.input_factors)
    rows = _restore_column_order(weight, rows)
    return rows if dtype is kernel_dtype else rows.to(dtype)
