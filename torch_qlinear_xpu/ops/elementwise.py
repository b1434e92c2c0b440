"""The registry rows of the elementwise functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import functions
from .arguments import Arguments, call_by_name
from .autograd import Call, DecompositionRule, DerivativeRule, TensorKey, Tensors
from .native import ops
from .registry import Operator


class _ElementwiseRule(DerivativeRule):
    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return ("x",)

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        saves_output = arguments["name"].endswith(functions.FROM_OUTPUT_SUFFIX)
        return arguments | {"x": None, "saved": outputs[0] if saves_output else arguments["x"]}

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> list[Tensor]:
        return [call_by_name(ops.eltwise_backward.default, call.arguments | {"gradient": gradients[0]})]

    def compute_tangents(self, call: Call, tangents: Tensors) -> list[Tensor]:
        return [call_by_name(ops.eltwise_backward.default, call.get_primals() | {"gradient": tangents["x", None]})]


def _fake_elementwise(x: Tensor, **_: Any) -> Tensor:
    return torch.empty_like(x)


OPERATORS = [
    # Exported programs may call either name.
    *(
        Operator(
            name,
            fake=_fake_elementwise,
            reference=functions.eltwise,
            derivative=_ElementwiseRule(),
            row_arguments=("x",),
        )
        for name in ("eltwise", "eltwise_no_grad")
    ),
    Operator(
        "eltwise_backward",
        fake=lambda saved, **_: torch.empty_like(saved),
        reference=functions.eltwise_backward,
        derivative=DecompositionRule(functions.eltwise_backward, "gradient", "saved"),
        row_arguments=("gradient", "saved"),
    ),
    Operator("quantized_eltwise", fake=_fake_elementwise, reference=functions.quantized_eltwise, derivative=None),
]
