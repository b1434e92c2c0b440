"""From a float model to a quantized one, and back."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..config import QuantizationOptions, WeightFormat
from ..integrations.model_state import remove_quantization_attributes
from ..integrations.offloading import with_onloaded_weights
from ..nn.module import QuantizedModule
from ..nn.parameter import QuantizedParameter
from ..plans import remove_plans
from ..weight import QuantizedWeight, creating_persistent_tensors
from .calibration import calibrate_factors, calibrate_static_scales, collect_batches
from .equalization import compute_equalization_factors, compute_norm_gain_factors, find_preceding_norm_gains
from .external_weights import import_torchao_weight, is_torchao_int8
from .four_bit import convert_int8_to_four_bits
from .module_replacement import (
    disable_float_fast_paths,
    install_quantized_weights,
    make_parameter,
    restore_float_module,
    split_attention_projections,
)
from .notes import NOTE_ATTRIBUTE
from .registry import EMBEDDING, LINEAR
from .rounding import quantize_matrix
from .selection import (
    Skip,
    SkipReasons,
    WeightSlot,
    get_module_kind,
    get_skip_reasons,
    group_tied_weights,
    select_layers,
)

SKIP_REASON_ATTRIBUTE = "_qlinear_xpu_left_in_float"


@with_onloaded_weights
def quantize_model[Model: nn.Module](
    model: Model,
    *,
    bits: int = 8,
    group_size: int | None = None,
    activations: str = "int8",
    embeddings: bool = True,
    skip: Skip = None,
    rotate: bool = True,
    calibration: Iterable[Any] | None = None,
    static: bool = False,
) -> Model:
    """Quantizes the layers of `model` in place, and returns it. `report` tells what happened to each.

    bits: 8 or 4, for the weights of linear layers and experts. Embedding tables keep 8.
        With 4, a causal language model calibrates on text that it samples, and its most sensitive layers keep 8.
    group_size: how many weights share a scale: 32, 64 or 128. None is a whole row for 8 bits, and 64 for 4.
    activations: "int8", or "float" for the accuracy of weight-only quantization.
    embeddings: also quantize large embedding tables.
    skip: names of modules to leave in float, with * as a wildcard, or a predicate on (name, linear layer).
    rotate: spread outliers with a Hadamard rotation before rounding.
    calibration: batches of inputs, from which each layer gets input factors where they lower its error.
        4-bit weights are also rounded to suit these inputs.
    static: with calibration, give each layer one fixed input scale in place of one per row.
    """
    from tqdm import tqdm

    _check_model(model)
    options = QuantizationOptions(bits, group_size, activations, rotate)
    batches = None if calibration is None else collect_batches(calibration)
    if static and batches and (options.format != WeightFormat() or activations != "int8"):
        raise ValueError("static is True; accepted with it: bits=8, group_size=None and activations='int8'")
    reasons = get_skip_reasons(model, skip, embeddings)
    attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention) and m not in reasons]
    with split_attention_projections(attentions), creating_persistent_tensors():
        layers = select_layers(model, reasons)
        factors, scales = _compute_input_transforms(model, layers, rotate, batches, static)

    # 4-bit weights are made from an int8 model, which is also what runs on the calibration data.
    first_options = dataclasses.replace(options, bits=8, group_size=None) if bits == 4 else options
    weights: dict[nn.Module, dict[str, QuantizedParameter]] = {layer: {} for layer in layers}
    try:
        for group in tqdm(group_tied_weights(layers), "Quantizing", unit="weight", delay=2, leave=False):
            layer, name = group[0]
            try:
                parameter = make_parameter(layer, name, quantize_tied_group(group, first_options, factors, scales))
            except ValueError as error:
                reasons |= {layer: str(error) for layer, _ in group}
                continue
            for layer, name in group:
                weights[layer][name] = parameter
                if len(weights[layer]) == len(get_module_kind(layer).get_weight_names(layer)):
                    install_quantized_weights(layer, weights.pop(layer))
    finally:
        disable_float_fast_paths(model)
    if bits == 4:
        convert_int8_to_four_bits(model, options, batches, layers)
    record_skip_reasons(model, reasons, converted_any=len(weights) < len(layers))
    return model


@with_onloaded_weights
def dequantize_model[Model: nn.Module](model: Model) -> Model:
    """Makes every quantized layer a float one again, in place, and returns the model. The rounding error remains."""
    _check_model(model)
    float_weights: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for attribute in (SKIP_REASON_ATTRIBUTE, NOTE_ATTRIBUTE):
            vars(module).pop(attribute, None)
        if isinstance(module, QuantizedModule):
            restore_float_module(module, float_weights)
    remove_quantization_attributes(model)
    remove_plans(model)
    return model


def record_skip_reasons(model: nn.Module, reasons: SkipReasons, converted_any: bool) -> None:
    for layer, reason in reasons.items():
        setattr(layer, SKIP_REASON_ATTRIBUTE, reason)
    if converted_any:
        return
    causes = [f"{count} because {reason}" for reason, count in Counter(reasons.values()).most_common(3)]
    if any(isinstance(module, QuantizedModule) for module in model.modules()):
        explanation = "the model is quantized already"
    elif causes:
        explanation = f"{len(reasons)} layers stay in float, {'; '.join(causes)}"
    else:
        explanation = "the model has no linear layer, embedding, pointwise convolution or experts"
    warnings.warn(f"no layer was quantized: {explanation}", skip_file_prefixes=(str(Path(__file__).parents[1]),))


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted: an nn.Module")


def _compute_input_transforms(
    model: nn.Module, layers: list[nn.Module], rotate: bool, batches: list[Any] | None, static: bool
) -> tuple[dict[nn.Module, Tensor | None], dict[nn.Module, Tensor]]:
    """(input factors, static input scales) of the linear layers, from what surrounds them in the model."""
    gains, factors = find_preceding_norm_gains(model), {}
    for layer in layers:
        if LINEAR.matches(layer) and not is_torchao_int8(layer.weight):  # type: ignore[arg-type]
            weight = LINEAR.get_matrix(layer, "weight")
            factors[layer] = compute_norm_gain_factors(weight, gains.get(layer))
            if batches and not weight.is_meta:
                factors[layer] = compute_equalization_factors(weight, rotate, factors[layer])
    if not batches:
        return factors, {}
    factors = dict(calibrate_factors(model, factors, batches, static))
    return factors, calibrate_static_scales(model, factors, rotate, batches) if static else {}


def quantize_tied_group(
    group: list[WeightSlot],
    options: QuantizationOptions,
    factors: dict[nn.Module, Tensor | None],
    scales: dict[nn.Module, Tensor],
) -> QuantizedWeight:
    layer, name = next((slot for slot in group if slot[0] in factors), group[0])
    if is_torchao_int8(weight := getattr(layer, name)):
        return import_torchao_weight(weight)
    if options.bits != 8 and any(EMBEDDING.matches(user) for user, _ in group):
        options = QuantizationOptions(activations=options.activations, rotate=options.rotate)
    # A static scale fits the input of one layer only.
    input_scale = scales.get(layer) if sum(user in factors for user, _ in group) == 1 else None
    return quantize_matrix(get_module_kind(layer).get_matrix(layer, name), options, factors.get(layer), input_scale)
