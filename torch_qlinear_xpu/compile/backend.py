"""`torch.compile(model, backend="qlinear_xpu")`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .._torch_compat.compiler import compile_with_inductor, remove_flattening_guards
from ..ops.undefined_derivatives import forbid_partial_derivative
from .calls import get_op_name
from .input_weights import InputWeights, substitute_packed_weights
from .nodes import get_fake_value, needs_gradient
from .passes import run_passes, should_rewrite
from .passes.pt2e import has_quantized_operands

# Inductor would check in Python, after each operator call, what the fake kernels are tested to guarantee.
_INDUCTOR_OPTIONS = {"size_asserts": False, "alignment_asserts": False}


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The graph is rewritten before Inductor sees it, so Inductor's caches are keyed by the result."""
    options = (_INDUCTOR_OPTIONS if should_rewrite(module) else {}) | (options or {})
    compiler = functools.partial(compile_with_inductor, mode=mode, options=options, name=name)
    return rewrite_and_compile(module, inputs, compiler)


def rewrite_and_compile(module: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Callable[..., Any]:
    remove_flattening_guards(module, "packed")
    if not should_rewrite(module):
        return compiler(module, inputs)
    if any(map(has_quantized_operands, module.graph.nodes)):
        return _compile_pt2e_graph(module, inputs, compiler)
    run_passes(module, InputWeights(module, inputs))
    return compiler(module, inputs)


def _is_gradient_quantized(module: GraphModule) -> bool:
    """Whether a gradient would have to pass through a quantization, as that of a hidden layer's float bias does."""
    quantizations = [node for node in module.graph.nodes if get_op_name(node).startswith("quantized_decomposed::")]
    return any(needs_gradient(each) for node in quantizations for each in node.all_input_nodes)


def _compile_pt2e_graph(module: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Callable[..., Any]:
    original = GraphModule(module, copy.deepcopy(module.graph))
    weights = InputWeights(module, inputs)
    # Such a graph has no derivative, so it is compiled for inference, and its backward pass raises.
    is_detached = torch.is_grad_enabled() and _is_gradient_quantized(module)
    outputs: Any = module.graph.output_node().args[0]
    gradient_indices = [index for index, output in enumerate(outputs) if needs_gradient(output)]
    for node in filter(needs_gradient, module.graph.nodes if is_detached else ()):
        node.meta["example_value"] = get_fake_value(node).detach()
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_detached):
        run_passes(module, weights)
        compiled = compiler(module, weights.replace_placeholders(module))
    weight_indices, zero_indices = weights.weight_indices, weights.zero_indices

    def run(*arguments: Any) -> Any:
        if (substituted := substitute_packed_weights(arguments, weight_indices, zero_indices)) is None:
            return original(*arguments)
        if not is_detached:
            return compiled(*substituted)
        with torch.no_grad():
            results = list(compiled(*substituted))
        sources = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
        for index in gradient_indices:
            results[index] = forbid_partial_derivative(results[index], sources)
        return results

    return run
