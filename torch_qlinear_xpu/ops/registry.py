"""One row for each operator, from which its Python kernels are registered."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.dispatch import FakeTensor, OpOverload, tree_leaves
from . import xpu
from .arguments import bind_arguments
from .autograd import UNDEFINED, DerivativeRule, register_derivative
from .batching import register_batching
from .native import call_with_concrete_sizes, checks, ops

__all__ = ["REGISTRY", "Operator", "call_with_concrete_sizes", "register_operator"]


@dataclass(frozen=True)
class Operator:
    """`fake` and `reference` receive every argument by name."""

    name: str
    fake: Callable[..., Any]  # allocates the outputs, for tracing
    reference: Callable[..., Any]  # computes them in plain PyTorch
    derivative: DerivativeRule | None = UNDEFINED  # None if every output has an integer dtype
    row_arguments: tuple[str, ...] = ()  # the tensors whose leading dimensions index independent rows, for vmap
    schema: str | None = None  # given if C++ does not define the operator

    @property
    def op(self) -> OpOverload:
        return getattr(ops, self.name).default

    @functools.cached_property
    def check(self) -> Callable[..., Any] | None:
        """The C++ validation, which raises the same errors on every device and allocates the outputs."""
        return getattr(checks, self.name, None)

    def run_reference(self, *args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(self.op, args, kwargs)
        if self.check is None:
            return self.reference(**arguments)
        outputs = self.check(*args, **kwargs)
        with torch.no_grad():
            for output, result in zip(tree_leaves(outputs), tree_leaves(self.reference(**arguments)), strict=True):
                if output is not None:
                    (output.view(torch.uint8) if result.dtype == torch.uint8 else output).copy_(result)
        return outputs


REGISTRY: dict[str, Operator] = {}


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"torch_qlinear_xpu is using its slow reference on xpu: {reason}", stacklevel=1)


def _run_fallback(operator: Operator, first: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    """The first call on an XPU arrives here and loads the back end, which receives all later calls."""
    if operator.check is not None and first is not None and first.is_xpu:
        if (reason := xpu.load()) is None:
            return operator.op(first, *args, **kwargs)
        _warn_once(reason)
    return operator.run_reference(first, *args, **kwargs)


def register_operator(library: torch.library.Library, operator: Operator) -> None:
    if operator.schema is not None:
        library.define(operator.name + operator.schema, tags=[torch.Tag.pt2_compliant_tag])
    op = operator.op

    def run_fake(*args: Any, **kwargs: Any) -> Any:
        if operator.check is not None and not any(isinstance(arg, FakeTensor) for arg in args):
            return operator.check(*args, **kwargs)  # meta tensors, whose sizes are concrete
        return operator.fake(**bind_arguments(op, args, kwargs))

    library.impl(op, functools.partial(_run_fallback, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(op, run_fake, lib=library)
    register_batching(library, op, operator.row_arguments)
    if operator.derivative is not None:
        register_derivative(library, op, operator.derivative)
    REGISTRY[operator.name] = operator
