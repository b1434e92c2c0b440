"""Seeded programs built from the fusable patterns and from variants that only resemble them, compared with eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.graphs import FunctionModule, GraphRecorder, count_calls
from torch import nn

import torch_qlinear_xpu as qx

WIDTH = 64


def make_rms_norm(cast=torch.float32, exponent=2, dim=-1, keepdim=True, root=torch.rsqrt, alpha=1, offset=0.0):
    def normalize(x, weight):
        variance = x.to(cast).float().pow(exponent).mean(dim, keepdim=keepdim)
        return (weight + offset) * (x * root(torch.add(variance, 0.5, alpha=alpha)))

    return normalize


def overwrite_during_norm(x, weight):
    factor = torch.rsqrt(x.square().mean(-1, True) + 1e-3)
    x.mul_(2)
    return weight * (x * factor)


NORMS = [
    lambda x, w: x,
    lambda x, w: F.layer_norm(x, x.shape[-1:], w, w),
    lambda x, w: F.layer_norm(input=x, normalized_shape=(WIDTH,), eps=0.5, bias=w),
    lambda x, w: torch.layer_norm(x, [WIDTH], None, None, 0.5),
    lambda x, w: F.layer_norm(x, x.shape[-2:]),
    lambda x, w: F.layer_norm(x, (WIDTH,)).to(torch.float8_e5m2).float(),
    lambda x, w: F.rms_norm(x, (WIDTH,)),
    lambda x, w: torch.rms_norm(x, (WIDTH,), weight=w, eps=0.5),
    lambda x, w: x * torch.rsqrt(input=torch.mean(input=x * x, dim=2, keepdim=True) + 0.5),
    lambda x, w: x * torch.rsqrt(torch.mean(x * x.flip(0).sign() * x.sign(), -1, True).abs() + 0.5),
    lambda x, w: x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5) * w,
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + w.abs()[0]) * w,
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5) * w[:1],
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5) * x.cos(),
    lambda x, w: (x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5)).to(torch.float8_e5m2).float() * w,
    lambda x, w: make_rms_norm()(x, w).to(torch.float8_e5m2).float(),
    lambda x, w: make_rms_norm()(x, w.to(torch.float8_e5m2).float()),
    lambda x, w: make_rms_norm(dim=-1, keepdim=False)(x[0, 0].expand(WIDTH, -1) * w[:, None], w)[:10].view(x.shape),
    make_rms_norm(), make_rms_norm(offset=1.0), make_rms_norm(cast=torch.float8_e5m2), make_rms_norm(exponent=4),
    make_rms_norm(dim=-2), make_rms_norm(dim=(-2, -1)), make_rms_norm(root=torch.sqrt), make_rms_norm(alpha=9),
    overwrite_during_norm,
]  # fmt: skip


def make_tanh_gelu(half=0.5, factor=(2 / math.pi) ** 0.5, exponent=3, gate=torch.tanh, wrap=lambda y: y):
    return lambda y: half * y * (1 + gate(factor * (wrap(y) + 0.044715 * y**exponent)))


def use_gate_twice(y):
    gate = torch.sigmoid(y)
    return y * gate + gate


ACTIVATIONS = [
    lambda y: y,
    lambda y: torch.relu(input=y),
    lambda y: y.relu_(),
    lambda y: F.leaky_relu(input=y, negative_slope=-2.0, inplace=True),
    lambda y: F.hardtanh(y, max_val=math.inf),
    lambda y: F.hardtanh_(y, -0.1, 0.2),
    lambda y: torch.ops.aten.gelu(y, approximate="tanh"),
    lambda y: F.silu(y.to(torch.float8_e5m2).float()),
    lambda y: F.silu(y.half()).float(),
    lambda y: y.tanh() + y,
    lambda y: torch.sigmoid(y, out=torch.empty_like(y)),
    lambda y: y * torch.sigmoid(-0.7 * y),
    lambda y: y * torch.sigmoid(y + 0.01),
    lambda y: y * torch.sigmoid(y * y),
    lambda y: y * y.sigmoid() * y.sigmoid(),
    lambda y: y * torch.sigmoid(torch.div(y, 0.5, rounding_mode="floor")),
    lambda y: torch.mul(other=y / 2, input=1 + torch.erf(y / math.sqrt(2))),
    lambda y: y / 2 * torch.add(torch.erf(y / math.sqrt(2)), 1, alpha=2),
    lambda y: y / 2 * (1 + torch.tanh(y / math.sqrt(2))),
    lambda y: y * torch.sigmoid((y + 1e7) + -1e7),
    make_tanh_gelu(), make_tanh_gelu(half=0.501), make_tanh_gelu(factor=0.8), make_tanh_gelu(exponent=2),
    make_tanh_gelu(gate=torch.erf), make_tanh_gelu(wrap=torch.abs), make_tanh_gelu(wrap=lambda y: y + 1e6 - 1e6),
    use_gate_twice,
]  # fmt: skip


def add_then_transpose_in_place(y, x):
    other = x.clone()
    total = y + other
    return total + other.transpose_(0, 2).sum()


ADDITIONS = [
    lambda y, x: y,
    lambda y, x: x + y,
    lambda y, x: y.add_(x),
    lambda y, x: x.add_(y),
    lambda y, x: torch.add(other=y, input=x[0]),
    lambda y, x: torch.add(y, x, alpha=-2),
    lambda y, x: torch.add(x, y, alpha=0.5),
    lambda y, x: y + y,
    lambda y, x: y + 1.5,
    lambda y, x: y + x.sum(),
    lambda y, x: y - x,
    lambda y, x: y + x.mT.contiguous().mT,
    lambda y, x: (y + x.double()).float(),
    lambda y, x: y + x.long(),
    add_then_transpose_in_place,
    lambda y, x: (y + x.expand(3, -1, -1, -1)).sum(0),
]

# Each runs between the nodes that a pass would fuse, and may write to what they read.
WRITES = [
    *[lambda x, w: None] * 6,
    lambda x, w: x.view(-1).neg_(),
    lambda x, w: x.__setitem__(0, 1.0),
    lambda x, w: torch.neg(x, out=x),
    lambda x, w: F.relu(x, True),
    lambda x, w: F.elu(x[1], inplace=True),
    lambda x, w: torch.ops.aten.mul_.Scalar(w, -1),
    lambda x, w: torch._foreach_neg_([x, w]),
    lambda x, w: F.batch_norm(torch.ones(3, WIDTH), x[0, 0], w.abs(), training=True, momentum=0.9),
    lambda x, w: F.embedding(torch.arange(4), x[1], max_norm=0.1),
]


def make_program(index):
    """Consecutive indices cover every variant. The combinations are random."""

    def choose(variants):
        cycle, position = divmod(index, len(variants))
        return random.Random(f"{len(variants)} {cycle}").sample(variants, len(variants))[position]

    normalize, activate, add, write = map(choose, (NORMS, ACTIVATIONS, ADDITIONS, WRITES))
    write_position, ending = (random.Random(f"{name} {index}").randrange(4) for name in ("write", "ending"))

    def run(first, second, third, x, weight):
        def run_write(position):
            if position == write_position:
                write(x, weight)

        normalized = normalize(x, weight)
        run_write(0)
        y = first(normalized)
        run_write(1)
        gate = activate(second(normalized))
        run_write(2)
        hidden = gate * y if ending < 3 else gate + y * y
        result = third(hidden)
        run_write(3)
        return activate(add(result, x)), (normalized, gate, x, x)[ending] * 1

    return run


def make_layers(index):
    # With float activations, a last-bit difference in a fused norm cannot change an int8 rounding.
    options = {"activations": "float", "bits": (8, 4)[index % 2]}
    return [qx.QLinear.from_float(nn.Linear(WIDTH, WIDTH), **options) for _ in range(3)]


def assert_matches_eager(function, eager_function):
    inputs = [3 * torch.randn(2, 5, WIDTH), torch.randn(WIDTH)]
    results = []
    for each_function in (function, eager_function):
        copies = [each.clone() for each in inputs]
        results.append([*each_function(*copies), *copies])
    for actual, expected in zip(*results, strict=True):
        # A saturated activation makes some results exactly zero in eager.
        assert (actual - expected).norm() < 1e-4 * expected.norm() + 1e-12
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())


@pytest.mark.parametrize("index", range(3 * len(ACTIVATIONS)))
@torch.no_grad()
def test_backend_matches_eager(index):
    module = FunctionModule(make_program(index), *make_layers(index))
    assert_matches_eager(GraphRecorder(module, dynamic=index % 4 == 0).run, module)


@pytest.mark.parametrize("index", range(len(ACTIVATIONS)))
@torch.no_grad()
def test_lower_matches_eager(index):
    module = FunctionModule(make_program(index), *make_layers(index))
    lowered = qx.lower(torch.export.export(module, (torch.randn(2, 5, WIDTH), torch.randn(WIDTH))).module())
    assert any(name.startswith("qx.") for name in count_calls(lowered))
    assert_matches_eager(lowered, module)
