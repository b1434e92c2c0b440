"""The operators that make an undefined derivative raise when it is computed, also in a compiled graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch_compat.autograd import may_need_derivative
from .arguments import Arguments
from .autograd import Call, DerivativeRule, TensorKey, Tensors
from .native import ops
from .registry import Operator


def forbid_partial_derivative(output: Tensor, sources: list[Tensor]) -> Tensor:
    """Returns `output`, whose derivative with respect to `sources` then raises. Pickled graphs name this function."""
    return ops._forbid_derivative.default(output, sources) if may_need_derivative(sources) else output


class _IdentityRule(DerivativeRule):
    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return ("output",)

    def describe_undefined(self, operator_name: str, argument_name: str) -> str:
        return (
            "a PT2E graph has no gradient with respect to the inputs and parameters that precede its quantizations; "
            "detach or freeze them"
        )

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return gradients

    def compute_tangents(self, call: Call, tangents: Tensors) -> list[Tensor]:
        return [tangents["output", None].clone()]


def _raise_gradient_error(gradient: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


OPERATORS = [
    Operator(
        "_refuse_gradient",
        fake=lambda gradient, **_: gradient.new_empty((), dtype=torch.float32),
        reference=_raise_gradient_error,
        schema="(Tensor gradient, str message) -> Tensor",
    ),
    Operator(
        "_forbid_derivative",
        fake=lambda output, **_: torch.empty_like(output),
        reference=lambda output, **_: output.clone(),
        derivative=_IdentityRule(),
        schema="(Tensor output, Tensor[] sources) -> Tensor",
    ),
]
