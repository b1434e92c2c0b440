"""The graph rewrites, in their order. Each one leaves unchanged what it cannot prove equivalent."""

import torch
from torch.fx import GraphModule, Node

from ..calls import get_op_name, has_tag
from .attention import replace_attention
from .cleanup import remove_identities
from .epilogues import fuse_epilogues
from .pt2e import WeightStore, absorb_quantizations, has_quantized_operands, lower_linears
from .shared_inputs import fuse_shared_inputs


def _changes_fake_shape(node: Node) -> bool:
    """After `t_()` or `resize_()`, Dynamo's fake value has the shape at the end of the graph, not that at each use."""
    return has_tag(node, torch.Tag.inplace_view) and get_op_name(node) != "detach_" and "val" not in node.meta


def should_rewrite(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    is_quantized = any(get_op_name(node).startswith("qlinear_xpu::") or has_quantized_operands(node) for node in nodes)
    return is_quantized and not any(map(_changes_fake_shape, nodes))


def run_passes(module: GraphModule, weights: WeightStore) -> None:
    graph = module.graph
    remove_identities(graph)
    lower_linears(graph, weights)
    fuse_epilogues(graph)
    absorb_quantizations(graph)
    fuse_shared_inputs(graph)
    replace_attention(graph)
    graph.lint()
    module.recompile()
