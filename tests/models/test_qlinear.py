import copy
import io
import pickle

import pytest
import torch
from support.oracle import compute_relative_error, is_bitwise_equal
from torch import nn

from torch_qlinear_xpu import QLinear


@pytest.fixture
def pair():
    layer = nn.Linear(200, 24).requires_grad_(False)
    return layer, QLinear.from_float(layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(200,), (1, 200), (2, 3, 200)])
def test_is_close_to_the_float_layer(pair, device, dtype, shape):
    x = torch.randn(shape)
    y = QLinear.from_float(copy.deepcopy(pair[0]).to(dtype)).to(device)(x.to(device, dtype))
    assert (y.dtype, y.device.type) == (dtype, device) and compute_relative_error(y, pair[0](x)) < 0.015


def test_rotation_reduces_outlier_error(pair):
    x = torch.randn(50, 200)
    x[:, 5] = 300
    pair[0].weight[:, 5] /= 10
    plain, rotated = (
        compute_relative_error(QLinear.from_float(pair[0], rotate=r)(x), pair[0](x)) for r in (False, True)
    )
    assert rotated < plain / 4


def save_and_load(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "make_copy", [copy.deepcopy, save_and_load, lambda q: pickle.loads(pickle.dumps(q)), nn.Module.share_memory]
)
def test_copies_give_the_same_bits(pair, make_copy):
    x = torch.randn(3, 200)
    assert is_bitwise_equal(pair[1](x), make_copy(pair[1])(x))


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16, nn.Module.double, lambda m: m.type(torch.half)])
def test_cast_keeps_scales_in_float32(cast):
    layer = nn.Linear(64, 8, bias=False)
    layer.weight.data *= 1e-4
    quantized, x = QLinear.from_float(layer), torch.randn(3, 64)
    before, dtype = quantized(x), cast(layer).weight.dtype
    assert cast(quantized).weight.dtype == quantized(x.to(dtype)).dtype == dtype
    assert is_bitwise_equal(quantized.float()(x), before)


def test_moves_between_devices(pair, device):
    x, quantized = torch.randn(3, 200), pair[1]
    before, state = quantized(x), copy.deepcopy(quantized.state_dict())
    assert all(is_bitwise_equal(state[name], tensor) for name, tensor in quantized.to(device).state_dict().items())
    assert is_bitwise_equal(quantized.cpu()(x), before)
    assert quantized.to("meta")(x.to("meta")).shape == (3, 24)
    quantized.to_empty(device="cpu").load_state_dict(state)
    assert is_bitwise_equal(quantized(x), before)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_is_plain_and_restores_a_fresh_layer(pair, assign):
    state, x = pair[1].state_dict(), torch.randn(3, 200)
    assert (state["weight_int8"].dtype, state["weight_int8"].shape) == (torch.int8, (24, 200))
    fresh = QLinear(200, 24, device="meta" if assign else "cpu")
    fresh.load_state_dict(state, assign=assign)
    assert is_bitwise_equal(fresh(x), pair[1](x))


def test_a_wrong_state_dict_is_refused(pair):
    with pytest.raises(RuntimeError, match=r"weight_int8 is torch.int8 \[24, 200\]; accepted: torch.int8 \[24, 100\]"):
        QLinear(100, 24).load_state_dict(pair[1].state_dict())
    with pytest.raises(RuntimeError, match='Missing key.*"weight_int8"'):
        pair[1].load_state_dict({"bias": pair[0].bias})


def test_gradients_match_the_float_layer(pair):
    x, incoming = torch.randn(2, 3, 200, requires_grad=True), torch.randn(2, 3, 24)
    expected, actual = (torch.autograd.grad(m.requires_grad_()(x), [x, m.bias], incoming) for m in pair)
    assert all(compute_relative_error(*both) < 0.01 for both in zip(actual, expected, strict=True))


def test_autocast_gives_the_dtype_that_nn_linear_gives(pair):
    x = torch.randn(3, 200)
    with torch.autocast("cpu"):
        expected, actual = (layer(x) for layer in pair)
    assert actual.dtype == expected.dtype and is_bitwise_equal(actual, pair[1](x).bfloat16())
