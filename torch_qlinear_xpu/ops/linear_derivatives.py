"""The derivative of each linear operator: that of the float layer with the dequantized weight.

Rounding the input counts as the identity. Post-ops, gates and norms are differentiated at the values that the forward
pass computed, so fusing them does not change a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.linear import add_other, normalize_rows
from .arguments import Arguments, call_by_name, has_post_op, split_list_arguments
from .autograd import Call, DecompositionRule, DerivativeRule, TensorKey, Tensors
from .limits import FLOAT_DTYPES
from .native import call_with_concrete_sizes, info, ops

_WITHOUT_EPILOGUE = dict.fromkeys(("other", "post_op", "alpha", "beta")) | {
    "other_scale": 1.0,
    "other_zero_point": 0,
    "out_dtype": torch.float32,
}


def _apply_post_op(y: Tensor, arguments: Arguments) -> Tensor:
    if not has_post_op(arguments):
        return y
    return ops.eltwise.default(y, arguments["post_op"], arguments["alpha"], arguments["beta"])


def _decompose_linear(name: str, /, **arguments: Any) -> Tensor:
    y = call_by_name(getattr(ops, name).default, arguments | _WITHOUT_EPILOGUE)
    y = add_other(y, arguments["other"], arguments.get("other_scale", 1.0), arguments.get("other_zero_point", 0))
    return _apply_post_op(y, arguments)


def _decompose_pointwise(**arguments: Any) -> Tensor:
    product_only: dict[str, Any] = {"post_op": 0, "alpha": 0.0, "beta": 0.0, "other": None, "other_scale": 1.0}
    product_only |= {"other_zp": 0, "binary_alpha": 1.0, "is_sum": False, "output_dtype": torch.float32}
    y = call_by_name(ops._pointwise.default, arguments | product_only)
    return _apply_post_op(add_other(y, arguments["other"], arguments["other_scale"], arguments["other_zp"]), arguments)


def _decompose_fused_linear(name: str, /, **arguments: Any) -> list[Tensor]:
    x = normalize_rows(**arguments)
    op, layers = getattr(ops, name).default, split_list_arguments(arguments | _WITHOUT_EPILOGUE | {"x": x})
    first, *rest = (call_by_name(op, layer) for layer in layers)
    first = _apply_post_op(first, arguments)
    return ([first * rest[0]] if arguments["gated"] else [first, *rest]) + [x] * arguments["keep_norm"]


def _sum_to_shape(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """The adjoint of broadcasting. `shape` may have more leading ones than `gradient` has dimensions."""
    return gradient.float().expand(torch.broadcast_shapes(gradient.shape, shape)).sum_to_size(shape)


class _LinearRule(DecompositionRule):
    """Without a post-op the operator is affine, so its derivative needs neither the inputs nor a recomputation."""

    def __init__(self, decompose: Callable[..., Tensor], product_name: str) -> None:
        super().__init__(decompose, "x", "bias", "other")
        self.product_name = product_name

    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return self.differentiable_names if outputs[0].dtype in FLOAT_DTYPES else ()

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        return arguments if has_post_op(arguments) else arguments | dict.fromkeys(self.differentiable_names)

    def _multiply(self, call: Call, x: Tensor, backward: bool) -> Tensor:
        return call_by_name(getattr(ops, self.product_name).default, call.arguments | {"x": x, "backward": backward})

    def _compute_gradient(self, call: Call, key: TensorKey, gradient: Tensor) -> Tensor:
        shape = call.shapes[key]
        if key[0] == "x":
            return self._multiply(call, _sum_to_shape(gradient, (*shape[:-1], gradient.shape[-1])), backward=True)
        gradient = _sum_to_shape(gradient, shape)
        return gradient * call.arguments.get("other_scale", 1.0) if key[0] == "other" else gradient

    def _compute_tangent(self, call: Call, key: TensorKey, tangent: Tensor) -> Tensor:
        if key[0] == "x":
            return self._multiply(call, tangent, backward=False)
        return tangent.float() * call.arguments.get("other_scale", 1.0) if key[0] == "other" else tangent.flatten()

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        if has_post_op(call.arguments):
            return super().compute_gradients(call, keys, gradients)
        return [self._compute_gradient(call, key, gradients[0]) for key in keys]

    def compute_tangents(self, call: Call, tangents: Tensors) -> Sequence[Tensor | None]:
        if has_post_op(call.arguments):
            return super().compute_tangents(call, tangents)
        return [functools.reduce(torch.add, [self._compute_tangent(call, *item) for item in tangents.items()])]


class _PointwiseRule(_LinearRule):
    """Its input has 8 bits, so only `bias` and `other` can require a derivative."""

    # Checkpointing's hook raises an exception, whose type would not survive the C++ operators that call this one.
    supports_saved_tensor_hooks = False

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        epilogue = {
            "post_op": call_with_concrete_sizes(info.function_name, arguments["post_op"]),
            "other_scale": arguments["binary_alpha"] * arguments["other_scale"],
        }
        if not has_post_op(epilogue):
            return epilogue
        other = arguments["other"]  # which `sum` overwrites after this call
        return arguments | epilogue | {"other": other.clone() if arguments["is_sum"] else other}


class _ExpertRule(_LinearRule):
    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        return super().select_saved(arguments | {"post_op": None}, outputs)

    @staticmethod
    def _get_bias_rows(call: Call) -> tuple[Tensor, int]:
        """The row of `bias` for each slot, and the expert count, which is also the row of an index out of range."""
        indices, expert_count = call.arguments["expert_indices"].long(), call.shapes["bias", None][0]
        return torch.where((indices >= 0) & (indices < expert_count), indices, expert_count), expert_count

    def _compute_gradient(self, call: Call, key: TensorKey, gradient: Tensor) -> Tensor:
        if key[0] == "x":
            per_slot = self._multiply(call, gradient, backward=True)
            return per_slot.sum(1) if len(call.shapes[key]) == 2 else per_slot
        rows, expert_count = self._get_bias_rows(call)
        sums = gradient.new_zeros((expert_count + 1, gradient.shape[-1]), dtype=torch.float32)
        return sums.index_add(0, rows.flatten(), gradient.flatten(0, 1).float())[:-1]

    def _compute_tangent(self, call: Call, key: TensorKey, tangent: Tensor) -> Tensor:
        if key[0] == "bias":
            return torch.nn.functional.pad(tangent, (0, 0, 0, 1))[self._get_bias_rows(call)[0]]
        per_slot = tangent[:, None] if tangent.dim() == 2 else tangent
        return self._multiply(call, per_slot.expand(*call.arguments["expert_indices"].shape, -1), backward=False)


def _make_fused_rule(name: str) -> DerivativeRule:
    return DecompositionRule(functools.partial(_decompose_fused_linear, name), "x", "bias", "norm_weight", "norm_bias")


LINEAR = _LinearRule(functools.partial(_decompose_linear, "linear"), "_float_linear")
POINTWISE = _PointwiseRule(_decompose_pointwise, "_float_linear")
FUSED_LINEAR = _make_fused_rule("linear")
WEIGHT_LINEAR = _LinearRule(functools.partial(_decompose_linear, "weight_linear"), "_float_weight_linear")
EXPERT_LINEAR = _ExpertRule(WEIGHT_LINEAR.decompose, WEIGHT_LINEAR.product_name)
FUSED_WEIGHT_LINEAR = _make_fused_rule("weight_linear")
