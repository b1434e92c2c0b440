"""What the weights alone reveal about a layer's input. docs/numerics.md gives the formulas.

The input is multiplied by a factor per feature and the weight's columns are divided by it, which cancels in float
but changes what rounding loses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops.limits import ROTATION_BLOCK_SIZE
from ..weight import iterate_row_blocks

# The usual relative error is below 0.01, so layers under these limits stay below 0.04 and 0.08.
_MAX_ERROR_AMPLIFICATION, _MAX_BIAS_RATIO = 4.0, 8.0
# Ordinary layers of seven model families come to at most 1.12, and two heads to 2.2 and 8.7.
_MIN_NOISE_RATIO = 1.5
_MIN_FACTOR = 2.0**-40
# With fewer rows, a column's magnitude is mostly chance.
_MIN_ROWS_FOR_COLUMN_FACTORS = 16
# Limits how much a column that one layer ignores is amplified in the layers that share its factors.
_MAX_COLUMN_RATIO = 16.0
# A Gaussian row's largest magnitude, in standard deviations.
_CREST_FACTOR = 3.0


def compute_column_magnitudes(weight: Tensor, input_factors: Tensor | None = None) -> Tensor:
    """The norm of each column of weight / input_factors, after each row is scaled as its quantization scales it."""
    squares = weight.new_zeros(weight.shape[-1], dtype=torch.float32)
    for matrix in weight if weight.dim() == 3 else [weight]:
        for rows in iterate_row_blocks(matrix.shape):
            block = matrix[rows].float().abs()
            block = block if input_factors is None else block.div_(input_factors)
            squares += block.div_(block.amax(1, keepdim=True).clamp_(min=torch.finfo().tiny)).square_().sum(0)
    return squares.sqrt()


def normalize_factors(factors: Tensor) -> Tensor:
    """The kernels need factors in (0, 1]."""
    return (factors / factors.max()).clamp(min=_MIN_FACTOR)


def combine_column_magnitudes(magnitudes: Sequence[Tensor]) -> Tensor:
    """The geometric mean over layers that share an input: a column that is small in any of them has a large feature."""
    relative = torch.stack([m / m.mean().clamp(min=torch.finfo().tiny) for m in magnitudes])
    return relative.maximum(relative.amax(0) / _MAX_COLUMN_RATIO).log().mean(0).exp()


def compute_column_factors(weights: Sequence[Tensor]) -> Tensor | None:
    """Factors that make the columns of `weights` equally large together. 4-bit weights gain from them in any layer."""
    if weights[0].is_meta or sum(weight.shape[:-1].numel() for weight in weights) < _MIN_ROWS_FOR_COLUMN_FACTORS:
        return None
    magnitudes = combine_column_magnitudes([compute_column_magnitudes(weight) for weight in weights])
    return normalize_factors(magnitudes) if magnitudes.any() and magnitudes.isfinite().all() else None


def compute_equalization_factors(weight: Tensor, rotate: bool, input_factors: Tensor | None = None) -> Tensor | None:
    """Factors that make the columns equally large, or `input_factors` itself if those leave them similar enough.

    A column is usually small because its feature is large. With equal columns, the error is the usual one whatever
    the features' scales are.
    """
    if weight.numel() == 0:
        return input_factors
    magnitudes = compute_column_magnitudes(weight, input_factors)
    if not magnitudes.any() or not magnitudes.isfinite().all():
        return input_factors
    # The scale that each feature has if all contribute equally to the output.
    feature_scales = magnitudes.square().mean().sqrt() / magnitudes
    peaks = feature_scales / _CREST_FACTOR
    if rotate:
        peaks[: len(peaks) // ROTATION_BLOCK_SIZE * ROTATION_BLOCK_SIZE] /= ROTATION_BLOCK_SIZE**0.5
    if max(feature_scales.square().mean().sqrt(), peaks.max()) <= _MAX_ERROR_AMPLIFICATION:
        return input_factors
    return normalize_factors(magnitudes if input_factors is None else magnitudes * input_factors)


def find_preceding_norm_gains(model: nn.Module) -> dict[nn.Module, Tensor]:
    """For each module, the gain of the last norm that was registered before it."""
    gains, gain = {}, None
    for module in model.modules():
        if gain is not None:
            gains[module] = gain
        weight = module._parameters.get("weight")
        if "norm" in type(module).__name__.lower() and type(weight) is nn.Parameter and weight.dim() == 1:
            gain = weight.detach()
    return gains


def compute_norm_gain_factors(weight: Tensor, gain: Tensor | None) -> Tensor | None:
    """For a layer such as GPT-2's head, which follows a norm that amplifies a few features and nearly ignores them."""
    if gain is None or gain.shape != weight.shape[1:] or weight.is_meta or gain.is_meta or len(weight) < 2:
        return None
    gain = gain.to(weight.device).float().abs()
    deviations = weight[:: max(1, len(weight) // 1024)].float().std(0)
    divisors = torch.minimum(gain / gain.median(), deviations.median() / deviations).clamp(min=1)
    # Rounding noise in the output grows with the product of the two operands' norms.
    noise_ratio = (
        gain.norm() * deviations.norm() / ((gain / divisors).norm() * (deviations * divisors).norm())
    ).square()
    return 1 / divisors if noise_ratio > _MIN_NOISE_RATIO else None


def has_offset_cancelling_bias(weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the bias is so large that it must cancel an input offset which differs between features.

    The kernels remove an offset that all features share. Any other one multiplies the weight's rounding error.
    """
    if bias is None or weight.is_meta or bias.is_meta:
        return False
    row_sums, row_norms = torch.empty(2, len(weight), dtype=torch.float64, device="cpu")
    for rows in iterate_row_blocks(weight.shape):
        block = weight[rows].float()
        row_sums[rows], row_norms[rows] = block.sum(1).cpu(), block.norm(dim=1).cpu()
    residual = bias.detach().cpu().double()
    # With few channels, a shared offset can explain any bias.
    if len(residual) >= 16 and row_sums.any():
        residual = residual - row_sums * (residual @ row_sums) / (row_sums @ row_sums)
    return bool(0 < _MAX_BIAS_RATIO * row_norms.norm() < residual.norm())
