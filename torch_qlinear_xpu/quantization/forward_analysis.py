"""Decides from its traced graph whether a subclass of `nn.Linear` computes a plain linear layer."""

import copy
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

_MATMULS = (operator.matmul, torch.matmul, "matmul")
_ADDITIONS = (operator.add, torch.add, "add")


def _is_attribute(node: Any, name: str) -> bool:
    return isinstance(node, fx.Node) and node.op == "get_attr" and node.target == name


def _get_operands(node: Any, targets: tuple[Any, ...]) -> tuple[Any, ...]:
    return node.args if isinstance(node, fx.Node) and node.target in targets and not node.kwargs else ()


def _is_transposed_weight(node: Any) -> bool:
    operands = _get_operands(node, (getattr, "t", torch.t))
    return bool(operands) and _is_attribute(operands[0], "weight") and operands[1:] in ((), ("T",), ("mT",))


def _is_linear(node: Any, x: fx.Node, has_bias: bool) -> bool:
    if operands := _get_operands(node, (F.linear,)):
        bias = operands[2] if len(operands) == 3 else None
        fits_bias = _is_attribute(bias, "bias") if has_bias else bias is None
        return operands[0] is x and _is_attribute(operands[1], "weight") and fits_bias
    if has_bias:
        terms = _get_operands(node, _ADDITIONS)
        return len(terms) == 2 and any(
            _is_attribute(b, "bias") and _is_linear(a, x, False) for a, b in (terms, terms[::-1])
        )
    operands = _get_operands(node, _MATMULS)
    return len(operands) == 2 and operands[0] is x and _is_transposed_weight(operands[1])


def computes_linear(layer: nn.Linear) -> bool:
    """In training and in evaluation mode. Tracing fails on a branch that depends on the input, which counts as no."""
    for is_training in (False, True):
        layer_copy = copy.copy(layer)
        layer_copy.training = is_training
        try:
            graph = fx.Tracer().trace(layer_copy)
        except Exception:  # the model's own code may raise anything on a proxy
            return False
        inputs = graph.find_nodes(op="placeholder")
        has_side_effects = any(not node.users for node in graph.nodes if node.op.startswith("call"))
        if (
            len(inputs) != 1
            or has_side_effects
            or not _is_linear(graph.output_node().args[0], inputs[0], layer.bias is not None)
        ):
            return False
    return True
