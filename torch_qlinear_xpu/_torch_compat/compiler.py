"""Inductor, fake tensors, symbolic sizes and FX internals. Importing this module imports the compiler stack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import TracingContext, detect_fake_mode
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, statically_known_true, sym_eq

__all__ = [
    "FakeTensorMode",
    "compile_with_inductor",
    "copy_dynamo_source",
    "detect_fake_mode",
    "get_hint",
    "guard_or_false",
    "guard_scalar",
    "is_contiguous_or_false",
    "is_erased",
    "make_fx",
    "remove_flattening_guards",
    "statically_known_true",
    "sym_eq",
    "try_lazy_clone",
]


def compile_with_inductor(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None, options: dict[str, Any], name: str | None
) -> Callable[..., Any]:
    """What `backend="inductor"` calls, so that `mode`, `options` and `name` mean the same."""
    return torch._TorchCompileInductorWrapper(mode, options, None, name)(module, inputs)


def get_hint(number: torch.SymInt | torch.SymFloat) -> Any:
    """The value in the call being traced, without a guard on it. None if it depends on tensor data."""
    return number.node.hint


def copy_dynamo_source(source: Node, destination: Node) -> None:
    """AOTAutograd requires one on each placeholder."""
    destination._dynamo_source = source._dynamo_source  # type: ignore[attr-defined]


def remove_flattening_guards(module: GraphModule, inner_tensor_name: str) -> None:
    """Removes the guards that call `__tensor_flatten__`, for each wrapper that is not itself an input of the graph.

    They run in Python in every call. Each attribute that the traced code read keeps its own guard.
    """
    if (context := TracingContext.try_get()) is None:
        return
    inputs = {getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder")}
    wrappers = {each.base for each in inputs if isinstance(each, AttrSource) and each.member == inner_tensor_name}
    wrappers -= inputs
    attribute_lists = set(map(SubclassAttrListSource, wrappers))
    guards = context.guards_context.dynamo_guards
    retained = [
        guard
        for guard in guards
        if guard.originating_source not in attribute_lists
        and not (guard.originating_source in wrappers and guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH")
    ]
    guards.clear()
    guards.update(retained)  # type: ignore[arg-type]


def is_erased(node: Node) -> bool:
    return node._erased


def try_lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy-on-write clone: it shares the address of `tensor` until any alias of that is written.

    None if memory may be written without torch's knowledge: by NumPy, a mapped file or another process.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return None
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # the device's allocator does not support it
        return None
