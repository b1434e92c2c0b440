"""GPTQ: each weight is rounded so as to cancel the earlier ones' errors on the inputs that the layer really gets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import QuantizationOptions
from ..ops.native import ops
from ..weight import QuantizedWeight
from .equalization import combine_column_magnitudes, compute_column_magnitudes, normalize_factors
from .rounding import fit_scale_dtype, get_input_flags, pack_nibbles, search_int4_scales, split_groups

_PRODUCT_BLOCK_SIZE = 256
_COLUMN_BLOCK_SIZE = 32
_ROW_CHUNK_ELEMENT_COUNT = 1 << 24
# A feature that is small in the calibration data may not be small later, so this much of the median is added to each.
_MOMENT_FLOOR = 0.2
# Added to the diagonal: a multiple of its median, and a multiple of itself that grows as rows per feature get scarce.
_DAMPING, _SHRINKAGE = 0.01, 1.0


class InputMoments:
    """The sum of xᵀx over a layer's input rows, in arbitrary units."""

    def __init__(self) -> None:
        self.upper_blocks: Tensor | None = None
        self.unit = 0.0  # keeps the squares within float32
        self.row_count = 0

    def add(self, rows: Tensor) -> None:
        if self.upper_blocks is None:
            self.upper_blocks = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
        for chunk in rows.split(1024):
            self.unit = self.unit or float(chunk.abs().max())
            chunk = chunk.float() / (self.unit or 1)
            for start in range(0, chunk.shape[1], _PRODUCT_BLOCK_SIZE):
                block = slice(start, start + _PRODUCT_BLOCK_SIZE)
                self.upper_blocks[block, start:].addmm_(chunk[:, block].T, chunk[:, start:])
        self.row_count += len(rows)

    def pop_matrix(self) -> Tensor | None:
        """The symmetric mean on the CPU, or None if the rows were all zero or not finite."""
        upper, self.upper_blocks = self.upper_blocks, None
        if upper is None or not self.unit or not upper.diagonal().isfinite().all():
            return None
        upper = upper.cpu().triu_().div_(self.row_count)
        return upper.add_(upper.triu(1).T)


@dataclass
class RoundingResult:
    weight: QuantizedWeight
    noise: Tensor  # [N]: the variance that rounding adds to each output, in units of InputMoments.unit squared
    signal: float  # the outputs' total mean square, in the same units, if the input features were uncorrelated


def _iterate_row_chunks(weight: QuantizedWeight) -> list[slice]:
    step = max(1, _ROW_CHUNK_ELEMENT_COUNT * weight.shape[0] // torch.Size(weight.shape).numel())
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


def _read_rows(weight: QuantizedWeight, chunk: slice) -> Tensor:
    return weight.dequantize(torch.float32, chunk).flatten(0, -2).cpu()


def _measure_columns(weight: QuantizedWeight) -> Tensor:
    chunks = (_read_rows(weight, chunk) for chunk in _iterate_row_chunks(weight))
    return torch.stack([compute_column_magnitudes(rows) for rows in chunks]).norm(dim=0)


def _compute_factors(weights: Sequence[QuantizedWeight], mean_squares: Tensor) -> Tensor:
    """The rounding noise is proportional to ‖input · f‖ · ‖weight / f‖, which exponents of 0.5 and 0.25 would minimize.

    These rely a little more on the weights, which reflect more kinds of input than the calibration data does.
    """
    magnitudes = combine_column_magnitudes([_measure_columns(weight) for weight in weights])
    floor = _MOMENT_FLOOR * mean_squares[mean_squares > 0].median()
    factors = magnitudes**0.6 / (mean_squares + floor) ** 0.2
    return normalize_factors(factors) if factors.any() else torch.ones_like(factors)


def _transform_moments(moments: Tensor, factors: Tensor, row_count: int, rotate: bool) -> Tensor:
    """Damped moments of the input as the kernel sees it: centered, multiplied by `factors` and rotated."""
    moments.mul_(factors).mul_(factors[:, None])
    direction = factors / factors.norm()  # centering removes this component
    projection = moments @ direction
    projection -= direction * (projection @ direction) / 2
    moments.addr_(projection, direction, alpha=-1).addr_(direction, projection, alpha=-1)
    diagonal = moments.diagonal().clamp_(min=0)
    diagonal.mul_(1 + _SHRINKAGE * len(moments) / row_count).add_(_DAMPING * diagonal.median())
    if rotate:
        moments = ops._rotate.default(ops._rotate.default(moments, False).T, False)
    return moments


def factorize_moments(moments: Tensor) -> tuple[Tensor, Tensor, float]:
    """(the order of the columns, feedback, the noise that a unit rounding variance causes).

    In that order, the best value for column j is its weight plus feedback[j, :j] @ (the earlier columns' errors).
    """
    ascending = moments.diagonal().argsort(stable=True)
    moments = moments[ascending[:, None], ascending]
    jitter = max(1e-6 * float(moments.diagonal().mean()), torch.finfo().tiny)
    # float32 sums can leave the matrix slightly indefinite.
    while (result := torch.linalg.cholesky_ex(moments)).info:
        moments.diagonal().add_(jitter := 10 * jitter)
    pivots = result.L.diagonal().clone()
    return ascending.flip(0), result.L.div_(pivots).T.flip(0, 1).contiguous(), float(pivots.square().sum())


def round_with_feedback(rows: Tensor, scales: Tensor, group_size: int, order: Tensor, feedback: Tensor) -> Tensor:
    """The levels, from -8 to 7, of `rows` [N, K] with `scales` [N, group count]."""
    errors = rows.T[order].contiguous()  # a column holds its weights until it has been rounded
    levels = torch.empty_like(errors)
    steps = scales.T.to(rows.dtype).contiguous()
    group_steps, group_divisors = steps.unbind(), steps.where(steps != 0, torch.inf).unbind()
    groups = (order // group_size).tolist()
    for start in range(0, len(errors), _COLUMN_BLOCK_SIZE):
        block = slice(start, start + _COLUMN_BLOCK_SIZE)
        targets = torch.addmm(errors[block], feedback[block, :start], errors[:start], out=levels[block])
        block_errors, block_feedback = errors[block], feedback[block, block].tril(-1)
        error_columns = block_errors.T
        for target, error, row, group in zip(targets, block_errors, block_feedback, groups[block], strict=True):
            target.addmv_(error_columns, row).div_(group_divisors[group]).round_().clamp_(-8, 7)
            error.addcmul_(target, group_steps[group], value=-1)
    return levels.to(torch.int8)[order.argsort()].T


def quantize_with_moments(
    weights: Sequence[QuantizedWeight], moments: Tensor, row_count: int, options: QuantizationOptions
) -> list[RoundingResult]:
    """4-bit versions of `weights`, which share an input and so get the same input factors. Overwrites `moments`."""
    mean_squares = moments.diagonal().clone()
    factors = _compute_factors(weights, mean_squares)
    order, feedback, unit_noise = factorize_moments(_transform_moments(moments, factors, row_count, options.rotate))
    results = []
    for weight in weights:
        chunks = _iterate_row_chunks(weight)
        peaks = torch.cat([(_read_rows(weight, chunk) / factors).abs_().amax(1) for chunk in chunks])
        format, parts, signal = fit_scale_dtype(options.format, peaks), [], 0.0
        for chunk in chunks:
            rows = _read_rows(weight, chunk)
            row_sums, signal = rows.sum(1), signal + float(rows.norm(dim=0).square() @ mean_squares)
            rows = ops._rotate.default(rows.div_(factors), False) if options.rotate else rows.div_(factors)
            scales = search_int4_scales(split_groups(rows, format.group_size))[..., 0].to(format.scale_dtype)
            levels = round_with_feedback(rows, scales, format.group_size, order, feedback)
            parts.append((pack_nibbles(levels + 8), scales, row_sums))
        values, scales, row_sums = (
            torch.cat(part).unflatten(0, weight.shape[:-1]) for part in zip(*parts, strict=True)
        )
        rounded = QuantizedWeight.from_parts(
            format,
            weight.shape[-1],
            values.to(weight.device),
            scales,
            input_flags=get_input_flags(options),
            row_sums=row_sums,
            input_factors=factors,
        )
        noise = scales.double().square().mean(-1).reshape(-1, weight.shape[-2]).mean(0) * unit_noise / 12
        results.append(RoundingResult(rounded, noise, signal * weight.shape[-2] / row_sums.numel()))
    return results
