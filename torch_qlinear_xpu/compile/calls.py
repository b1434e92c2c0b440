"""Resolves FX nodes to operator schemas, however the model spelled them: `a + b`, `a.add(other=b)`, `aten.add.Tensor`.

A node that resolves to no schema is assumed to write to any tensor.
"""

import builtins
import functools
import inspect
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._torch_compat.compiler import is_erased
from .._torch_compat.dispatch import OpOverload, OpOverloadPacket, get_schema, is_composite
from ..ops.arguments import Arguments, bind_arguments
from .nodes import get_fake_value, get_sole_user, is_tensor, needs_gradient

LINEAR_OPERATORS = ("qlinear_xpu::linear", "qlinear_xpu::weight_linear")
INNER_TENSOR_ACCESS = "export::access_subclass_inner_tensor"

_PYTHON_OPERATORS: dict[Any, str] = {
    operator.add: "add", operator.iadd: "add_", operator.sub: "sub", operator.mul: "mul", operator.imul: "mul_",
    operator.truediv: "div", operator.neg: "neg", operator.pow: "pow", operator.matmul: "matmul",
}  # fmt: skip
# Python functions that do nothing but call the ATen operator of the same name. Others, such as F.embedding, do more.
_FUNCTIONAL_WRAPPERS = (
    F.dropout, F.hardsigmoid, F.hardswish, F.hardtanh, F.layer_norm, F.leaky_relu, F.mish, F.relu, F.relu6, F.rms_norm,
    F.sigmoid, F.silu, F.tanh,
)  # fmt: skip
_ALIASES = {"multiply": "mul", "true_divide": "div", "divide": "div", "special_erf": "erf", "special_expit": "sigmoid"}
_ALIASES |= dict.fromkeys(("float", "half", "bfloat16", "double", "type", "type_as"), "to")
_PARAMETER_ALIASES = {"self": "input", "training": "train"}


@dataclass(frozen=True)
class _Operator:
    name: str  # with its namespace, unless that is aten
    overloads: tuple[OpOverload, ...]
    may_write: bool
    tags: frozenset[torch.Tag]


def _may_write(op: OpOverload) -> bool:
    schema = get_schema(op)
    # Schemas omit the writes to running statistics, and a composite outside ATen may call anything.
    has_statistics = any(argument.name == "running_mean" for argument in schema.arguments)
    is_opaque = op.namespace != "aten" and is_composite(op) and schema.name != INNER_TENSOR_ACCESS
    return schema.is_mutable or not schema.returns or has_statistics or is_opaque


@functools.cache
def _describe_operator(target: OpOverload | OpOverloadPacket) -> _Operator | None:
    overloads = [target] if isinstance(target, OpOverload) else [getattr(target, name) for name in target.overloads()]
    if isinstance(target, OpOverloadPacket):
        overloads = [op for op in overloads if not any(argument.is_out for argument in get_schema(op).arguments)]
    if not overloads:
        return None
    name = get_schema(overloads[0]).name.removeprefix("aten::")
    tags = frozenset(tag for op in overloads for tag in op.tags)
    return _Operator(_ALIASES.get(name, name), tuple(overloads), any(map(_may_write, overloads)), tags)


def _bind_functional_wrapper(node: Node) -> Arguments:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def _get_aten_name(node: Node) -> str:
    target: Any = node.target
    if node.op == "call_method":
        return _ALIASES.get(target, target) if is_tensor(node.args[0]) else ""
    if any(target is function for function in _FUNCTIONAL_WRAPPERS):
        return target.__name__ + ("" if _bind_functional_wrapper(node).get("inplace", False) is False else "_")
    if not isinstance(target, BuiltinFunctionType):
        return ""
    # torch's builtins are generated from the schemas.
    is_generated = (target.__module__ or "").partition(".")[0] == "torch"
    return target.__name__ if is_generated else _PYTHON_OPERATORS.get(target, "")


def _resolve_operator(node: Any) -> _Operator | None:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    if isinstance(node.target, OpOverload):
        return _describe_operator(node.target)
    if node.kwargs.get("out") is not None:
        return None
    is_packet = isinstance(node.target, OpOverloadPacket)
    packet = node.target if is_packet else getattr(torch.ops.aten, _get_aten_name(node), None)
    return _describe_operator(packet) if isinstance(packet, OpOverloadPacket) else None


def get_op_name(node: Any) -> str:
    """The name of the operator that a node calls, or an empty string."""
    return resolved.name if (resolved := _resolve_operator(node)) else ""


def get_overload(node: Node) -> OpOverload:
    """For an operator that has only one."""
    return node.target if isinstance(node.target, OpOverload) else node.target.default  # type: ignore[union-attr]


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return (resolved := _resolve_operator(node)) is not None and tag in resolved.tags


def get_first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self"))


def _bind_to_schema(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
    parameters = {_PARAMETER_ALIASES.get(each.name, each.name): each for each in get_schema(op).arguments}
    positional_names = [name for name, parameter in parameters.items() if not parameter.kwarg_only]
    given = dict(zip(positional_names, args, strict=False)) | kwargs
    if len(given) < len(args) + len(kwargs) or given.keys() - parameters.keys():
        return None
    arguments = {name: each.default_value for name, each in parameters.items() if each.has_default_value()} | given
    return arguments if len(arguments) == len(parameters) else None


def get_arguments(node: Node) -> Arguments | None:
    """Every argument by its name in the schema, where `self` is called `input`. None if no overload accepts them."""
    if (resolved := _resolve_operator(node)) is None:
        return None
    if resolved.name.startswith("qlinear_xpu::") and len(resolved.overloads) == 1:
        return bind_arguments(resolved.overloads[0], node.args, node.kwargs)
    is_wrapper = any(node.target is function for function in _FUNCTIONAL_WRAPPERS)
    args, kwargs = ((), _bind_functional_wrapper(node)) if is_wrapper else (node.args, node.kwargs)
    kwargs = {_PARAMETER_ALIASES.get(name, name): value for name, value in kwargs.items() if name != "inplace"}
    return next(filter(None, (_bind_to_schema(op, args, kwargs) for op in resolved.overloads)), None)


def _is_pure(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target is operator.getitem or node.target is builtins.getattr:
        return True
    if node.op == "call_module":
        return node.target == "_guards_fn"  # torch.export's check of the input shapes
    if (resolved := _resolve_operator(node)) is not None:
        return not resolved.may_write
    is_symbolic = isinstance(get_fake_value(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and not any(isinstance(get_fake_value(each), torch.Tensor) for each in node.all_input_nodes)


def _overwrites_temporary(node: Node) -> bool:
    """As in `relu_(linear(x))`, where no other node can observe the write."""
    resolved, source = _resolve_operator(node), get_first_argument(node)
    if resolved is None or get_op_name(source) not in ("linear", *LINEAR_OPERATORS) or get_sole_user(source) is None:
        return False
    written = {
        index for op in resolved.overloads for index, each in enumerate(get_schema(op).arguments) if each.is_write
    }
    return written == {0} and torch.Tag.inplace_view not in resolved.tags


def get_pure_op_name(node: Any) -> str:
    """The name of the pure operator that a node is equivalent to, or an empty string."""
    if not (name := get_op_name(node)) or _is_pure(node):
        return name
    return name.removesuffix("_") if _overwrites_temporary(node) else ""


def match_call(node: Any, *names: str) -> Arguments | None:
    """The node's arguments, if it computes a plain tensor with one of the named pure operators."""
    return get_arguments(node) if get_pure_op_name(node) in names and is_tensor(node) else None


def skip_casts(node: Any, dtypes: Iterable[torch.dtype]) -> list[Any]:
    """`node`, then the input of each cast that precedes it, as long as the casts produce one of `dtypes`."""
    chain = [node]
    while get_pure_op_name(node) in ("to", "_to_copy") and is_tensor(node):
        source = get_first_argument(node)
        before, after = get_fake_value(source), get_fake_value(node)
        if not is_tensor(source) or after.dtype not in dtypes or before.device != after.device:
            break
        chain.append(node := source)
    return chain


def can_reorder_nodes(nodes: Iterable[Node]) -> bool:
    """Whether each of these nodes could run at the position of any other: nothing between them writes a tensor."""
    group = set(nodes)
    node, last = min(group), max(group)
    while node is not last:
        if node not in group and not _is_pure(node) and not _overwrites_temporary(node):
            return False
        node = node.next
    return True


def can_fuse_nodes(nodes: Iterable[Node]) -> bool:
    """A fused operator's backward pass recomputes its intermediate values, so training keeps the separate nodes."""
    group = set(nodes)
    return can_reorder_nodes(group) and not any(map(needs_gradient, group))


def is_movable(node: Node) -> bool:
    """Whether the node may run earlier, or not at all."""
    return _is_pure(node) and not has_tag(node, torch.Tag.nondeterministic_seeded)


def replace_node(old: Node, new: Node) -> None:
    """Also removes the tensors that only `old` needed."""
    old.replace_all_uses_with(new)
    pending = [old]
    while pending:
        if not is_erased(node := pending.pop()):
            inputs = [each for each in node.all_input_nodes if each.op != "placeholder" and is_tensor(each)]
            node.graph.erase_node(node)
            pending += [each for each in inputs if not each.users and is_movable(each)]
