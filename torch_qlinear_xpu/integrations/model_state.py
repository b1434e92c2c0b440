"""The attributes by which transformers and diffusers know that a model is quantized."""

import contextvars
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..nn.module import QuantizedModule
from .config import QLinearConfig, is_own_config
from .offloading import onload_weights
lazy from ..plans import optimize_model
lazy from ..quantization.four_bit import convert_int8_to_four_bits

# diffusers has no argument that overrides an option of a saved quantization_config.
optimize_override = contextvars.ContextVar[bool]("optimize_override")


def get_quantization_config(model: Any) -> Any:
    return getattr(getattr(model, "config", None), "quantization_config", None)


def set_quantization_config(model: Any, quantization_config: Any) -> None:
    """None removes it."""
    if isinstance(model.config, Mapping):  # diffusers' is an immutable dictionary
        values = {name: value for name, value in model.config.items() if name != "quantization_config"}
        added = {} if quantization_config is None else {"quantization_config": quantization_config}
        model._internal_dict = type(model._internal_dict)(values | added)
    elif quantization_config is None:
        vars(model.config).pop("quantization_config", None)
    else:
        model.config.quantization_config = quantization_config


def remove_quantization_attributes(model: nn.Module) -> None:
    """After the weights have become float again."""
    for module in model.modules():
        if is_own_config(getattr(vars(module).get("hf_quantizer"), "quantization_config", None)):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            set_quantization_config(module, None)
            for inner in module.modules():
                getattr(vars(inner).get("config"), "__dict__", {}).pop("_is_quantized", None)


def finish_loading(model: nn.Module, config: QLinearConfig, needs_four_bits: bool) -> None:
    """The steps that need the complete model, tied and on its devices."""
    config.format_version = config.source_config = None
    if needs_four_bits:
        with onload_weights(model):
            convert_int8_to_four_bits(model, config.get_options())
    for module in model.modules():
        if isinstance(module, QuantizedModule):  # the loaders make every bias trainable
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    if optimize_override.get(config.optimize):
        optimize_model(model)
