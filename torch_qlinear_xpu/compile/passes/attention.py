"""Replaces float32 attention on the CPU, which is the largest cost between the linear layers, with this package's."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._torch_compat.compiler import guard_or_false, is_contiguous_or_false, statically_known_true
from ...ops.arguments import Arguments
from ...ops.limits import MAX_HEAD_SIZE
from ...ops.native import info, ops
from ..calls import can_reorder_nodes, get_first_argument, get_op_name, match_call, replace_node
from ..nodes import (
    get_constant,
    get_fake_value,
    insert_call,
    is_contiguous,
    is_known_equal,
    is_tensor,
    needs_gradient,
    specialize,
)

_ALL = slice(None)


def _skip_head_repetition(node: Node, attention: Node) -> Node:
    """x, for `x[:, :, None].expand(B, H, G, S, D).reshape(B, H * G, S, D)`: the kernel shares heads by itself."""
    expanded: Any = get_first_argument(node) if get_op_name(node) == "reshape" else None
    if get_op_name(expanded) != "expand" or not is_tensor(unsqueezed := get_first_argument(expanded)):
        return node
    is_indexed = unsqueezed.target is operator.getitem and unsqueezed.args[1] == (_ALL, _ALL, None, _ALL, _ALL)
    if not is_indexed and (match_call(unsqueezed, "unsqueeze") or {}).get("dim") != 2:
        return node
    if not is_tensor(source := get_first_argument(unsqueezed)) or get_fake_value(source).dim() != 4:
        return node
    (batch_size, head_count, *rest), expanded_shape = get_fake_value(source).shape, get_fake_value(expanded).shape
    is_repetition = is_known_equal(
        expanded_shape, (batch_size, head_count, expanded_shape[2], *rest)
    ) and is_known_equal(get_fake_value(node).shape, (batch_size, head_count * expanded_shape[2], *rest))
    return source if is_repetition and can_reorder_nodes([node, attention]) else node


def _is_supported_mask(mask: Node) -> bool:
    return is_tensor(mask) and get_fake_value(mask).dtype in (torch.bool, torch.float32)


def _match_attention(node: Node) -> Arguments | None:
    if (arguments := match_call(node, "scaled_dot_product_attention")) is None or needs_gradient(node):
        return None
    query, key, value, mask, causal, scale = map(
        arguments.get, ("query", "key", "value", "attn_mask", "is_causal", "scale")
    )
    tensors = [get_fake_value(each) for each in (node, query, key, value) if is_tensor(each)]
    if sum(each.dim() == 4 and each.dtype == torch.float32 and each.is_cpu for each in tensors) != 4:
        return None
    _, q, k, v = (each.shape for each in tensors)
    has_supported_options = (
        get_constant(arguments["dropout_p"]) == 0
        and isinstance(causal, bool)
        and (scale is None or get_constant(scale) not in (None, 0))
        and (mask is None or (not causal and _is_supported_mask(mask)))
    )
    has_supported_shapes = (
        (is_known_equal(q[1], k[1]) or arguments["enable_gqa"] is True)
        and is_known_equal(k[:3], v[:3])
        and is_known_equal(q[0], k[0])
        and statically_known_true(k[1] > 0)
    )
    if not has_supported_options or not has_supported_shapes or not _has_supported_head_size(q[3], v[3]):
        return None
    shared = [_skip_head_repetition(each, node) for each in (arguments["key"], arguments["value"])]
    if is_known_equal(get_fake_value(shared[0]).shape[1], get_fake_value(shared[1]).shape[1]):
        key, value = shared
    specialize(arguments["dropout_p"])
    return {"query": query, "key": key, "value": value, "mask": mask, "causal": causal, "scale": specialize(scale)}


def _has_supported_head_size(*sizes: Any) -> bool:
    """It guards on symbolic sizes, as a view with -1 makes them."""
    return all(guard_or_false(size <= MAX_HEAD_SIZE) for size in sizes)


def replace_attention(graph: Graph) -> None:
    """Only with the x86 vector kernels, where it is known to be faster."""
    if not info.cpu_kernel().startswith(("avx", "amx")):
        return
    for node in graph.nodes:
        if (arguments := _match_attention(node)) is None:
            continue
        # A later view may depend on the result's strides, so they are preserved.
        is_position_major = is_contiguous_or_false(get_fake_value(node).transpose(1, 2))
        if is_position_major or is_contiguous(node):
            result = insert_call(ops._attention.default, arguments, before=node)
            result = insert_call(torch.ops.aten.transpose.int, {"self": result, "dim0": 1, "dim1": 2}, before=node)
            if not is_position_major:
                result = insert_call(torch.ops.aten.contiguous.default, {"self": result}, before=node)
            replace_node(node, result)
