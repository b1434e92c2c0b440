"""The elementwise functions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.native import call_with_concrete_sizes, info
from .conversions import Number, dequantize, quantize

type Formula = Callable[[Tensor, float, float], Tensor]

FROM_OUTPUT_SUFFIX = "_use_dst_for_bwd"


def _apply_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x · gate, which is 0 where `gate` is 0, even for an infinite x."""
    return torch.where(gate == 0, 0, x * gate)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def _mish_gate(x: Tensor) -> Tensor:
    return F.softplus(x).tanh()


def _logistic_derivative(x: Tensor) -> Tensor:
    return x.sigmoid() * (-x).sigmoid()


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x * 0.5**0.5) / 2


def _gelu_derivative(x: Tensor, approximate: str) -> Tensor:
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x.clamp(-20, 20), approximate=approximate)


def _hard_swish_derivative(x: Tensor, alpha: float, beta: float) -> Tensor:
    gate = alpha * x + beta
    return torch.where(gate <= 0, 0, torch.where(gate >= 1, 1, gate + alpha * x))


_TANH_GELU = 2 * (2 / torch.pi) ** 0.5

# name: (f, f')
_FORMULAS: dict[str, tuple[Formula, Formula]] = {
    "none": (lambda x, a, b: x, lambda x, a, b: torch.ones_like(x)),
    "relu": (lambda x, a, b: F.leaky_relu(x, a) if a else x.relu(), lambda x, a, b: torch.where(x > 0, 1.0, a)),
    "elu": (
        lambda x, a, b: torch.where(x > 0, x, a * x.expm1()),
        lambda x, a, b: torch.where(x > 0, 1, a * x.clamp(max=0).exp()),
    ),
    "swish": (
        lambda x, a, b: _apply_gate(x, (a * x).sigmoid()),
        lambda x, a, b: (a * x).sigmoid() + _apply_gate(a * x, _logistic_derivative(a * x)),
    ),
    "linear": (lambda x, a, b: a * x + b, lambda x, a, b: torch.full_like(x, a)),
    "soft_relu": (
        lambda x, a, b: torch.where(a * x < 0, 0, x) + (-(a * x).abs()).exp().log1p() / a,
        lambda x, a, b: (a * x).sigmoid(),
    ),
    "hardsigmoid": (_hard_sigmoid, lambda x, a, b: a * ((_hard_sigmoid(x, a, b) - 0.5).abs() < 0.5)),
    "hardswish": (lambda x, a, b: _apply_gate(x, _hard_sigmoid(x, a, b)), _hard_swish_derivative),
    "clip": (lambda x, a, b: x.clamp(a, b), lambda x, a, b: (a < x) & (x <= b)),
    "clip_v2": (lambda x, a, b: x.clamp(a, b), lambda x, a, b: (a < x) & (x < b)),
    "exp": (lambda x, a, b: x.exp(), lambda x, a, b: x.exp()),
    "log": (lambda x, a, b: x.log(), lambda x, a, b: 1 / x),
    "tanh": (lambda x, a, b: x.tanh(), lambda x, a, b: 4 * _logistic_derivative(2 * x)),
    "square": (lambda x, a, b: x * x, lambda x, a, b: 2 * x),
    "abs": (lambda x, a, b: x.abs(), lambda x, a, b: x.sign()),
    "sqrt": (lambda x, a, b: x.sqrt(), lambda x, a, b: 0.5 / x.sqrt()),
    "logistic": (lambda x, a, b: x.sigmoid(), lambda x, a, b: _logistic_derivative(x)),
    "mish": (
        lambda x, a, b: _apply_gate(x, _mish_gate(x)),
        lambda x, a, b: _mish_gate(x) + _apply_gate(x, 4 * _logistic_derivative(2 * F.softplus(x)) * x.sigmoid()),
    ),
    "pow": (lambda x, a, b: a * x**b, lambda x, a, b: a * b * x ** (b - 1 if b else 0)),
    "gelu_erf": (lambda x, a, b: _apply_gate(x, _normal_cdf(x)), lambda x, a, b: _gelu_derivative(x, "none")),
    "gelu_tanh": (
        lambda x, a, b: _apply_gate(x, (_TANH_GELU * (x + 0.044715 * x**3)).sigmoid()),
        lambda x, a, b: _gelu_derivative(x, "tanh"),
    ),
    "round": (lambda x, a, b: x.round(), lambda x, a, b: torch.zeros_like(x)),
}

# f' in terms of y = f(x). relu's has the same formula in x and y.
_DERIVATIVES_FROM_OUTPUT: dict[str, Formula] = {
    "relu": _FORMULAS["relu"][1],
    "tanh": lambda y, a, b: (1 - y) * (1 + y),
    "elu": lambda y, a, b: torch.where(y > 0, 1, y + a),
    "sqrt": lambda y, a, b: 0.5 / y,
    "logistic": lambda y, a, b: y * (1 - y),
    "exp": lambda y, a, b: y,
}


def eltwise(x: Tensor, name: str | None, alpha: float | None, beta: float | None, scale: float = 1.0) -> Tensor:
    name, a, b = call_with_concrete_sizes(info.resolve_function, name or "none", alpha, beta)
    return scale * _FORMULAS[name][0](x.float(), a, b)


def eltwise_backward(
    gradient: Tensor, saved: Tensor, name: str, alpha: float | None, beta: float | None, scale: float
) -> Tensor:
    base_name, a, b = call_with_concrete_sizes(info.resolve_function, name, alpha, beta)
    if not name.endswith(FROM_OUTPUT_SUFFIX):
        derivative = _FORMULAS[base_name][1](saved.float(), a, b)
    elif base_name == "clip_v2":
        low, high = (torch.tensor([a, b]) * scale).to(saved.dtype).sort().values.tolist()
        derivative = (low < saved) & (saved < high)
    else:
        derivative = _DERIVATIVES_FROM_OUTPUT[base_name](saved.float() * (1 / scale), a, b)
    return gradient.float() * scale * derivative


def quantized_eltwise(
    x: Tensor,
    name: str,
    alpha: float | None,
    beta: float | None,
    scale: float,
    x_scale: Number,
    x_zero_point: Number,
    out_scale: Number,
    out_zero_point: Number,
) -> Tensor:
    y = eltwise(dequantize(x, torch.float32, x_scale, x_zero_point), name, alpha, beta, scale)
    return quantize(y, x.dtype, out_scale, out_zero_point)
