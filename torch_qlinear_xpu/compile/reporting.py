"""The linear layers of a graph, for `report`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from ..config import WeightFormat
from ..ops.arguments import Arguments, split_list_arguments
from ..reference.weights import parse_format
from ..weight import ROTATE_FLAG, QuantizedWeight
from .calls import get_arguments, get_op_name
from .lowering import update_fake_values
from .nodes import get_fake_value
from .passes.pt2e import match_linear

_OPERATOR_NAMES = ("linear", "fused_linear", "weight_linear", "fused_weight_linear", "expert_linear")


@dataclass
class GraphLayer:
    name: str
    weight: QuantizedWeight | None = None  # with fake tensors
    fusions: tuple[str, ...] = ()
    reason: str | None = None  # why it is not lowered


def _get_attribute_name(node: Node) -> str:
    while node.op == "call_function" and node.all_input_nodes:  # such as the access to a parameter's inner tensor
        node = node.all_input_nodes[0]
    return str(node.target).removesuffix(".packed").removesuffix(".weight")


def _describe_layer(arguments: Arguments) -> GraphLayer:
    if "format" in arguments:
        code, flags = parse_format(arguments["format"]), arguments["input_flags"]
        format = WeightFormat(code.value_type, code.group_size, code.zero_point_type, code.scale_dtype)
    else:
        format = WeightFormat(zero_point_type="integer" if arguments.get("w_zero_point") else "none")
        flags = ROTATE_FLAG * arguments["rotate"]
    fields: dict[str, Any] = {
        "input_factors": arguments.get("input_factors"),
        "input_scale": arguments.get("input_scale", arguments.get("x_scale")),
    }
    weight = QuantizedWeight(format, (0, 0), flags, get_fake_value(arguments["packed"]), **fields)
    fusions = [arguments.get("post_op"), *(name for name in ("other", "gated", "norm") if arguments.get(name))]
    return GraphLayer(_get_attribute_name(arguments["packed"]), weight, tuple(filter(None, fusions)))


def get_lowering_results(module: GraphModule) -> Iterator[GraphLayer]:
    update_fake_values(module)
    for node in module.graph.nodes:
        namespace, _, name = get_op_name(node).rpartition("::")
        if (namespace, name) == ("", "linear"):
            layer = match_linear(node)
            reason = layer if isinstance(layer, str) else "not lowered yet: lower() and the qlinear_xpu backend will"
            yield GraphLayer(node.name, reason=reason)
        elif namespace == "qlinear_xpu" and name in _OPERATOR_NAMES:
            arguments = get_arguments(node) or {}
            for index, layer_arguments in enumerate(split_list_arguments(arguments) or [arguments]):
                yield _describe_layer(layer_arguments | ({"post_op": None} if index else {}))
