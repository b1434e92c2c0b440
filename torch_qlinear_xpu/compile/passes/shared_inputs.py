"""Fuses linear nodes that share an input into one call, with the norm before them and the gate after them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import batched
from typing import Any

from torch.fx import Graph, Node

from ..._torch_compat.compiler import statically_known_true
from ..._torch_compat.dispatch import tree_leaves
from ...ops.arguments import Arguments, bind_arguments, has_post_op
from ...ops.native import ops
from ..calls import can_fuse_nodes, get_arguments, get_op_name, get_overload, is_movable, match_call, replace_node
from ..nodes import (
    get_fake_value,
    get_sole_user,
    insert_call,
    insert_getitem,
    is_contiguous,
    is_known_equal,
    is_tensor,
    specialize,
)
from .norms import match_norm


@dataclass(frozen=True)
class _FusedOperator:
    name: str
    shared_arguments: tuple[str, ...]
    list_arguments: tuple[str, ...]  # with one element for each layer


_FUSED_OPERATORS = {
    "qlinear_xpu::linear": _FusedOperator(
        "fused_linear", ("rotate", "x_scale", "x_zero_point", "x_dtype"), ("packed", "w_scale", "bias")
    ),
    "qlinear_xpu::weight_linear": _FusedOperator(
        "fused_weight_linear",
        ("in_features", "input_flags"),
        ("packed", "format", "out_features", "bias", "row_sums", "input_factors"),
    ),
}
_POST_OP_ARGUMENTS = ("post_op", "alpha", "beta")
# The outputs of a call are in memory together, even where the model would have consumed them one by one.
_MAX_LAYER_COUNT = 4


def _is_fusable(linear: Node, arguments: Arguments) -> bool:
    fused, x, y = _FUSED_OPERATORS[get_op_name(linear)], get_fake_value(arguments["x"]), get_fake_value(linear)
    if not is_tensor(arguments["x"]) or x.dtype != y.dtype or y.element_size() == 1:
        return False
    constants = (*fused.shared_arguments, *_POST_OP_ARGUMENTS)
    defaults = bind_arguments(get_overload(linear), (), {})
    return (
        statically_known_true(y.shape[-1] > 0)
        and all(
            arguments[name] == defaults[name]
            for name in defaults.keys() - {"x", "out_dtype", *constants, *fused.list_arguments}
        )
        and not any(isinstance(arguments[name], Node) for name in constants)
        and ("w_scale" not in arguments or is_tensor(arguments["w_scale"]))
    )


def _match_gate(group: list[Node]) -> Node | None:
    """The product of the two layers, if nothing else uses them."""
    product: Any = get_sole_user(group[0])
    operands = match_call(product, "mul")
    if len(group) != 2 or operands is None or get_sole_user(group[1]) is not product:
        return None
    has_equal_shapes = is_known_equal(get_fake_value(group[0]).shape, get_fake_value(group[1]).shape)
    return product if has_equal_shapes and can_fuse_nodes([*group, *group[0].users]) else None


def _find_nodes_to_hoist(arguments: Arguments, insertion_point: Node, replaced: list[Node]) -> list[Node] | None:
    """What has to move for `arguments` to be defined before `insertion_point`, or None if some of it cannot."""
    nodes, pending = set(), [each for each in tree_leaves(arguments) if isinstance(each, Node)]
    while pending:
        if (node := pending.pop()) >= insertion_point and node not in nodes:
            if node in replaced or not is_movable(node):
                return None
            nodes.add(node)
            pending += node.all_input_nodes
    return sorted(nodes)


def _fuse_group(group: list[Node]) -> None:
    fused, layers = _FUSED_OPERATORS[get_op_name(group[0])], [get_arguments(linear) or {} for linear in group]
    x, product = layers[0]["x"], _match_gate(group)
    arguments = {name: layers[0][name] for name in ("x", *fused.shared_arguments, *_POST_OP_ARGUMENTS)}
    arguments |= {name: [layer[name] for layer in layers] for name in fused.list_arguments}
    arguments["gated"] = product is not None
    results = [product] if product else group

    candidates = [(arguments, min(group), results)] if len(group) > 1 else []
    if (norm := match_norm(x)) and can_fuse_nodes([*norm.nodes, *group]):
        keep_norm = bool(x.users.keys() - set(group))
        if not keep_norm or is_contiguous(x):
            with_norm = arguments | norm.arguments | {"keep_norm": keep_norm}
            candidates.insert(0, (with_norm, x if keep_norm else min(group), results + [x] * keep_norm))
    for arguments, insertion_point, results in candidates:
        if (hoisted := _find_nodes_to_hoist(arguments, insertion_point, [insertion_point, *group])) is None:
            continue
        for node in hoisted:
            insertion_point.prepend(node)
        arguments["epsilon"] = specialize(arguments.get("epsilon", 0.0))
        call = insert_call(getattr(ops, fused.name).default, arguments, before=insertion_point)
        for index, result in enumerate(results):
            replace_node(result, insert_getitem(call, index))
        return


def fuse_shared_inputs(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in graph.nodes:
        if (arguments := match_call(node, *_FUSED_OPERATORS)) and _is_fusable(node, arguments):
            fused = _FUSED_OPERATORS[get_op_name(node)]
            groups[fused, *(arguments[name] for name in ("x", *fused.shared_arguments))].append(node)
    for nodes in groups.values():
        # Only the first layer of a call can have a post-op.
        activated = [node for node in nodes if has_post_op(get_arguments(node) or {})]
        for group in batched(
            activated[:1] + [node for node in nodes if node not in activated], _MAX_LAYER_COUNT, strict=False
        ):
            if can_fuse_nodes(group):
                _fuse_group(list(group))
