"""Lowering and fusion, on FX graphs from Dynamo and from torch.export alike."""

from torch.fx import GraphModule


def lower(graph_module: GraphModule) -> GraphModule:
    """Rewrites a PT2E-quantized or exported graph onto these operators, in place, and returns it.

    What does not match stays as it is; `report` says why.
    """
    from .lowering import lower_module

    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"graph_module is a {type(graph_module).__name__}; accepted: a GraphModule, "
            "such as convert_pt2e's result or an ExportedProgram's module()"
        )
    return lower_module(graph_module)
