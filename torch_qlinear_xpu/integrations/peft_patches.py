"""Lets PEFT attach adapters to quantized layers, train copies of them, and merge adapters into them."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import wrapt
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import save_and_load
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from ..nn.linear import QLinear
from ..nn.module import iterate_quantized_parameters
from ..quantization.conversion import dequantize_model
from ..weight import STATE_KEYS
from .merging import apply_update
from .patching import Arguments, Keywords, patch_everywhere
from .saving import get_quantized_parameters

_UNMERGED_ATTRIBUTE = "_qlinear_xpu_unmerged_weights"


@wrapt.patch_function_wrapper(BaseTuner, "inject_adapter")
def inject_adapter(inject: Callable[..., None], _: Any, args: Arguments, kwargs: Keywords) -> None:
    """PEFT infers a weight's orientation from the layer's class, so GPT-2's layers are Conv1D again while it looks."""
    model = args[0] if args else kwargs["model"]
    layers = [module for module in model.modules() if type(module) is QLinear and module.weight.is_transposed]
    for layer in layers:
        layer.__class__ = layer.float_class  # type: ignore[assignment]
    try:
        inject(*args, **kwargs)
    finally:
        for layer in layers:
            layer.__class__ = QLinear


@wrapt.patch_function_wrapper(ModulesToSaveWrapper, "update")
def add_trainable_copy(update: Callable[..., None], wrapper: Any, args: Arguments, kwargs: Keywords) -> None:
    """`modules_to_save` trains a copy of the module, which must be float."""
    adapter_name = args[0] if args else kwargs["adapter_name"]
    is_copied = adapter_name not in wrapper.modules_to_save and not kwargs.get("tied_module")
    if is_copied and get_quantized_parameters(wrapper.original_module):
        module_copy = copy.deepcopy(wrapper.original_module)
        for layer in module_copy.modules():
            if any(weight.is_linear_operand for _, weight in iterate_quantized_parameters(layer)):
                layer.__class__ = QLinear  # within inject_adapter it is a Conv1D
        wrapper.modules_to_save[adapter_name] = dequantize_model(module_copy).requires_grad_(False)
    update(*args, **kwargs)


@patch_everywhere(save_and_load)
def get_peft_model_state_dict(get_state: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """PEFT saves embedding layers that were resized or adapted. In float, any base can load them."""
    state = get_state(*args, **kwargs)
    parameters = get_quantized_parameters(args[0] if args else kwargs["model"]).values()
    by_weight: dict[Any, Any] = {parameter.quantized: parameter for parameter in parameters}
    for name in list(state):
        prefix, _, key = name.rpartition(".")
        if key in STATE_KEYS and (parameter := by_weight.get(getattr(state[name], "quantized", None))) is not None:
            del state[name]
            if f"{prefix}.weight" not in state:
                state[f"{prefix}.weight"] = parameter.read()
    return state


@contextlib.contextmanager
def _substitute_float_weights(layer: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """Yields a dictionary that holds, after the block, the float weights as the block has left them."""
    weights: dict[str, Any] = dict(iterate_quantized_parameters(layer))
    results: dict[str, Any] = {}
    layer._parameters.update({name: nn.Parameter(weight.read(), False) for name, weight in weights.items()})
    try:
        yield results
        results |= {name: layer._parameters[name] for name in weights}
    finally:
        layer._parameters.update(weights)


def merge_adapters(merge: Callable[..., None], tuner_layer: Any, args: Arguments, kwargs: Keywords) -> None:
    """The tuner layer keeps the original weights, so that unmerging is exact."""
    layer, was_merged = tuner_layer.get_base_layer(), tuner_layer.merged
    with _substitute_float_weights(layer) as merged_weights:
        merge(*args, **kwargs)
    for name, values in merged_weights.items():
        if (original := apply_update(getattr(layer, name), values)) is not None and not was_merged:
            vars(tuner_layer).setdefault(_UNMERGED_ATTRIBUTE, {})[name] = original


def unmerge_adapters(unmerge: Callable[..., None], tuner_layer: Any, args: Arguments, kwargs: Keywords) -> None:
    layer = tuner_layer.get_base_layer()
    with _substitute_float_weights(layer) as unmerged_weights:
        unmerge(*args, **kwargs)
    originals = vars(tuner_layer).pop(_UNMERGED_ATTRIBUTE, {}) if unmerged_weights else {}
    for name, values in unmerged_weights.items():
        weight = getattr(layer, name)
        if name in originals:
            weight.quantized.assign(originals[name].to(weight.device))
        else:
            apply_update(weight, values)


def _iterate_subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


for _class in set(_iterate_subclasses(BaseTunerLayer)):
    for _name, _wrapper in (("merge", merge_adapters), ("unmerge", unmerge_adapters)):
        if _name in vars(_class):
            wrapt.wrap_function_wrapper(_class, _name, _wrapper)
