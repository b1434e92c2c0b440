"""Removes the identity nodes between a linear layer and what could fuse with it."""

import torch
from torch.fx import Graph, Node

from ..calls import get_arguments, get_first_argument, get_op_name, replace_node
from ..nodes import get_fake_value, is_tensor


def _returns_input(node: Node) -> bool:
    name = get_op_name(node)
    if name in ("dropout", "dropout_"):
        return (get_arguments(node) or {}).get("train") is False
    if name != "to" or not is_tensor(node) or not is_tensor(source := get_first_argument(node)):
        return False
    may_copy = any(
        each is True or isinstance(each, torch.memory_format) for each in (*node.args, *node.kwargs.values())
    )
    before, after = get_fake_value(source), get_fake_value(node)
    return not may_copy and (before.dtype, before.device) == (after.dtype, after.device)


def remove_identities(graph: Graph) -> None:
    for node in graph.nodes:
        if get_op_name(node) == "_assert_tensor_metadata":  # torch.export puts one before each cast
            graph.erase_node(node)
        elif _returns_input(node):
            replace_node(node, get_first_argument(node))
