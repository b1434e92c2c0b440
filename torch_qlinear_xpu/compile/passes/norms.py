"""Matches LayerNorm and RMSNorm over the last dimension."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...ops.arguments import Arguments
from ...ops.limits import FLOAT_DTYPES
from ..calls import get_pure_op_name, match_call, skip_casts
from ..nodes import get_constant, get_fake_value, is_known_equal, is_tensor


@dataclass
class Norm:
    arguments: Arguments  # of the fused operator, including its input `x`
    nodes: list[Node]  # that compute it


def _iterate_operand_orders(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if (arguments := match_call(node, name)) and arguments.get("alpha", 1) == 1:
        yield arguments["input"], arguments["other"]
        yield arguments["other"], arguments["input"]


def _match_mean_square(node: Any) -> tuple[Node, list[Node]] | None:
    """For `x.pow(2).mean(-1, keepdim=True)`, x and the two nodes."""
    mean = match_call(node, "mean")
    if mean is None or mean.get("keepdim") is not True or mean["dtype"] is not None:
        return None
    dims = list(mean["dim"]) if isinstance(mean["dim"], list | tuple) else [mean["dim"]]
    square = match_call(mean["input"], "square", "pow", "mul")
    if square is None or dims not in ([-1], [get_fake_value(node).dim() - 1]):
        return None
    is_square = square.get("exponent", 2) == 2 and square.get("other", square["input"]) is square["input"]
    return (square["input"], [mean["input"], node]) if is_square else None


def _match_unweighted_rms_norm(node: Any, dtype: torch.dtype) -> Norm | None:
    """x · rsqrt(mean(x²) + epsilon), where x has `dtype` and may be widened to float32 in between."""

    def skip_widening(node: Any) -> list[Any]:
        chain = skip_casts(node, (torch.float32,))
        dtypes = [get_fake_value(each).dtype if is_tensor(each) else None for each in chain]
        return chain[: dtypes.index(dtype) + 1] if dtype in dtypes else [None]

    *output_casts, product = skip_casts(node, (torch.float32, dtype))
    for factor, rsqrt in _iterate_operand_orders(product, "mul"):
        variance = (match_call(rsqrt, "rsqrt") or {}).get("input")
        for mean, epsilon in _iterate_operand_orders(variance, "add"):
            if (mean_square := _match_mean_square(mean)) is None:
                continue
            (*factor_casts, x), (*square_casts, squared) = skip_widening(factor), skip_widening(mean_square[0])
            if x is not None and x is squared:
                nodes = [*factor_casts, *square_casts, *mean_square[1], product, *output_casts]
                return Norm({"x": x, "norm": "rms", "epsilon": epsilon}, nodes)
    return None


def _match_decomposed_rms_norm(node: Node) -> Norm | None:
    dtype = get_fake_value(node).dtype
    *casts, product = skip_casts(node, (torch.float32, dtype))
    for weight, normalized in _iterate_operand_orders(product, "mul"):
        if is_tensor(weight) and (norm := _match_unweighted_rms_norm(normalized, dtype)):
            return Norm(norm.arguments | {"norm_weight": weight}, [*norm.nodes, product, *casts])
    return _match_unweighted_rms_norm(node, dtype)


def _match_norm_operator(node: Node) -> Norm | None:
    if (arguments := match_call(node, "layer_norm", "rms_norm")) is None:
        return None
    shape, epsilon = arguments["normalized_shape"], arguments["eps"]
    shape = get_fake_value(shape) if isinstance(shape, Node) else shape
    if not isinstance(shape, list | tuple) or len(shape) != 1:
        return None
    if epsilon is None and get_fake_value(node).dtype == torch.float32:
        epsilon = torch.finfo(torch.float32).eps
    parameters = {"norm_weight": arguments["weight"], "norm_bias": arguments.get("bias"), "epsilon": epsilon}
    return Norm({"x": arguments["input"], "norm": get_pure_op_name(node).removesuffix("_norm"), **parameters}, [node])


def match_norm(node: Node) -> Norm | None:
    """The norm whose result is `node`."""
    norm = _match_norm_operator(node) or _match_decomposed_rms_norm(node)
    if norm is None or not is_tensor(norm.arguments["x"]) or get_constant(norm.arguments["epsilon"]) is None:
        return None
    x = get_fake_value(norm.arguments["x"])

    def is_valid_vector(vector: Node) -> bool:
        value = get_fake_value(vector)
        is_float = is_tensor(vector) and value.dtype in FLOAT_DTYPES
        return is_float and value.device == x.device and is_known_equal(value.shape, x.shape[-1:])

    vectors = filter(None, map(norm.arguments.get, ("norm_weight", "norm_bias")))
    return norm if x.dtype == get_fake_value(node).dtype and all(map(is_valid_vector, vectors)) else None
