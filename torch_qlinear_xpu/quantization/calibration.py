"""Input factors and static scales from example inputs. A layer that never ran, or saw only zeros, gets none."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import quantize_rows
from .equalization import compute_column_magnitudes, normalize_factors
from .observation import observe_layer_inputs
from .registry import LINEAR

type InputFactors = Mapping[nn.Module, Tensor | None]

# With per-row scales, factors only shrink features, and may raise the weight's squared norm by this ratio at most.
# The rounding noise on any input, however unlike the calibration data, then grows by no more than that.
_MAX_WEIGHT_GROWTH = 1.1
# Factors that are predicted to gain less are not applied, so that layers with one input keep sharing its quantization.
_MIN_NOISE_RATIO = 1.5
# Bounds factor / median(factor), so that a channel with a near-zero calibration range is not amplified.
_STATIC_FACTOR_RANGE = (2.0**-10, 4.0)


def collect_batches(calibration: Iterable[Any]) -> list[Any]:
    batches = [calibration] if isinstance(calibration, Tensor | Mapping | str) else list(calibration)
    if (text := next((batch for batch in batches if isinstance(batch, str)), None)) is not None:
        raise TypeError(
            f"calibration has the string {reprlib.repr(text)}; accepted: batches of the model's inputs, "
            "such as tokenizer(text, return_tensors='pt')"
        )
    if not batches:
        raise ValueError("calibration is empty; accepted: at least one batch, or None")
    return batches


def _measure_features(model: nn.Module, layers: Iterable[nn.Module], batches: list[Any]) -> dict[nn.Module, Tensor]:
    """For each layer [2, K]: each input feature's largest magnitude, and its norm."""
    names = {module: name for name, module in model.named_modules()}
    statistics: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, x: Tensor, batch_index: int) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        maxima = rows.abs().amax(0)
        if not maxima.isfinite().all():
            raise ValueError(
                f"calibration batch {batch_index} produced NaN or infinity in the input of layer {names[layer]!r}"
            )
        if maxima.any():
            norms = (rows / maxima.max()).norm(dim=0) * maxima.max()
            old = statistics.get(layer, maxima.new_zeros(2, 1))
            statistics[layer] = torch.stack([maxima.maximum(old[0]), norms.hypot(old[1])])

    observe_layer_inputs(model, layers, batches, observe)
    return statistics


def _compute_bounded_factors(columns: Tensor, features: Tensor) -> Tensor | None:
    """Minimizes the noise, ‖features · f‖² · ‖columns / f‖², within _MAX_WEIGHT_GROWTH."""
    columns, features = (tensor.cpu().double() / tensor.max().cpu() for tensor in (columns, features))
    unbounded = (columns / features).sqrt().nan_to_num(torch.inf, torch.inf)
    candidates = (unbounded * 2.0 ** torch.arange(-20, 20, 0.25, device="cpu")[:, None]).clamp(2.0**-20, 1)
    growth = (columns / candidates).square().sum(1) / columns.square().sum()
    noise = growth * (features * candidates).square().sum(1) / features.square().sum()
    best_noise, best_index = noise.where(growth <= _MAX_WEIGHT_GROWTH, torch.inf).min(0)
    return candidates[best_index].float() if best_noise < 1 / _MIN_NOISE_RATIO else None


def _compute_smoothquant_factors(weight: Tensor, maxima: Tensor) -> Tensor:
    """With α = ½: each input feature's range meets that of its weights halfway."""
    ratio = (torch.linalg.vector_norm(weight, torch.inf, 0).float() / maxima).sqrt()
    ratio = ratio.where(ratio.isfinite() & (ratio > 0), torch.nan)
    return (ratio / ratio.nanmedian()).nan_to_num(1).clamp(*_STATIC_FACTOR_RANGE)


def calibrate_factors(model: nn.Module, factors: InputFactors, batches: list[Any], static: bool) -> InputFactors:
    """Refines the factors that the linear layers in `factors` have without data."""
    refined = dict(factors)
    for layer, (maxima, norms) in _measure_features(model, factors, batches).items():
        weight, base = LINEAR.get_matrix(layer, "weight"), factors[layer]
        if static:
            refined[layer] = normalize_factors(_compute_smoothquant_factors(weight, maxima))
            continue
        extra = _compute_bounded_factors(
            compute_column_magnitudes(weight, base), norms if base is None else norms * base
        )
        if extra is not None:
            refined[layer] = normalize_factors(extra.to(weight.device) * (1 if base is None else base))
    return refined


def calibrate_static_scales(
    model: nn.Module, factors: InputFactors, rotate: bool, batches: list[Any]
) -> dict[nn.Module, Tensor]:
    """Each layer's largest row scale."""
    scales: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, x: Tensor, _: int) -> None:
        layer_factors = factors[layer]
        values, row_scales, _ = quantize_rows(x if layer_factors is None else x * layer_factors, rotate=rotate)  # type: ignore[assignment]
        if values.any():
            largest = (row_scales * values.any(-1)).max()
            scales[layer] = largest.maximum(scales.get(layer, largest))

    observe_layer_inputs(model, factors, batches, observe)
    return scales
