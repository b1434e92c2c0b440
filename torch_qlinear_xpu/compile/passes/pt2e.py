"""Lowers the quantized linear layers of a PT2E graph: `linear(dequantize(x), dequantize(weight), bias)`."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import Graph, Node

from ...ops.arguments import Arguments
from ...ops.limits import FLOAT_DTYPES, MAX_IN_FEATURES, MAX_IN_FEATURES_WITH_ZERO_POINTS
from ...ops.native import ops
from ..calls import can_reorder_nodes, get_arguments, get_op_name, match_call, replace_node, skip_casts
from ..nodes import get_constant, get_fake_value, insert_call, is_known_equal, is_tensor


@dataclass
class Quantization:
    """The arguments of one of quantized_decomposed's nodes."""

    node: Node
    source: Node
    scale: Any
    zero_point: Any
    axis: int | None
    dtype: torch.dtype
    is_full_range: bool

    @property
    def is_static(self) -> bool:
        return not isinstance(self.scale, Node) and not isinstance(self.zero_point, Node)


def _match_conversion(node: Any, direction: str) -> Quantization | None:
    arguments = match_call(node, *(f"quantized_decomposed::{direction}_per_{each}" for each in ("tensor", "channel")))
    if arguments is None or (dtype := arguments["dtype"]) not in (torch.int8, torch.uint8):
        return None
    scale = arguments.get("scale", arguments.get("scales"))
    zero_point, limits = arguments.get("zero_point", arguments.get("zero_points")), torch.iinfo(dtype)
    is_scale_valid = is_tensor(scale) if isinstance(scale, Node) else (get_constant(scale) or 0) >= torch.finfo().tiny
    is_zero_point_valid = (
        is_tensor(zero_point) if isinstance(zero_point, Node) else limits.min <= (zero_point or 0) <= limits.max
    )
    if not is_scale_valid or not is_zero_point_valid or not is_tensor(arguments["input"]):
        return None
    is_full_range = (arguments["quant_min"], arguments["quant_max"]) == (limits.min, limits.max)
    return Quantization(node, arguments["input"], scale, zero_point, arguments.get("axis"), dtype, is_full_range)


def match_quantization(node: Any) -> Quantization | None:
    found = _match_conversion(node, "quantize")
    return found if found and found.axis is None else None


def _match_operand(linear: Node, operand: Any) -> Quantization | None:
    """Rounding to the layer's own dtype, as autocast does, is skipped. Any other rounding is part of the result."""
    dtypes = (torch.float32, get_fake_value(linear).dtype)
    found = _match_conversion(skip_casts(operand, dtypes)[-1], "dequantize")
    return found if found and get_fake_value(found.node).dtype in dtypes else None


def has_quantized_operands(node: Node) -> bool:
    arguments = match_call(node, "linear")
    return arguments is not None and all(_match_operand(node, arguments[name]) for name in ("input", "weight"))


@dataclass
class QuantizedLinear:
    node: Node
    x: Quantization
    weight: Quantization


def _match_operands(linear: Node) -> QuantizedLinear | str:
    arguments = match_call(linear, "linear")
    if arguments is None or get_fake_value(linear).dtype not in FLOAT_DTYPES:
        return "its output is not known to be float32, bfloat16 or float16"
    x, weight = (_match_operand(linear, arguments[name]) for name in ("input", "weight"))
    if weight is None or weight.dtype != torch.int8:
        return "its weight is not quantized to int8"
    if x is None or x.axis is not None:
        return "its input is not quantized to 8 bits per tensor"
    stored = [each for each in (weight.source, weight.scale, weight.zero_point) if isinstance(each, Node)]
    if any(each.op not in ("placeholder", "get_attr") for each in stored):
        return "its weight is computed in the graph; convert with fold_quantize=True"
    shape, bias = get_fake_value(weight.source).shape, arguments["bias"]
    if len(shape) != 2 or not all(type(size) is int for size in shape) or weight.axis not in (None, 0, -2):
        return "its weight is not a static [N, K] with scales per tensor or per output channel"
    if shape[1] > MAX_IN_FEATURES:
        return f"it has more than {MAX_IN_FEATURES} input features"
    if bias is not None and not (is_tensor(bias) and is_known_equal(get_fake_value(bias).shape, shape[:1])):
        return "its bias does not have shape [N]"
    # convert_pt2e dequantizes every weight at the start of the graph, which is harmless if nothing else can reach it.
    is_weight_private = all(user.target == weight.node.target for each in stored for user in each.users)
    if not can_reorder_nodes([x.node, linear] if is_weight_private else [x.node, weight.node, linear]):
        return "a tensor may be written between its dequantization and its product"
    return QuantizedLinear(linear, x, weight)


def _is_used_only_by_linears(weight: Node) -> bool:
    reads = [node for node in weight.graph.find_nodes(op=weight.op, sort=False) if node.target == weight.target]

    def is_weight_use(user: Node) -> bool:
        if get_op_name(user) in ("to", "_to_copy") or _match_conversion(user, "dequantize"):
            return bool(user.users) and all(map(is_weight_use, user.users))
        found = _match_operands(user)
        is_operand = isinstance(found, QuantizedLinear) and found.weight.source in reads and found.x.source not in reads
        return is_operand or get_op_name(user) == "_assert_tensor_metadata"

    return all(is_weight_use(user) for node in reads for user in node.users)


def match_linear(linear: Node) -> QuantizedLinear | str:
    """The layer, or the reason why it cannot be lowered."""
    found = _match_operands(linear)
    if isinstance(found, QuantizedLinear) and not _is_used_only_by_linears(found.weight.source):
        return "its int8 weight has other users, so a packed copy could become stale"
    return found


class WeightStore(Protocol):
    """The owner of the packed weights."""

    def is_symmetric(self, weight: Quantization) -> bool: ...

    def get_weight_arguments(self, layer: QuantizedLinear) -> Arguments | None:
        """`packed`, `w_scale` and `w_zero_point`; None if this weight cannot be packed in advance."""


def lower_linears(graph: Graph, weights: WeightStore) -> None:
    # All are matched first, because the layers that share a weight have to be lowered together or not at all.
    matches = [match_linear(node) for node in graph.nodes if get_op_name(node) == "linear"]
    layers = [layer for layer in matches if isinstance(layer, QuantizedLinear)]
    unsupported_weights = {
        layer.weight.source.target
        for layer in layers
        if get_fake_value(layer.weight.source).shape[1] > MAX_IN_FEATURES_WITH_ZERO_POINTS
        and not weights.is_symmetric(layer.weight)
    }
    for layer in layers:
        if layer.weight.source.target not in unsupported_weights and (arguments := weights.get_weight_arguments(layer)):
            arguments |= {"x": layer.x.source, "x_scale": layer.x.scale, "x_zero_point": layer.x.zero_point}
            bias = (get_arguments(layer.node) or {})["bias"]  # which may be a layer that was replaced meanwhile
            arguments |= {"bias": bias, "out_dtype": get_fake_value(layer.node).dtype}
            replace_node(layer.node, insert_call(ops.linear.default, arguments, before=layer.node))


def absorb_quantizations(graph: Graph) -> None:
    """`linear` quantizes a float input faster than a separate node does. A narrowed range keeps its node."""
    for linear in graph.nodes:
        arguments = match_call(linear, "qlinear_xpu::linear")
        found = match_quantization(arguments["x"]) if arguments else None
        if not arguments or not found or not found.is_full_range:
            continue
        has_same_parameters = (found.scale, found.zero_point) == (arguments["x_scale"], arguments["x_zero_point"])
        is_float = get_fake_value(found.source).dtype in FLOAT_DTYPES
        if has_same_parameters and is_float and can_reorder_nodes([found.node, linear]):
            arguments |= {"x": found.source, "x_dtype": found.dtype, "out_dtype": get_fake_value(linear).dtype}
            replace_node(linear, insert_call(ops.linear.default, arguments, before=linear))
