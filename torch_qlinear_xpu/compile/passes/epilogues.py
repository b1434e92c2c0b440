"""Fuses what follows a linear node into it: an addition, then an activation, then a quantization."""

from typing import Any

from torch.fx import Graph, Node

from ...ops.arguments import Arguments, has_post_op
from ...ops.limits import FLOAT_DTYPES
from ..calls import LINEAR_OPERATORS, can_fuse_nodes, get_overload, match_call, replace_node
from ..nodes import get_fake_value, get_sole_user, insert_call, is_contiguous, is_known_equal, is_tensor
from .activations import match_activation
from .pt2e import match_quantization

# The arguments to add to the linear node, and the node that it then replaces.
type _Fusion = tuple[Arguments, Node] | None


def _match_addition(linear: Node, arguments: Arguments) -> _Fusion:
    add: Any = get_sole_user(linear)
    operands = match_call(add, "add")
    if operands is None or operands.get("alpha", 1) != 1 or arguments["other"] or has_post_op(arguments):
        return None
    other = operands["other" if operands["input"] is linear else "input"]
    if other is linear or not is_tensor(other) or not can_fuse_nodes([linear, add]):
        return None
    y, addend, total = map(get_fake_value, (linear, other, add))
    if any(each.dtype not in FLOAT_DTYPES for each in (addend, total)) or addend.device != y.device:
        return None
    # The sum of a transposed addend may be transposed, and a later view may depend on that.
    if not is_known_equal(total.shape, y.shape) or not is_contiguous(add):
        return None
    has_input_dtype = total.dtype == get_fake_value(arguments["x"]).dtype
    return {"other": other, "out_dtype": None if has_input_dtype else total.dtype}, add


def _match_post_op(linear: Node, arguments: Arguments) -> _Fusion:
    activation = None if has_post_op(arguments) else match_activation(linear)
    if activation is None or not can_fuse_nodes([linear, *activation.nodes]):
        return None
    return activation.specialize_arguments(), activation.nodes[-1]


def _match_requantization(linear: Node, arguments: Arguments) -> _Fusion:
    found = match_quantization(get_sole_user(linear)) if "out_scale" in arguments else None
    if found is None or not found.is_static or not found.is_full_range or not can_fuse_nodes([linear, found.node]):
        return None
    return {"out_dtype": found.dtype, "out_scale": found.scale, "out_zero_point": found.zero_point}, found.node


def fuse_epilogues(graph: Graph) -> None:
    for linear in [node for node in graph.nodes if match_call(node, *LINEAR_OPERATORS)]:
        for match in (_match_addition, _match_post_op, _match_requantization):
            arguments = match_call(linear, *LINEAR_OPERATORS)
            if arguments and get_fake_value(linear).dtype in FLOAT_DTYPES and (fusion := match(linear, arguments)):
                added_arguments, result = fusion
                linear = insert_call(get_overload(linear), arguments | added_arguments, before=result)
                replace_node(result, linear)
