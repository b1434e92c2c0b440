"""Matches the activation that follows a node: one operator, or a formula that expands to GELU or Swish."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch.fx import Node

from ..calls import get_pure_op_name, match_call
from ..nodes import get_constant, get_fake_value, get_sole_user, specialize


@dataclass
class Activation:
    post_op: str
    nodes: list[Node]  # the last is the result
    alpha: float | None = None
    beta: float | None = None
    constants: tuple[Any, ...] = ()  # the arguments whose values the match relies on

    def specialize_arguments(self) -> dict[str, Any]:
        for constant in self.constants:
            specialize(constant)
        return {"post_op": self.post_op, "alpha": self.alpha, "beta": self.beta}


# operator: (post-op, the operator's arguments that give alpha and beta)
_POST_OPS: dict[str, tuple[str, tuple[str, ...]]] = {
    **{name: (name, ()) for name in ("relu", "tanh", "mish", "hardswish", "hardsigmoid")},
    "silu": ("swish", ()),
    "sigmoid": ("logistic", ()),
    "leaky_relu": ("relu", ("negative_slope",)),
    "hardtanh": ("clip", ("min_val", "max_val")),
}


def _match_single_activation(source: Node) -> Activation | None:
    node = get_sole_user(source)
    arguments = match_call(node, "gelu", "relu6", *_POST_OPS)
    if node is None or arguments is None or arguments["input"] is not source:
        return None
    name = get_pure_op_name(node)
    if name == "gelu":
        return Activation("gelu_tanh" if arguments["approximate"] == "tanh" else "gelu_erf", [node])
    if name == "relu6":
        return Activation("clip", [node], 0.0, 6.0)
    post_op, parameter_names = _POST_OPS[name]
    constants = tuple(arguments[each] for each in parameter_names)
    values: list[Any] = [get_constant(each) for each in constants]
    if None in values or values != sorted(values):
        return None
    alpha, beta, *_ = *values, None, None
    return Activation(post_op, [node], alpha, beta, constants)


# A sum of terms `coefficient · x^degree · gate`, keyed by (degree, gate). A gate is a node of _GATES, or None.
type _Polynomial = dict[tuple[int, Node | None], float]

_GATES = ("tanh", "erf", "sigmoid")
_MAX_NODE_COUNT = 16
_MAX_COEFFICIENT = 1e3  # beyond it, or below its inverse, regrouping could hide an overflow or underflow
_COEFFICIENT_TOLERANCE = 2e-7  # float32's rounding of a literal


def _collect_terms(terms: list[tuple[tuple[int, Node | None], float]]) -> _Polynomial | None:
    """None if two terms are alike, since their sum may cancel and lose precision that the fused function keeps."""
    polynomial = dict(terms)
    is_moderate = all(1 / _MAX_COEFFICIENT <= abs(coefficient) <= _MAX_COEFFICIENT for _, coefficient in terms)
    return polynomial if is_moderate and len(polynomial) == len(terms) else None


def _multiply_polynomials(a: _Polynomial, b: _Polynomial) -> _Polynomial | None:
    if any(gate for _, gate in a) and any(gate for _, gate in b):
        return None
    pairs = product(a.items(), b.items())
    return _collect_terms([((m + n, f or g), c * d) for ((m, f), c), ((n, g), d) in pairs])


def _expand_node(node: Node, polynomials: dict[Node, _Polynomial]) -> _Polynomial | None:
    arguments, name = match_call(node, "add", "mul", "div", "pow", *_GATES), get_pure_op_name(node)
    if arguments is None or arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode") is not None:
        return None
    if name in _GATES:
        return {(0, node): 1.0}
    operands: list[_Polynomial] = []
    for operand in (arguments["input"], arguments.get("other", arguments.get("exponent"))):
        if isinstance(operand, Node) and operand in polynomials:
            operands.append(polynomials[operand])
        elif constant := get_constant(operand):
            operands.append({(0, None): constant})
        else:
            return None
    a, b = operands
    if name == "add":
        return _collect_terms([*a.items(), *b.items()])
    if name == "mul":
        return _multiply_polynomials(a, b)
    if b.keys() != {(0, None)}:
        return None
    if name == "div":
        return _multiply_polynomials(a, {(0, None): 1 / b[0, None]})
    return {(int(b[0, None]), None): 1.0} if a == {(1, None): 1.0} and b[0, None] in (2, 3) else None


def _has_coefficients(actual: _Polynomial, expected: _Polynomial) -> bool:
    return actual.keys() == expected.keys() and all(
        math.isclose(actual[term], expected[term], rel_tol=_COEFFICIENT_TOLERANCE) for term in expected
    )


def _identify_function(result: _Polynomial, polynomials: dict[Node, _Polynomial]) -> tuple[str, float | None] | None:
    gate = next((gate for _, gate in result if gate), None)
    if gate is None:
        return None
    name, inner = get_pure_op_name(gate), polynomials[gate.all_input_nodes[0]]
    if name == "sigmoid":
        is_swish = _has_coefficients(result, {(1, gate): 1}) and inner.keys() == {(1, None)}
        return ("swish", inner[1, None]) if is_swish else None
    factor = math.sqrt(2 / math.pi)
    expected: _Polynomial = (
        {(1, None): factor, (3, None): 0.044715 * factor} if name == "tanh" else {(1, None): 0.5**0.5}
    )
    is_gelu = _has_coefficients(result, {(1, None): 0.5, (1, gate): 0.5}) and _has_coefficients(inner, expected)
    return (f"gelu_{name}", None) if is_gelu else None


def _match_decomposed_activation(source: Node) -> Activation | None:
    """Expands the nodes that depend only on `source`, until one is a known function and the others feed only it."""
    polynomials: dict[Node, _Polynomial] = {source: {(1, None): 1.0}}
    while len(polynomials) <= _MAX_NODE_COUNT:
        frontier = sorted({user for node in polynomials for user in node.users} - polynomials.keys())
        if not frontier or (expanded := _expand_node(frontier[0], polynomials)) is None:
            return None
        if get_fake_value(frontier[0]).dtype != get_fake_value(source).dtype:
            return None
        polynomials[frontier[0]] = expanded
        if len(frontier) == 1 and (function := _identify_function(expanded, polynomials)):
            nodes = list(polynomials)[1:]
            constants = tuple(each for node in nodes for each in node.all_input_nodes if each not in polynomials)
            return Activation(function[0], nodes, function[1], None, constants)
    return None


def match_activation(source: Node) -> Activation | None:
    """Only an activation that is the sole user of `source` and of its own intermediate values."""
    return _match_single_activation(source) or _match_decomposed_activation(source)
