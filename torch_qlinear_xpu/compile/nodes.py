"""The fake values on FX nodes, and edits that keep them current."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._torch_compat.compiler import get_hint, guard_scalar, is_contiguous_or_false, statically_known_true, sym_eq
from .._torch_compat.dispatch import FakeTensor, OpOverload
from ..ops.arguments import Arguments, make_positional_arguments


def get_fake_value(node: Any) -> Any:
    """The value that tracing left on a node, if any."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def is_tensor(node: Any) -> bool:
    """False for subclasses, sparse tensors and torch.func's wrappers, whose operators may mean something else."""
    value = get_fake_value(node)
    return type(value) is FakeTensor and value.layout == torch.strided


def is_contiguous(node: Node) -> bool:
    return is_contiguous_or_false(get_fake_value(node))


def is_known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal in every call. It adds no guard."""
    return statically_known_true(sym_eq(a, b))


def get_constant(argument: Any) -> float | None:
    """A number that float32 can hold, or else None.

    With dynamic shapes even `math.pi` is symbolic. A pass that uses such a value has to call `specialize` on it.
    """
    value = get_fake_value(argument) if isinstance(argument, Node) else argument
    if isinstance(value, torch.SymFloat):
        value = get_hint(value)
    is_number = isinstance(value, int | float) and not math.isnan(value)
    return value if is_number and abs(value) <= torch.finfo(torch.float32).max else None


def specialize(argument: Any) -> Any:
    """The value of an argument that `get_constant` accepted. If it is symbolic, a different value recompiles."""
    return guard_scalar(get_fake_value(argument)) if isinstance(argument, Node) else argument


def needs_gradient(node: Any) -> bool:
    """Only Dynamo's graphs know the grad mode that they will run in."""
    return isinstance(node, Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


def get_sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def propagate_fake_value(node: Node) -> Node:
    """Computes the node's fake value from those of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), get_fake_value)
    is_from_dynamo = any("example_value" in each.meta for each in node.all_input_nodes)
    with torch.no_grad():
        node.meta["example_value" if is_from_dynamo else "val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    return node


def insert_call(op: OpOverload, arguments: Arguments, before: Node) -> Node:
    with before.graph.inserting_before(before):
        return propagate_fake_value(before.graph.call_function(op, make_positional_arguments(op, arguments)))


def insert_getitem(source: Node, index: int) -> Node:
    with source.graph.inserting_after(source):
        return propagate_fake_value(source.graph.call_function(operator.getitem, (source, index)))
