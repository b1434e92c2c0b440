"""Inputs that are unlike a transformer's normalized activations keep their accuracy under default options."""

import copy

import pytest
import torch
from hypothesis import given
from support.oracle import compute_relative_error
from support.tensors import seeded_draws
from torch import nn

from torch_qlinear_xpu import QLinear, quantize_model, report

SIZES = [(8, 1), (8, 4), (64, 2), (64, 64), (70, 17), (300, 100), (1024, 48)]


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def compute_error(layer, x, convert=quantize_model, device="cpu", **options):
    expected = copy.deepcopy(layer).double()(x.double())
    return compute_relative_error(convert(copy.deepcopy(layer), **options).to(device)(x.to(device)), expected)


@pytest.mark.parametrize("convert", [quantize_model, QLinear.from_float])
@given(seeded_draws())
def test_features_of_different_scales(convert, draw):
    in_features, out_features = draw(SIZES)
    layer, scales = nn.Linear(in_features, out_features), torch.ones(in_features)
    scales[torch.randperm(in_features)[: draw([1, 2, in_features // 2])]] = draw([3e4, 1e-4, 300.0, 30.0, 10.0])
    if draw([False, True]):
        scales = 10 ** (6 * torch.rand(in_features) - 3)
    layer.weight /= scales
    assert compute_error(layer, torch.randn(100, in_features) * scales, convert) < 0.06


@pytest.mark.parametrize(("in_features", "out_features"), SIZES)
@pytest.mark.parametrize("offset", [100, -3000])
def test_shared_input_offset(device, in_features, out_features, offset):
    layer = nn.Linear(in_features, out_features)
    layer.bias -= offset * layer.weight.sum(1)
    assert compute_error(layer, torch.randn(100, in_features) + offset, QLinear.from_float, device) < 0.03


@pytest.mark.filterwarnings("ignore:no layer was quantized")
@pytest.mark.parametrize(("in_features", "out_features"), SIZES)
@pytest.mark.parametrize("spread", [0, 3, 100])
def test_offset_per_feature(in_features, out_features, spread):
    layer, offset = nn.Linear(in_features, out_features), 100 + spread * torch.randn(in_features)
    layer.bias -= layer.weight @ offset
    assert compute_error(layer, torch.randn(100, in_features) + offset) < 0.05


def test_large_layer_with_shared_offset_is_converted():
    layer = nn.Linear(256, 256)
    layer.bias -= 100 * layer.weight.sum(1)
    assert isinstance(quantize_model(layer), QLinear)


@pytest.mark.parametrize(("input_scale", "weight_scale"), [(1e37, 1), (1e-39, 1), (1e-39, 1e30), (1e36, 1e-30)])
def test_extreme_magnitudes(device, input_scale, weight_scale):
    layer = nn.Linear(200, 40, bias=False)
    layer.weight *= weight_scale
    assert compute_error(layer, torch.randn(9, 200) * input_scale, device=device) < 0.02


@given(seeded_draws())
def test_calibration_is_never_worse_on_other_data(draw):
    layer, x = nn.Linear(256, 64), torch.randn(200, 256) * draw([0.1, 1, 4])
    calibration = torch.randn(draw([1, 4, 32]), 256) * torch.randn(256).mul(draw([0, 1, 3])).exp()
    assert compute_error(layer, x, calibration=[calibration]) < 1.1 * compute_error(layer, x)


def test_calibration_reduces_the_error_of_an_outlier_channel():
    layer, x = nn.Linear(256, 64), torch.randn(100, 256)
    x[:, 0], x[:, 1], layer.weight[:, 0] = 200 * x[:, 0], 0, layer.weight[:, 0] / 40
    assert compute_error(layer, x, calibration=x) < compute_error(layer, x) / 3
    assert "per-row" in str(report(quantize_model(layer, calibration=x)))


def test_non_finite_calibration_names_the_batch_and_layer():
    with pytest.raises(ValueError, match="calibration batch 1 produced NaN or infinity in the input of layer '0'"):
        quantize_model(nn.Sequential(nn.Linear(8, 8)), calibration=[torch.ones(8), torch.full((8,), torch.inf)])
