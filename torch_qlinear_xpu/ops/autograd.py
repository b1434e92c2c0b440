"""The Autograd kernel of every operator. It runs the operator unchanged, then attaches its derivative rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_compat import autograd as compat
from .._torch_compat.dispatch import OpOverload, get_operator_name, get_schema, get_version, tree_leaves
from .arguments import Arguments, bind_arguments
from .native import ops

# An argument's name and, in a list argument, the element's index.
type TensorKey = tuple[str, int | None]
type Tensors = dict[TensorKey, Tensor]


# Every other argument is a tensor or a symbolic number. isinstance(value, Tensor) is slow where it fails.
_CONSTANT_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype})


def find_tensors(arguments: Arguments) -> Tensors:
    tensors: Tensors = {}
    for name, value in arguments.items():
        if type(value) is list:
            tensors |= {(name, index): item for index, item in enumerate(value) if isinstance(item, Tensor)}
        elif type(value) not in _CONSTANT_TYPES and isinstance(value, Tensor):
            tensors[name, None] = value
    return tensors


def _replace_tensors(arguments: Arguments, tensors: dict[TensorKey, Any]) -> Arguments:
    arguments = arguments.copy()
    for (name, index), tensor in tensors.items():
        old = arguments[name]
        arguments[name] = tensor if index is None else [*old[:index], tensor, *old[index + 1 :]]
    return arguments


@dataclass
class Call:
    """What a rule knows of a call when it computes a derivative."""

    arguments: Arguments  # a tensor that the rule did not save is None
    shapes: dict[TensorKey, torch.Size]  # of every tensor argument
    output_layouts: list[tuple[torch.Size, torch.dtype]]

    def get_primals(self) -> Arguments:
        """The arguments without their forward-mode tangents."""
        tensors = find_tensors(self.arguments).items()
        primals = {
            key: forward_ad.unpack_dual(each, level=0).primal for key, each in tensors if each.is_floating_point()
        }
        return _replace_tensors(self.arguments, primals)


class DerivativeRule:
    """The base rule defines no derivative, so that computing one raises. A forward pass alone never does."""

    supports_saved_tensor_hooks = True

    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return ()

    def describe_undefined(self, operator_name: str, argument_name: str) -> str:
        return f"qlinear_xpu::{operator_name} has no gradient with respect to {argument_name} in this call; detach it"

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        """The `arguments` that the two methods below receive."""
        return {}

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradient of each input in `keys`, from that of each output."""
        raise NotImplementedError

    def compute_tangents(self, call: Call, tangents: Tensors) -> Sequence[Tensor | None]:
        """The tangent of each output. None stands for zeros."""
        raise NotImplementedError


UNDEFINED = DerivativeRule()


class DecompositionRule(DerivativeRule):
    """The derivative of `decompose`, which recomputes the outputs with differentiable operators when it is needed."""

    def __init__(self, decompose: Callable[..., Any], *differentiable_names: str) -> None:
        self.decompose, self.differentiable_names = decompose, differentiable_names

    def get_differentiable_names(self, arguments: Arguments, outputs: Sequence[Tensor]) -> tuple[str, ...]:
        return self.differentiable_names

    def select_saved(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        return arguments

    def compute_gradients(self, call: Call, keys: list[TensorKey], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        def compute_outputs(*inputs: Tensor) -> list[Tensor]:
            return tree_leaves(self.decompose(**_replace_tensors(call.arguments, dict(zip(keys, inputs, strict=True)))))

        tensors = find_tensors(call.arguments)
        with compat.suspend_saved_tensor_hooks():
            outputs, pull_back, *_ = torch.func.vjp(compute_outputs, *[tensors[key] for key in keys])
        return pull_back([gradient.to(output.dtype) for gradient, output in zip(gradients, outputs, strict=True)])

    def compute_tangents(self, call: Call, tangents: Tensors) -> Sequence[Tensor | None]:
        outputs = tree_leaves(self.decompose(**call.arguments))
        return [forward_ad.unpack_dual(output, level=0).tangent for output in outputs]


class _AttachDerivative(compat.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operator_name, ctx.rule, ctx.names, saved, ctx.keys, outputs = state
        ctx.shapes = [tensor.shape for tensor in inputs]
        ctx.output_layouts = [(output.shape, output.dtype) for output in outputs]
        # What is not saved stays in ctx.arguments. Inference tensors cannot be saved, and have no version to check.
        tensors = {key: tensor for key, tensor in find_tensors(saved).items() if not tensor.is_inference()}
        ctx.versions = {}
        if not ctx.rule.supports_saved_tensor_hooks:
            ctx.versions, tensors = {key: get_version(tensor) for key, tensor in tensors.items()}, {}
        ctx.arguments, ctx.saved_keys = _replace_tensors(saved, dict.fromkeys(tensors)), list(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.save_for_forward(*tensors.values())
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def _restore_call(ctx: Any) -> Call:
        arguments = _replace_tensors(ctx.arguments, dict(zip(ctx.saved_keys, ctx.saved_tensors, strict=True)))
        for (name, _), version in ctx.versions.items():
            if get_version(arguments[name]) != version:
                raise RuntimeError(f"{name} of qlinear_xpu::{ctx.operator_name} was modified by an inplace operation")
        return Call(arguments, dict(zip(ctx.keys, ctx.shapes, strict=True)), ctx.output_layouts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return (None,) * len(ctx.needs_input_grad)
        call = _AttachDerivative._restore_call(ctx)
        required = [key for key, is_required in zip(ctx.keys, ctx.needs_input_grad[1:], strict=True) if is_required]
        # Raising from an operator lets a compiler trace a backward pass that may never run.
        results = {
            key: ops._refuse_gradient(given, ctx.rule.describe_undefined(ctx.operator_name, key[0])).expand(
                call.shapes[key]
            )
            for key in required
            if key[0] not in ctx.names
        }
        if keys := [key for key in required if key not in results]:
            dense_gradients = [
                given.new_zeros(shape, dtype=dtype) if gradient is None else gradient
                for gradient, (shape, dtype) in zip(gradients, call.output_layouts, strict=True)
            ]
            results |= zip(keys, ctx.rule.compute_gradients(call, keys, dense_gradients), strict=True)
        return None, *map(results.get, ctx.keys)

    @staticmethod
    def jvp(ctx: Any, _: None, *input_tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents = {key: each for key, each in zip(ctx.keys, input_tangents, strict=True) if each is not None}
        for name, _index in tangents:
            if name not in ctx.names:
                raise RuntimeError(ctx.rule.describe_undefined(ctx.operator_name, name))
        with compat.enable_forward_mode():
            results = ctx.rule.compute_tangents(_AttachDerivative._restore_call(ctx), tangents)
            given = next(iter(tangents.values()))
            return tuple(
                given.new_zeros(shape, dtype=dtype) if result is None else result.to(dtype).expand(shape).contiguous()
                for result, (shape, dtype) in zip(results, ctx.output_layouts, strict=True)
            )


def _attach_derivative(operator_name: str, rule: DerivativeRule, arguments: Arguments, result: Any) -> Any:
    """Makes `result`, a new tensor or a sequence of them, depend on the tensors in `arguments` through `rule`."""
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    if not any(output.is_floating_point() for output in outputs):
        return result
    inputs, names = find_tensors(arguments), rule.get_differentiable_names(arguments, outputs)
    state = operator_name, rule, names, rule.select_saved(arguments, outputs) if names else {}, list(inputs), outputs
    outputs = compat.apply_at_current_level(_AttachDerivative, state, *inputs.values())
    return outputs[0] if isinstance(result, Tensor) else type(result)(outputs)


def register_derivative(library: torch.library.Library, op: OpOverload, rule: DerivativeRule) -> None:
    operator_name = get_operator_name(op)

    def run_functional(keys: Any, *args: Any) -> Any:
        result = compat.redispatch_below_autograd(op, keys, args)
        return _attach_derivative(operator_name, rule, bind_arguments(op, args, {}), result)

    def run_in_place(keys: Any, *args: Any) -> Any:
        for (name, _), tensor in find_tensors(bind_arguments(op, args, {})).items():
            if compat.is_derivative_required(tensor):
                raise RuntimeError(rule.describe_undefined(operator_name, name))
        return compat.redispatch_below_autograd(op, keys, args)

    library.impl(op, run_in_place if get_schema(op).is_mutable else run_functional, "Autograd", with_keyset=True)
    compat.skip_autograd_by_default(library, op)
    if get_schema(op).is_mutable:
        compat.increment_version_on_call(op)
    compat.enable_kernels_on_demand(op.overloadpacket)
