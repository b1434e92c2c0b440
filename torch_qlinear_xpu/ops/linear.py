"""The registry rows of the operators whose weights come from `prepack`."""

from typing import Any

import torch
from torch import Tensor

from .._torch_compat.autograd import enable_kernels_on_demand, skip_autograd_by_default
from ..reference import linear as reference
from ..reference.rotation import rotate_blocks
from . import linear_derivatives
from .autograd import DecompositionRule
from .native import call_with_concrete_sizes, info, ops
from .registry import Operator
from .xpu import get_backend_name


def _fake_prepack(weight: Tensor, **_: Any) -> Tensor:
    return weight.new_empty(call_with_concrete_sizes(info.packed_shape, get_backend_name(weight.device), *weight.shape))


def _fake_unpack(packed: Tensor, row_count: int | None = None, **_: Any) -> Tensor:
    out_features, in_features = reference.get_weight_shape(packed)
    return packed.new_empty(out_features if row_count is None else row_count, in_features)


def _fake_quantize_rows(x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _fake_linear(
    x: Tensor, packed: Tensor, other: Tensor | None = None, out_dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    shape = (*x.shape[:-1], packed.shape[1 if packed.dim() == 2 else 0])
    return x.new_empty(shape if other is None else torch.broadcast_shapes(shape, other.shape), dtype=out_dtype)


def _fake_pointwise(qx: Tensor, qw: Tensor, other: Tensor | None, output_dtype: torch.dtype | None, **_: Any) -> Tensor:
    return _fake_linear(qx, qw, other, output_dtype)


def _fake_fused_linear(x: Tensor, packed: list[Tensor], gated: bool, keep_norm: bool, **_: Any) -> list[Tensor]:
    return [_fake_linear(x, weight) for weight in packed[gated:]] + ([x.new_empty(x.shape)] if keep_norm else [])


OPERATORS = [
    Operator("qlinear_prepack", fake=_fake_prepack, reference=reference.qlinear_prepack, derivative=None),
    Operator("unpack", fake=_fake_unpack, reference=reference.unpack, derivative=None),
    Operator(
        "_unpack_rows",
        fake=_fake_unpack,
        reference=lambda packed, first_row, row_count: reference.unpack(packed)[first_row : first_row + row_count],
        derivative=None,
    ),
    Operator("quantize_rows", fake=_fake_quantize_rows, reference=reference.quantize_rows, row_arguments=("x",)),
    Operator(
        "linear",
        fake=_fake_linear,
        reference=reference.linear,
        derivative=linear_derivatives.LINEAR,
        row_arguments=("x", "other", "x_scale", "x_zero_point"),
    ),
    Operator(
        "fused_linear",
        fake=_fake_fused_linear,
        reference=reference.fused_linear,
        derivative=linear_derivatives.FUSED_LINEAR,
        row_arguments=("x",),
    ),
    Operator(
        "_pointwise",
        fake=_fake_pointwise,
        reference=reference.pointwise,
        derivative=linear_derivatives.POINTWISE,
        row_arguments=("qx", "other", "x_scale", "x_zero_point"),
    ),
    # Exported programs that read a layer's weight call this.
    Operator(
        "_rotate",
        fake=lambda x, **_: x.new_empty(x.shape),
        reference=rotate_blocks,
        derivative=DecompositionRule(rotate_blocks, "x"),
        row_arguments=("x",),
        schema="(Tensor x, bool inverse) -> Tensor",
    ),
]


def register_onednn_operators(library: torch.library.Library) -> None:
    """They decompose into `_pointwise`, and so need no rows. The unary ones also have back-end kernels."""
    skip_autograd_by_default(library, ops.qlinear_pointwise.default)
    skip_autograd_by_default(library, ops.qlinear_pointwise.tensor)
    enable_kernels_on_demand(ops.qlinear_pointwise)
    for name in ops.qlinear_pointwise.overloads():
        op = getattr(ops.qlinear_pointwise, name)
        library.impl(op, op.decompose, "FuncTorchBatched")
