"""Which float modules can be quantized, what each becomes, and why an instance may have to stay in float."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.class_replacement import combine_classes
from ..nn.convolution import QPointwiseConvolution
from ..nn.embedding import QEmbedding
from ..nn.experts import LLAMA4_WEIGHT_NAMES, QExperts, QLlama4Experts, get_expert_weight_names
from ..nn.linear import QLinear
from ..nn.module import QuantizedModule
from ..ops.limits import FLOAT_DTYPES, MAX_IN_FEATURES, MAX_IN_FEATURES_WITH_ZERO_POINTS
from .external_weights import is_torchao_int8
from .forward_analysis import computes_linear

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_IGNORED_OVERRIDES = {"reset_parameters", "extra_repr"}
# accelerate and diffusers wrap an instance's forward, and end by calling the class's.
_HOOK_ATTRIBUTES = {"_hf_hook", "_old_forward", "_diffusers_hook"}


@dataclass(frozen=True)
class ModuleKind:
    """One row of the registry. Its functions take a float module of this kind, or one converted from it."""

    matches: Callable[[Any], bool]
    quantized_class: type[QuantizedModule]
    check_behaviour: Callable[[Any], str | None]  # why the quantized class would compute something else
    get_weight_names: Callable[[Any], tuple[str, ...]] = lambda _: ("weight",)
    is_transposed: Callable[[Any], bool] = lambda _: False  # the weight is stored as [..., K, N]
    matrix_rank: int = 2
    keeps_float_class: bool = True  # as a base class, for the methods that the model calls

    def get_matrix(self, module: nn.Module, name: str, weight: Tensor | None = None) -> Tensor:
        """A weight of `module`, or the tensor to load into it, as [N, K] or [E, N, K]."""
        weight = (getattr(module, name) if weight is None else weight).detach()
        return weight.mT if self.is_transposed(module) else weight.flatten(self.matrix_rank - 1)

    def get_quantized_class(self, float_class: type[nn.Module]) -> type[QuantizedModule]:
        if not self.keeps_float_class:
            return self.quantized_class
        return combine_classes(self.quantized_class, float_class)  # type: ignore[arg-type]


def _get_conv1d_class() -> type | None:
    """A model can hold GPT-2's Conv1D only if transformers is imported already."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_conv1d(module: nn.Module) -> bool:
    conv1d = _get_conv1d_class()
    return conv1d is not None and issubclass(getattr(module, "float_class", type(module)), conv1d)


def _get_overrides(module: nn.Module, base_classes: tuple[type | None, ...]) -> set[str]:
    """What a subclass or an instance adds to its class among `base_classes`."""
    classes = type(module).__mro__
    base_class = next(cls for cls in classes if cls in base_classes)
    added = {name for cls in classes if cls not in base_class.__mro__ for name in vars(cls)}
    overrides = {name for name in added if name == "__call__" or not name.startswith("__")} - _IGNORED_OVERRIDES
    has_own_forward = "forward" in vars(module) and _HOOK_ATTRIBUTES.isdisjoint(vars(module))
    return overrides | ({"forward", "instance"} if has_own_forward else set())


def _describe_overrides(module: nn.Module, overrides: set[str]) -> str | None:
    names = ", ".join(sorted(overrides - {"instance"}))
    return f"{type(module).__name__} has its own {names}" if overrides else None


def _check_tensors(module: nn.Module) -> str | None:
    has_others = module._parameters.keys() - {"weight", "bias"} or module._buffers or module._modules
    return "it holds more than a weight and a bias" if has_others else None


def _check_linear(layer: nn.Module) -> str | None:
    overrides = _get_overrides(layer, (nn.Linear, _get_conv1d_class()))
    if overrides == {"forward"} and isinstance(layer, nn.Linear) and computes_linear(layer):
        overrides = set()
    return _describe_overrides(layer, overrides) or _check_tensors(layer)


def _check_embedding(table: nn.Embedding) -> str | None:
    if table.max_norm is not None:
        return "it renormalizes its rows (max_norm)"
    return None if "weight" in table._parameters else "its weight is computed"


def _is_pointwise_convolution(module: nn.Module) -> bool:
    return isinstance(module, _CONVOLUTIONS) and set(module.kernel_size) == {1}


def _check_convolution(layer: nn.Conv2d) -> str | None:
    if layer.groups != 1 or (not isinstance(layer.padding, str) and any(layer.padding)):
        return "it has groups or padding"
    return _describe_overrides(layer, _get_overrides(layer, _CONVOLUTIONS)) or _check_tensors(layer)


def _has_experts_interface(module: nn.Module) -> bool:
    """transformers' `use_experts_implementation` sets these attributes."""
    flags = {"has_gate", "has_bias", "is_transposed", "has_post_expert_norm"}
    return flags <= vars(module).keys() and set(get_expert_weight_names(module)) <= module._parameters.keys()


def _is_llama4_experts(module: nn.Module) -> bool:
    float_class = getattr(type(module), "float_class", type(module))
    return (float_class.__module__, float_class.__name__) == (
        "transformers.models.llama4.modeling_llama4",
        "Llama4TextExperts",
    )


def _check_experts(experts: nn.Module) -> str | None:
    is_stack = all(getattr(experts, name).dim() == 3 for name in get_expert_weight_names(experts))
    return None if is_stack else "its weights are not stacks of matrices"


LINEAR = ModuleKind(
    lambda module: isinstance(module, nn.Linear) or _is_conv1d(module),
    QLinear,
    _check_linear,
    is_transposed=_is_conv1d,
    keeps_float_class=False,
)
EMBEDDING = ModuleKind(lambda module: isinstance(module, nn.Embedding), QEmbedding, _check_embedding)
CONVOLUTION = ModuleKind(_is_pointwise_convolution, QPointwiseConvolution, _check_convolution)
EXPERTS = ModuleKind(
    _has_experts_interface, QExperts, _check_experts, get_expert_weight_names, lambda m: m.is_transposed, matrix_rank=3
)
LLAMA4_EXPERTS = ModuleKind(
    _is_llama4_experts, QLlama4Experts, lambda _: None, lambda _: LLAMA4_WEIGHT_NAMES, lambda _: True, matrix_rank=3
)
MODULE_KINDS = (LINEAR, EMBEDDING, CONVOLUTION, EXPERTS, LLAMA4_EXPERTS)


def find_module_kind(module: nn.Module) -> ModuleKind | None:
    return next((kind for kind in MODULE_KINDS if kind.matches(module)), None)


def is_float_layer(module: nn.Module) -> bool:
    """Whether it is of a kind that can be quantized, and is not."""
    is_known = isinstance(module, nn.MultiheadAttention) or find_module_kind(module) is not None
    return is_known and not isinstance(module, QuantizedModule)


def _check_weight(weight: Tensor, in_features: int) -> str | None:
    if type(weight) is not nn.Parameter and not is_torchao_int8(weight):
        return f"its weight is a {type(weight).__name__}, not a plain parameter"
    if weight.layout != torch.strided:
        return "its weight is sparse"
    if weight.dtype not in (*FLOAT_DTYPES, *FP8_DTYPES):
        return f"its weight is {weight.dtype}"
    if weight.numel() == 0:
        return "it is empty"
    limit = MAX_IN_FEATURES_WITH_ZERO_POINTS if is_torchao_int8(weight) else MAX_IN_FEATURES
    return f"it has more than {limit} inputs" if in_features > limit else None


def _check_attention(attention: nn.MultiheadAttention) -> str | None:
    if reason := _describe_overrides(attention, _get_overrides(attention, (nn.MultiheadAttention,))):
        return reason
    if attention.bias_k is not None or attention.add_zero_attn:
        return "it uses add_bias_kv or add_zero_attn"
    weights = [weight for name, weight in attention.named_parameters(recurse=False) if name.endswith("weight")]
    reasons = [_check_weight(weight, weight.shape[1]) for weight in weights]
    return next(filter(None, reasons), None) or get_unsupported_reason(attention.out_proj)


def get_unsupported_reason(module: nn.Module) -> str | None:
    """Why a float module cannot be quantized, judged without its values."""
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized"
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        return "it is lazy and has not run yet"
    if isinstance(module, nn.MultiheadAttention):
        return _check_attention(module)
    if (kind := find_module_kind(module)) is None:
        return f"{type(module).__name__} has no quantized form"
    if reason := kind.check_behaviour(module):
        return reason
    weights = [getattr(module, name) for name in kind.get_weight_names(module)]
    in_dim = -2 if kind.is_transposed(module) else kind.matrix_rank - 1
    return next(filter(None, (_check_weight(weight, weight.shape[in_dim]) for weight in weights)), None)
