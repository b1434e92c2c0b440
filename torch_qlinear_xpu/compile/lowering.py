"""`lower`. The graph's module owns the weights, so each is replaced by its packed form."""

import contextlib
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from .._torch_compat.compiler import FakeTensorMode, detect_fake_mode, make_fx
from ..nn.prepacked_weight import PrepackedWeight
from ..ops.arguments import Arguments
from ..ops.undefined_derivatives import forbid_partial_derivative
from ..quantization.external_weights import import_int8_weight
from .calls import INNER_TENSOR_ACCESS, get_first_argument, get_op_name, replace_node
from .nodes import get_fake_value, is_tensor, propagate_fake_value
from .passes import run_passes, should_rewrite
from .passes.pt2e import Quantization, QuantizedLinear


def _set_attribute_value(module: GraphModule, node: Node, mode: FakeTensorMode) -> Node:
    if isinstance(tensor := attrgetter(str(node.target))(module), Tensor):
        node.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    return node


def update_fake_values(module: GraphModule) -> FakeTensorMode:
    """convert_pt2e leaves its new nodes without fake values, and its folded weights with stale ones."""
    mode: Any = detect_fake_mode([get_fake_value(node) for node in module.graph.nodes]) or FakeTensorMode()
    for node in module.graph.nodes:
        if node.op == "get_attr":
            _set_attribute_value(module, node, mode)
        is_stale = get_op_name(node).startswith("quantized_decomposed::") or get_fake_value(node) is None
        has_inputs = node.all_input_nodes and all(get_fake_value(each) is not None for each in node.all_input_nodes)
        if node.op == "call_function" and is_stale and has_inputs:
            with contextlib.suppress(RuntimeError):  # no pass matches a node without a value
                propagate_fake_value(node)
    return mode


class _ModuleWeights:
    """Each weight moves into a submodule, which keeps it valid through `.to()`, `state_dict()` and pickling."""

    def __init__(self, module: GraphModule, mode: FakeTensorMode) -> None:
        self.module, self.mode = module, mode
        self.holder_names: dict[tuple[Any, ...], str] = {}

    def _get_tensor(self, argument: Any, device: torch.device | None = None) -> Any:
        if isinstance(argument, Node):
            return attrgetter(str(argument.target))(self.module)
        return None if argument is None else torch.tensor(argument, device=device)

    def is_symmetric(self, weight: Quantization) -> bool:
        return weight.zero_point is None or not self._get_tensor(weight.zero_point).any()

    def get_weight_arguments(self, layer: QuantizedLinear) -> Arguments | None:
        parts = (layer.weight.source, layer.weight.scale, layer.weight.zero_point)
        if any(isinstance(part, Node) and part.op != "get_attr" for part in parts):
            return None
        key = tuple(part.target if isinstance(part, Node) else part for part in parts)
        if key not in self.holder_names:
            values, scale, zero_point = (self._get_tensor(part, get_fake_value(parts[0]).device) for part in parts)
            # State dicts hold this name.
            self.holder_names[key] = f"{str(key[0]).replace('.', '_')}_int8_{len(self.holder_names)}"
            holder = PrepackedWeight(import_int8_weight(values, scale, zero_point))
            self.module.add_module(self.holder_names[key], holder)
        buffers = {"packed": "packed", "w_scale": "weight_scale"}
        if not self.is_symmetric(layer.weight):
            buffers["w_zero_point"] = "weight_zero_point"
        graph, prefix = self.module.graph, self.holder_names[key]
        with graph.inserting_before(layer.node):
            nodes = {name: graph.create_node("get_attr", f"{prefix}.{buffer}") for name, buffer in buffers.items()}
        return {name: _set_attribute_value(self.module, node, self.mode) for name, node in nodes.items()}

    def delete_replaced_attributes(self) -> None:
        replaced = {target for key in self.holder_names for target in key if isinstance(target, str)}
        for target in replaced - {node.target for node in self.module.graph.find_nodes(op="get_attr")}:
            owner, _, name = target.rpartition(".")
            delattr(self.module.get_submodule(owner), name)


def _decompose_onednn_operator(node: Node) -> None:
    """AOTInductor cannot pass the `float?[]` argument of `qlinear_pointwise`."""
    inputs = node.all_input_nodes

    def run_decomposition(*tensors: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: tensors[inputs.index(each)])
        return node.target.decompose(*args, **kwargs)  # type: ignore[union-attr]

    with torch.no_grad():
        graph = make_fx(run_decomposition)(*map(get_fake_value, inputs)).graph
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(graph, dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)))
    replace_node(node, result)  # type: ignore[arg-type]


def _simplify_inner_tensor_access(node: Node) -> None:
    """The operator that torch.export records takes as long as a small layer, and `getattr` does the same."""
    source: Any = node.args[0]
    node.target, node.args = (
        getattr,
        (get_first_argument(source) if get_op_name(source) == "detach" else source, node.args[1]),
    )
    if not source.users:
        node.graph.erase_node(source)


def _guard_quantized_paths(graph: Graph) -> None:
    """Autograd does not follow an 8-bit tensor, so it would silently omit that path from a derivative."""

    def is_float(node: Node) -> bool:
        return is_tensor(node) and get_fake_value(node).is_floating_point()

    upstream: set[Node] = set()
    for node in reversed(graph.nodes):
        is_quantizer = get_op_name(node).startswith(("qlinear_xpu::linear", "quantized_decomposed::quantize"))
        if node in upstream or (is_quantizer and not is_float(node)):
            upstream.update(node.all_input_nodes)
    sources = sorted(node for node in upstream if node.op in ("placeholder", "get_attr") and is_float(node))
    output = graph.output_node()
    for result in filter(is_float, output.all_input_nodes if sources else ()):
        with graph.inserting_before(output):
            guarded = graph.call_function(forbid_partial_derivative, (result, sources))
        guarded.meta["val"] = get_fake_value(result)
        output.replace_input_with(result, guarded)


def lower_module(module: GraphModule) -> GraphModule:
    weights = _ModuleWeights(module, update_fake_values(module))
    for node in module.graph.nodes:
        if get_op_name(node) == "qlinear_xpu::qlinear_pointwise" and all(map(is_tensor, node.all_input_nodes)):
            _decompose_onednn_operator(node)
        elif get_op_name(node) == INNER_TENSOR_ACCESS:
            _simplify_inner_tensor_access(node)
    if should_rewrite(module):
        run_passes(module, weights)
    if weights.holder_names:
        weights.delete_replaced_attributes()
        _guard_quantized_paths(module.graph)
    module.recompile()
    return module
