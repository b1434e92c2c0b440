"""Changing a model's modules in place, so that their hooks and all references to them keep working."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..nn.attention import SplitAttention
from ..nn.class_replacement import combine_classes, set_module_class
from ..nn.module import QuantizedModule, iterate_quantized_parameters
from ..nn.parameter import QuantizedParameter
from ..nn.transformer_encoder import PaddedTransformerEncoder
from ..weight import QuantizedWeight, creating_persistent_tensors
from .registry import FP8_DTYPES
from .selection import get_module_kind

_MODULE_CONTENTS = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}


def _get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp8 is only a storage type."""
    return torch.bfloat16 if dtype in FP8_DTYPES else dtype


def make_parameter(
    layer: nn.Module, name: str, quantized: QuantizedWeight, dtype: torch.dtype | None = None
) -> QuantizedParameter:
    """To replace the weight `name` of `layer`."""
    old = getattr(layer, name)
    like = torch.empty(old.shape, dtype=dtype or _get_compute_dtype(old.dtype), device="meta")
    return QuantizedParameter(quantized, like, get_module_kind(layer).is_transposed(layer))


def install_quantized_weights(layer: nn.Module, weights: Mapping[str, QuantizedParameter]) -> None:
    """Makes a float layer the quantized module of its kind. Its biases start frozen."""
    if not isinstance(layer, QuantizedModule):
        float_class = type(layer)
        vars(layer).pop("extra_repr", None)  # torchao binds one that reads its own weight
        set_module_class(layer, get_module_kind(layer).get_quantized_class(float_class))
        if layer.float_class is not float_class:
            layer.float_class = float_class  # type: ignore[assignment]
        for name, bias in layer.named_parameters(recurse=False):
            if name not in weights:
                layer._parameters[name] = _freeze(bias)
    layer._parameters.update(weights)  # type: ignore[arg-type]
    layer.on_weight_change()  # type: ignore[operator]


def _freeze(bias: nn.Parameter) -> nn.Parameter:
    """The same object where possible, since a bias may be tied."""
    if not bias.is_inference() and bias.dtype not in FP8_DTYPES:
        return bias.requires_grad_(False)  # type: ignore[return-value]
    with creating_persistent_tensors():
        return nn.Parameter(bias.to(_get_compute_dtype(bias.dtype), copy=True), requires_grad=False)


def restore_float_module(layer: QuantizedModule, float_weights: dict[Tensor, nn.Parameter]) -> None:
    """Dequantizes a layer. `float_weights` holds what earlier calls made, so that tied weights stay tied."""
    with creating_persistent_tensors():
        for name, weight in iterate_quantized_parameters(layer):
            if weight not in float_weights:
                float_weights[weight] = nn.Parameter(weight.read())
            layer._parameters[name] = float_weights[weight]
    layer.restore_float_class()


def replace_module_in_place(module: nn.Module, replacement: nn.Module) -> None:
    kept = vars(nn.Module()).keys() - _MODULE_CONTENTS
    vars(module).update({name: value for name, value in vars(replacement).items() if name not in kept})
    set_module_class(module, type(replacement))


@contextlib.contextmanager
def split_attention_projections(attentions: Iterable[nn.MultiheadAttention]) -> Iterator[None]:
    """Gives these modules projection layers of their own. If the block raises, they are restored."""
    originals = [(attention, type(attention), dict(vars(attention))) for attention in attentions]
    try:
        with creating_persistent_tensors():
            for attention, _, _ in originals:
                replace_module_in_place(attention, SplitAttention(attention))
        yield
    except BaseException:
        for attention, original_class, attributes in originals:
            attention.__class__, attention.__dict__ = original_class, attributes
        raise


def disable_float_fast_paths(model: nn.Module) -> None:
    """PyTorch's fused encoder kernel would dequantize the weights in every call."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if not is_encoder or not any(isinstance(inner, QuantizedModule | SplitAttention) for inner in module.modules()):
            continue
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif getattr(module, "use_nested_tensor", False):
            module.use_nested_tensor = False  # type: ignore[assignment]
            set_module_class(module, combine_classes(PaddedTransformerEncoder, type(module)))  # type: ignore[arg-type]
