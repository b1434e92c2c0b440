"""The specified arithmetic in int64 and float64, independent of the package."""

import math

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
BYTES = [torch.int8, torch.uint8]


def _hard_sigmoid(x, a, b):
    return (a * x + b).clamp(0, 1)


def _softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


# name: (formula, default alpha, default beta)
FUNCTIONS = {
    "relu": (lambda x, a, b: torch.where(x > 0, x, a * x), 0, None),
    "elu": (lambda x, a, b: torch.where(x > 0, x, a * x.clamp(max=0).expm1()), 1, None),
    "swish": (lambda x, a, b: x * (a * x).sigmoid(), 1, None),
    "linear": (lambda x, a, b: a * x + b, 1, 0),
    "soft_relu": (lambda x, a, b: _softplus(a * x) / a, 1, None),
    "hardsigmoid": (_hard_sigmoid, 1 / 6, 0.5),
    "hardswish": (lambda x, a, b: x * _hard_sigmoid(x, a, b), 1 / 6, 0.5),
    "clip": (lambda x, a, b: x.clamp(a, b), -1.5, 2),
    "clip_v2": (lambda x, a, b: x.clamp(a, b), -1.5, 2),
    "exp": (lambda x, a, b: x.exp(), None, None),
    "log": (lambda x, a, b: x.log(), None, None),
    "tanh": (lambda x, a, b: x.tanh(), None, None),
    "square": (lambda x, a, b: x * x, None, None),
    "abs": (lambda x, a, b: x.abs(), None, None),
    "sqrt": (lambda x, a, b: x.sqrt(), None, None),
    "logistic": (lambda x, a, b: x.sigmoid(), None, None),
    "mish": (lambda x, a, b: x * _softplus(x).tanh(), None, None),
    "pow": (lambda x, a, b: a * x**b, 1, 1),
    "gelu_erf": (lambda x, a, b: x * torch.erfc(-x / math.sqrt(2)) / 2, None, None),
    "gelu_tanh": (lambda x, a, b: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid(), None, None),
    "round": (lambda x, a, b: x.round(), None, None),
}


def apply_function(name, x, alpha=None, beta=None):
    if name == "none":
        return x
    formula, default_alpha, default_beta = FUNCTIONS[name]
    return formula(x, default_alpha if alpha is None else alpha, default_beta if beta is None else beta)


def get_error_bound(exact):
    """The bound that docs/numerics.md gives for every function."""
    return 5e-7 * exact.abs().clamp(min=1)


def round_to_dtype(y, dtype, scale=1.0, zero_point=0):
    if dtype.is_floating_point:
        return y.to(dtype).double()
    limits = torch.iinfo(dtype)
    return ((y / scale).round() + zero_point).clamp(limits.min, limits.max)


def _to_float64(value, shape):
    value = torch.as_tensor(0 if value is None else value, dtype=torch.float64).cpu()
    return value.reshape(() if value.numel() == 1 else shape)


def assert_linear(
    result, x, w, w_scale, bias=None, *, x_scale, x_zero_point=None, w_zero_point=None, other=None, other_scale=1.0,
    other_zero_point=0, post_op="none", alpha=None, beta=None, out_dtype, out_scale=1.0, out_zero_point=0,
):  # fmt: skip
    row_shape, channel_count = (*x.shape[:-1], 1), len(w)
    product = (x.long() - _to_float64(x_zero_point, row_shape).long()) @ (
        w.long() - _to_float64(w_zero_point, (channel_count, 1)).long()
    ).T
    terms = [
        product * _to_float64(x_scale, row_shape) * _to_float64(w_scale, channel_count),
        _to_float64(bias, channel_count),
    ]
    if other is not None:
        terms.append(other_scale * (other.double() - other_zero_point))
    y, tolerance = sum(terms), 1e-6 * sum(term.abs() for term in terms)
    # Includes 0 if the interval does: there the domain of log and sqrt ends, and abs and square have their minimum.
    arguments = y - tolerance, y, y + tolerance, torch.where(y.abs() <= tolerance, 0, y)
    candidates = torch.stack([apply_function(post_op, argument, alpha, beta) for argument in arguments])
    is_nan = candidates.isnan()
    low, high = candidates.masked_fill(is_nan, torch.inf).amin(0), candidates.masked_fill(is_nan, -torch.inf).amax(0)
    if post_op != "none":
        low, high = (torch.where(v.isfinite(), v + sign * get_error_bound(v), v) for v, sign in [(low, -1), (high, 1)])
    assert (result.dtype, result.shape) == (out_dtype, y.shape)
    low, high = (round_to_dtype(v, out_dtype, out_scale, out_zero_point) for v in (low, high))
    actual = result.cpu().double()
    # An integer output encodes NaN as its lowest value.
    encodes_nan = actual.isnan() if out_dtype.is_floating_point else actual == torch.iinfo(out_dtype).min
    is_in_range = ~is_nan.all(0) & (low <= actual) & (actual <= high)
    mismatch = ~(is_in_range | (is_nan.any(0) & encodes_nan))
    assert not mismatch.any(), f"{actual[mismatch][:4]} not within {low[mismatch][:4]} to {high[mismatch][:4]}"


def make_rotation_matrix(in_features):
    """The documented rotation, entry by entry."""
    matrix = torch.eye(in_features, dtype=torch.float64)
    block = [[(-1) ** ((i & j).bit_count() + (0x6A09E667F3BCC908 >> i & 1)) / 8 for j in range(64)] for i in range(64)]
    for k in range(0, in_features - 63, 64):
        matrix[k : k + 64, k : k + 64] = torch.tensor(block)
    return matrix


def compute_relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    error = float((actual - expected).norm() / expected.norm())
    assert not math.isnan(error), "the relative error is NaN: a tensor is not finite, or both are zero"
    return error


def is_bitwise_equal(a, b):
    as_bytes = [t.cpu().contiguous().view(-1).view(torch.uint8) for t in (a, b)]
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*as_bytes)
