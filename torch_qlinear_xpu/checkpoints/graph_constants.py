"""The scales and zero points that a PT2E graph holds in its code, where a checkpoint cannot replace them."""

import re

from torch import fx, nn

from ..ops.arguments import bind_arguments
from .checkpoint import iterate_named_modules

_QUANTIZATION_ARGUMENT = re.compile(r"(x_|out_)?(scale|zero_point)")
_NAMESPACES = ("qlinear_xpu", "quantized_decomposed")


def _get_constants(graph: fx.Graph) -> list[float]:
    """Without repeats and defaults, so that they do not depend on which nodes were fused."""
    constants: dict[float, None] = {}
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) in _NAMESPACES:
            for name, value in bind_arguments(node.target, node.args, node.kwargs).items():
                if _QUANTIZATION_ARGUMENT.fullmatch(name) and isinstance(value, int | float) and value not in (0, 1):
                    constants[value] = None
    return list(constants)


def collect_graph_constants(model: nn.Module) -> dict[str, list[float]]:
    graphs = [(name, module) for name, module in iterate_named_modules(model) if isinstance(module, fx.GraphModule)]
    return {name: _get_constants(module.graph) for name, module in graphs}
