"""Puts a checkpoint into a model. Everything is checked and built before anything is changed."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .._torch_compat.dispatch import tree_leaves
from ..nn.module import QuantizedModule, get_state_prefix
from ..nn.parameter import QuantizedParameter
from ..nn.prepacked_weight import PrepackedWeight
from ..quantization.module_replacement import (
    disable_float_fast_paths,
    install_quantized_weights,
    make_parameter,
    split_attention_projections,
)
from ..quantization.registry import get_unsupported_reason
from ..quantization.selection import get_module_kind
from ..weight import STATE_KEYS, QuantizedWeight, State, creating_persistent_tensors
from .checkpoint import Checkpoint, iterate_named_modules, join_names
from .graph_constants import collect_graph_constants
from .validation import parse_float_dtype

type Change = Callable[[], object]
type ModuleNames = dict[nn.Module, list[str]]


def _get_target_device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _pop_tensor(tensors: State, names: list[str]) -> Tensor:
    """The saved value of a tensor that the model has under all of `names`."""
    found = {name: tensors.pop(name) for name in names if name in tensors}
    if not found:
        raise ValueError(f"checkpoint is missing tensor {names[0]!r}, which the model requires")
    saved, *others = found.values()
    if not all(other is saved or torch.equal(other, saved) for other in others):
        raise ValueError(f"{' and '.join(found)} differ, but are tied in the model")
    return saved


def _pop_weight_state(tensors: State, prefixes: list[str]) -> State:
    present = [key for key in STATE_KEYS if any(prefix + key in tensors for prefix in prefixes)]
    return {key: _pop_tensor(tensors, [prefix + key for prefix in prefixes]) for key in present}


class _Loader:
    """Consumes the checkpoint's tensors, and yields the changes that would put them into the model."""

    def __init__(self, checkpoint: Checkpoint, modules: ModuleNames) -> None:
        self.checkpoint, self.modules, self.tensors = checkpoint, modules, dict(checkpoint.tensors)
        self.quantized_slots: set[tuple[nn.Module, str]] = set()
        # By the identity of their saved entries, which tied weights share.
        self.parameters: dict[tuple[object, ...], QuantizedParameter] = {}

    def plan_layers(self) -> Iterator[Change]:
        for module, names in self.modules.items():
            saved_name = next((name for name in names if name in self.checkpoint.layer_dtypes), None)
            if isinstance(module, PrepackedWeight):
                yield self._plan_prepacked_weight(module, [join_names(name, "") for name in names])
            elif saved_name is not None:
                dtype = parse_float_dtype(f"the dtype of {saved_name}", self.checkpoint.layer_dtypes[saved_name])
                yield functools.partial(install_quantized_weights, module, self._read_weights(module, names, dtype))
            elif isinstance(module, QuantizedModule):
                yield module.restore_float_class

    def _plan_prepacked_weight(self, module: PrepackedWeight, prefixes: list[str]) -> Change:
        state = _pop_weight_state(self.tensors, prefixes)
        weight = QuantizedWeight.from_state(state, module.get_weight().shape, prefix=prefixes[0])
        module.check_weight(weight, prefixes[0])
        self.quantized_slots |= {(module, name) for name in module._buffers}
        return functools.partial(module.set_weight, weight)

    def _read_weights(self, layer: nn.Module, names: list[str], dtype: torch.dtype) -> dict[str, QuantizedParameter]:
        if not isinstance(layer, QuantizedModule) and (reason := get_unsupported_reason(layer)):
            raise ValueError(f"{names[0]} is quantized in the checkpoint, but cannot be in the model: {reason}")
        kind, weights = get_module_kind(layer), {}
        for weight_name in kind.get_weight_names(layer):
            prefixes = [join_names(name, get_state_prefix(weight_name)) for name in names]
            state, old = _pop_weight_state(self.tensors, prefixes), getattr(layer, weight_name)
            shape = kind.get_matrix(layer, weight_name, torch.empty(old.shape, device="meta")).shape
            key = (*map(id, state.values()), old.shape, kind.is_transposed(layer), _get_target_device(old))
            if key not in self.parameters:
                quantized = QuantizedWeight.from_state(state, shape, _get_target_device(old), prefixes[0])
                self.parameters[key] = make_parameter(layer, weight_name, quantized, dtype)
            weights[weight_name] = self.parameters[key]
            self.quantized_slots.add((layer, weight_name))
        return weights

    def plan_tensors(self) -> Iterator[Change]:
        """For the float parameters and the buffers."""
        slots: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in self.modules:
            for key, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and (module, key) not in self.quantized_slots:
                    slots[tensor].append((module, key))
        for old, old_slots in slots.items():
            names = [join_names(name, key) for module, key in old_slots for name in self.modules[module]]
            is_computed = all(key in module._non_persistent_buffers_set for module, key in old_slots)
            if is_computed and not old.is_meta and self.tensors.keys().isdisjoint(names):
                continue
            saved = _pop_tensor(self.tensors, names)
            # A buffer may have been resized since the model was built, as a cache is.
            fits_shape = saved.shape == old.shape or is_computed or names[0] in self.checkpoint.buffers
            if not fits_shape or (
                saved.is_floating_point() != old.is_floating_point() and names[0] not in self.checkpoint.buffers
            ):
                raise ValueError(
                    f"{names[0]} is {saved.dtype} {list(saved.shape)}, but {old.dtype} {list(old.shape)} in the model"
                )
            new = saved.to(_get_target_device(old), copy=True)
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            for module, key in old_slots:
                holder = module._parameters if key in module._parameters else module._buffers
                yield functools.partial(holder.__setitem__, key, new)  # type: ignore[assignment]

    def plan_added_buffers(self, device: torch.device) -> Iterator[Change]:
        """Those that the saved model registered, or set from None, after it was built."""
        modules = {name: module for module, names in self.modules.items() for name in names}
        for name in self.tensors.keys() & self.checkpoint.buffers.keys():
            module_name, _, key = name.rpartition(".")
            if (module := modules.get(module_name)) is not None and (
                key in module._buffers or not hasattr(module, key)
            ):
                buffer = self.tensors.pop(name).to(device, copy=True)
                yield functools.partial(module.register_buffer, key, buffer, self.checkpoint.buffers[name])


def _check_attributes(modules: ModuleNames) -> None:
    """A checkpoint holds parameters and buffers, so any other tensor must have its values already."""
    standard_keys = vars(nn.Module()).keys()
    for module, names in modules.items():
        registered = {id(tensor) for tensor in (module._parameters | module._buffers).values()}
        for key in vars(module).keys() - standard_keys:
            leaves = [leaf for leaf in tree_leaves(vars(module)[key]) if isinstance(leaf, Tensor)]
            if any(leaf.is_meta and id(leaf) not in registered for leaf in leaves):
                raise ValueError(
                    f"{join_names(names[0], key)} is on the meta device, and is neither a parameter nor a buffer; "
                    "accepted: a model that is built on a real device, or that registers it as a buffer"
                )


def _check_graphs(model: nn.Module, checkpoint: Checkpoint) -> None:
    for name, constants in collect_graph_constants(model).items():
        if checkpoint.graph_constants.get(name, constants) != constants:
            raise ValueError(
                f"the graph of {name or 'the model'} has other activation scales than the saved one; accepted: a "
                "module with the same calibration. torch.export.save keeps a graph together with its weights"
            )


def _collect_module_names(model: nn.Module) -> ModuleNames:
    modules = defaultdict(list)
    for name, module in iterate_named_modules(model):
        modules[module].append(name)
    return modules


def load_checkpoint_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    _check_graphs(model, checkpoint)
    _check_attributes(_collect_module_names(model))
    attentions = [
        module
        for module, names in _collect_module_names(model).items()
        if isinstance(module, nn.MultiheadAttention)
        and not get_unsupported_reason(module)
        and any(join_names(names[0], f"q_proj.{key}") in checkpoint.tensors for key in ("weight", "weight_scale"))
    ]
    device = _get_target_device(next(model.parameters(), torch.empty(0, device="cpu")))
    with split_attention_projections(attentions), creating_persistent_tensors():
        loader = _Loader(checkpoint, _collect_module_names(model))
        layer_changes = list(loader.plan_layers())
        changes = [*loader.plan_tensors(), *loader.plan_added_buffers(device), *layer_changes]
        if loader.tensors:
            raise ValueError(f"checkpoint has tensor {min(loader.tensors)!r}, which the model does not have")
    for change in changes:
        change()
    disable_float_fast_paths(model)
    # A newly built model is in training mode, where dropout would change what it computes.
    for module, names in loader.modules.items():
        module.training = names[0] in checkpoint.training_modules
