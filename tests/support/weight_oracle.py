"""Random weights of every format, and the operators on them in float64. It shares no code with the package."""

import itertools
from dataclasses import dataclass

import torch

from .oracle import FLOATS, make_rotation_matrix

ops, info = torch.ops.qlinear_xpu, torch.ops.qlinear_xpu_info
ROTATE, FLOAT_ACTIVATIONS = 1, 2

# (value_type, is_grouped, zero_point_type)
ENCODINGS = [
    *itertools.product(["int8"], [False, True], ["none", "integer"]),
    *itertools.product(["int4"], [True], ["none", "integer", "offset"]),
    *itertools.product(["fp8_e4m3"], [False, True], ["none"]),
]
ENCODING_IDS = [f"{name}-{'groups' if is_grouped else 'channels'}-{zero}" for name, is_grouped, zero in ENCODINGS]


@dataclass
class Weight:
    value_type: str
    group_size: int
    zero_point_type: str
    values: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None
    dequantized: torch.Tensor  # float64

    def get_format(self, backend):
        name = backend.name if backend.name in ("xpu", "reference") else "cpu"
        return info.weight_format(name, self.value_type, self.group_size, self.zero_point_type, self.scales.dtype)

    def pack(self, backend):
        """The arguments (packed, format, out_features, in_features)."""
        code, (out_features, in_features) = self.get_format(backend), self.dequantized.shape[-2:]
        tensors = map(backend, (self.values, self.scales, self.zero_points))
        return ops.pack_weight(*tensors, code, in_features), code, out_features, in_features


def make_weight(shape, value_type, group_size, zero_point_type, scale_dtype=torch.float32, magnitude=0.01):
    """Values that cover their whole range, with scales of both signs, as GGUF has."""
    *rows, depth = shape
    group_of_column = torch.arange(depth) // (group_size or max(depth, 1))
    scale_shape = (*rows, -(-depth // group_size) if group_size else 1)
    signs = torch.randint(2, scale_shape) * 2 - 1
    scales = ((torch.rand(scale_shape).double() + 0.5) * signs * magnitude).to(scale_dtype)
    if value_type == "int4":
        nibbles = torch.randint(16, (*rows, depth + depth % 2))
        values, numbers = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8), nibbles[..., :depth].double()
    else:
        values = torch.randint(-128, 128, shape, dtype=torch.int8)
        if value_type == "fp8_e4m3":
            values = values.masked_fill(values & 127 == 127, 0).view(torch.float8_e4m3fn)
        numbers = values.double()
    zero_points, offsets = None, 0
    if zero_point_type == "integer":
        zero_points = torch.randint(*((0, 17) if value_type == "int4" else (-128, 128)), scale_shape, dtype=torch.int8)
        numbers = numbers - zero_points[..., group_of_column]
    elif zero_point_type == "offset":
        zero_points = (-scales * torch.rand(scale_shape) * 15).to(scale_dtype)
        offsets = zero_points.double()[..., group_of_column]
    elif value_type == "int4":
        numbers = numbers - 8
    dequantized = numbers * scales.double()[..., group_of_column] + offsets
    if not group_size:
        scales, zero_points = scales[..., 0], None if zero_points is None else zero_points[..., 0]
    return Weight(value_type, group_size, zero_point_type, values, scales, zero_points, dequantized)


def draw_weight(draw, shape, encoding=None):
    value_type, is_grouped, zero_point_type = encoding or draw(ENCODINGS)
    group_size, scale_dtype = (draw([32, 64, 128]), draw(FLOATS)) if is_grouped else (0, torch.float32)
    return make_weight(shape, value_type, group_size, zero_point_type, scale_dtype)


def _get_mean_weights(depth, factors):
    weights = torch.ones(depth).double() if factors is None else factors.double() ** 2
    return weights / weights.sum()


def get_equivalent_weight(dequantized, flags, row_sums=None, factors=None):
    """The float weight that the layer computes with when activations are not rounded."""
    depth = dequantized.shape[-1]
    weight = dequantized @ make_rotation_matrix(depth).T if flags & ROTATE else dequantized
    weight = weight if factors is None else weight * factors.double()
    if row_sums is None:
        return weight
    return weight + (row_sums.double() - weight.sum(-1))[..., None] * _get_mean_weights(depth, factors)


def compute_linear(x, dequantized, flags, bias=None, row_sums=None, factors=None):
    """The unrounded result, and the standard deviation that rounding activations to int8 per row would add to it."""
    x, depth = x.double(), x.shape[-1]
    exact = x @ get_equivalent_weight(dequantized, flags, row_sums, factors).T + (0 if bias is None else bias.double())
    if row_sums is not None:
        x = x - (x * _get_mean_weights(depth, factors)).sum(-1, keepdim=True)
    x = x if factors is None else x * factors.double()
    x = x @ make_rotation_matrix(depth) if flags & ROTATE else x
    step = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1, keepdim=True) / 127
    return exact, step / 12**0.5 * dequantized.norm(dim=-1)


def assert_within_rounding(actual, exact, deviation, flags):
    """Allows six standard deviations of activation rounding, and the rounding of float32 and of the result.

    Float activations are held to bfloat16's relative precision, which is finer by a factor of about 4 at the row's
    largest value, and by more elsewhere.
    """
    assert actual.shape == exact.shape
    if exact.numel():
        limits = torch.finfo(actual.dtype)
        rounding = limits.eps * exact.abs() + 1e-5 * exact.abs().amax(-1, keepdim=True) + limits.tiny * limits.eps * 64
        bound = 6 * deviation / (4 if flags & FLOAT_ACTIVATIONS else 1) + rounding
        error = (actual.cpu().double() - exact).abs()
        assert (error <= bound).all(), f"the error is up to {(error / bound).max():.2f} times the bound"
