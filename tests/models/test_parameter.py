"""A quantized weight behaves as a frozen float parameter does."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
import torch.nn.functional as F
from hypothesis import given
from support import tiny_models
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tensors import seeded_draws
from torch import nn
from transformers.pytorch_utils import Conv1D

from torch_qlinear_xpu import QLinear, quantize_model
from torch_qlinear_xpu.weight import QuantizedWeight


@pytest.fixture
def pair():
    layer = nn.Linear(200, 24).requires_grad_(False)
    return layer, QLinear.from_float(layer)


def test_weight_is_a_frozen_parameter(pair, device):
    layer = pair[1].to(device).requires_grad_()
    assert isinstance(layer, nn.Linear) and isinstance(layer.weight, nn.Parameter)
    assert dict(layer.named_parameters()) == {"weight": layer.weight, "bias": layer.bias}
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((24, 200), torch.float32, device)
    assert not layer.weight.requires_grad and layer.bias.requires_grad


@pytest.mark.parametrize("build", tiny_models.ALL)
def test_parameter_names_and_count_are_unchanged(build):
    model = build()
    names, count, byte_count = (
        dict(model.named_parameters()).keys(),
        model.num_parameters(),
        model.get_memory_footprint(),
    )
    quantize_model(model)
    assert dict(model.named_parameters()).keys() == names and model.num_parameters() == count
    assert model.dtype == torch.float32 and model.get_memory_footprint() < byte_count


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_products_with_the_weight_run_the_kernel(pair, mode, monkeypatch):
    layer, x = pair[1], torch.randn(2, 3, 200)
    monkeypatch.setattr(QuantizedWeight, "dequantize", None)
    with mode():
        assert is_bitwise_equal(F.linear(x, layer.weight, layer.bias), layer(x))
        assert compute_relative_error(x @ layer.weight.T + layer.bias, layer(x)) < 1e-6


READS = [
    lambda w: w + 0,
    lambda w: w[3],
    lambda w: w[-1, 5:],
    lambda w: w[2:9:2],
    lambda w: w[-5:],
    lambda w: w.T[3:],
    lambda w: w[torch.tensor([4, -1, 4])],
    lambda w: w.index_select(0, torch.tensor([7, 2])),
    lambda w: w.reshape(-1).chunk(3)[1],
    lambda w: w.T.reshape(-1),
    lambda w: torch.stack(list(w)),
    lambda w: w.data.double(),
    lambda w: w.contiguous(),
    lambda w: torch.tensor(w.detach().numpy()),
    lambda w: torch.tensor(w.tolist()),
    lambda w: w[None].expand(2, -1, -1)[1],
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_reads_give_the_dequantized_weight(read, is_transposed):
    layer = QLinear.from_float(Conv1D(24, 70) if is_transposed else nn.Linear(70, 24))
    expected = layer.dequantize().T.contiguous() if is_transposed else layer.dequantize()
    assert is_bitwise_equal(read(layer.weight).clone(), read(expected))


def add_in_place(layer):
    layer.weight.data += 0.1


WRITES = [
    lambda layer: layer.weight.data.mul_(2),
    lambda layer: layer.weight[0].fill_(0.1),
    lambda layer: layer.weight.T[3:5].zero_(),
    lambda layer: layer.weight.view(-1).chunk(2)[1].zero_(),
    lambda layer: layer.weight.__setitem__(torch.tensor([1, 5]), 0.1),
    lambda layer: layer.weight.copy_(torch.linspace(-1, 1, 200)),
    lambda layer: torch.add(torch.eye(24, 200), 1, out=layer.weight),
    lambda layer: setattr(layer.weight, "data", torch.arange(4800.0).view(24, 200).sin()),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.arange(4800.0).view(24, 200).sin())),
    lambda layer: layer.load_state_dict({"weight": torch.eye(24, 200), "bias": torch.ones(24)}),
    add_in_place,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_writes_apply_as_in_float(pair, write, mode):
    x = torch.randn(9, 200)
    with mode():
        for layer in pair:
            write(layer)
        assert compute_relative_error(pair[1](x), pair[0](x)) < 0.02
    assert pair[1].weight.nbytes < 2 * 24 * 200


def test_writing_one_row_keeps_the_integers_of_the_others(pair):
    before = copy.deepcopy(pair[1].state_dict())
    pair[1].weight[3] = pair[0].weight[4]
    after, others = pair[1].state_dict(), torch.arange(24) != 3
    assert all(torch.equal(after[key][others], before[key][others]) for key in ("weight_int8", "weight_scale"))


@pytest.mark.parametrize("write", [lambda w: w[2].fill_(torch.nan), lambda w: w.t_(), lambda w: w.copy_(torch.ones(3))])
def test_invalid_write_changes_nothing(pair, write):
    before = pair[1].dequantize()
    with pytest.raises((ValueError, RuntimeError), match="NaN|layout|must match"):
        write(pair[1].weight)
    assert torch.equal(pair[1].dequantize(), before)


def test_invalid_bias_leaves_the_weight_unchanged(pair):
    before = pair[1].dequantize()
    with pytest.raises(RuntimeError, match=r"bias has shape \[3\]"):
        pair[1].load_state_dict(QLinear(200, 24).state_dict() | {"bias": torch.ones(3)})
    assert torch.equal(pair[1].dequantize(), before)


def make_model(is_equalized, **options):
    model = nn.Sequential(nn.Linear(70, 20), nn.Linear(20, 5))
    model[0].weight.data[:, 3] /= 1e4 if is_equalized else 1
    return quantize_model(model, **options)


@given(seeded_draws())
def test_copying_into_state_dict_values_updates_the_model(draw):
    options = draw([{}, {"bits": 4}, {"group_size": 32}, {"activations": "float"}])
    source, target = (make_model(draw([False, True]), rotate=draw([False, True]), **options) for _ in range(2))
    x, saved = torch.randn(3, 70), source.state_dict()
    for name, tensor in target.state_dict().items():
        tensor.copy_(saved[name])
    assert is_bitwise_equal(target(x), source(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_in_place(tmp_path):
    source, target, x = make_model(True), make_model(False), torch.randn(3, 70)
    torch.distributed.checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
    torch.distributed.checkpoint.load(target.state_dict(), checkpoint_id=tmp_path)
    assert is_bitwise_equal(target(x), source(x))


def test_saved_state_dict_holds_plain_tensors(pair):
    file = io.BytesIO()
    torch.save(pair[1].state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert {type(tensor) for tensor in loaded.values()} == {torch.Tensor}
    assert all(torch.equal(loaded[name], tensor) for name, tensor in pair[1].state_dict().items())


def test_packed_memory_is_never_saved_as_floats(pair):
    with pytest.raises(ValueError, match="non contiguous"):
        safetensors.torch.save(dict(pair[1].named_parameters()))


def test_state_crosses_inference_mode():
    with torch.inference_mode():
        model = make_model(False).bfloat16().float()
    source, x = make_model(True), torch.randn(3, 70, requires_grad=True)
    with torch.inference_mode():
        model.load_state_dict(make_model(False).state_dict())
        model = copy.deepcopy(model)
    model.load_state_dict(source.state_dict())
    assert is_bitwise_equal(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, source)))


def test_functional_call_substitutes_a_float_weight(pair):
    x, weight = torch.randn(3, 200), torch.randn(24, 200)
    assert torch.equal(torch.func.functional_call(pair[1], {"weight": weight}, x), F.linear(x, weight, pair[1].bias))
