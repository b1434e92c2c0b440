import copy
import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.graphs import FunctionModule, GraphRecorder, convert_with_pt2e, count_calls, make_quantizer
from support.oracle import compute_relative_error, is_bitwise_equal
from torch import nn
from torchao.quantization.pt2e.observer import MinMaxObserver
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer

from torch_qlinear_xpu import lower, report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(64, 96), nn.Linear(96, 64, bias=False), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(F.relu(self.down(F.gelu(self.up(x))) + x))


def make_converted(name, shape=(2, 7, 64)):
    x = torch.randn(shape)
    return convert_with_pt2e(Block().eval(), (x,), make_quantizer(name) if isinstance(name, str) else name), x


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("static", (64,)),
        ("static", (2, 3, 2, 64)),
        ("dynamic", (64,)),
        ("dynamic", (2, 5, 64)),
        ("xpu", (5, 64)),
        ("narrowed", (5, 64)),
    ],
)
@pytest.mark.parametrize("through_backend", [False, True])
def test_lowers_every_layer(name, shape, through_backend):
    module, x = make_converted(name, shape)
    expected = module(3 * x)  # beyond the calibrated range
    recorder = GraphRecorder(module)
    actual = recorder.run(3 * x) if through_backend else lower(module)(3 * x)
    call_counts = recorder.call_counts if through_backend else count_calls(module)
    assert compute_relative_error(actual, expected) < 1e-5
    assert call_counts["qx.linear"] == 3 and not call_counts.keys() & {"linear", "gelu", "dequantize_per_channel"}
    assert call_counts["quantize_per_tensor"] == (3 if name == "narrowed" else 0)


def test_requantization_is_fused():
    module = lower(make_converted("static")[0])
    outputs = [node.meta["val"].dtype for node in module.graph.nodes if "qlinear_xpu" in str(node.target)]
    assert outputs == [torch.uint8, torch.uint8, torch.float32]


@pytest.mark.parametrize("scheme", [torch.per_tensor_symmetric, torch.per_tensor_affine])
@pytest.mark.parametrize("through_backend", [False, True])
def test_per_tensor_weights(scheme, through_backend, monkeypatch):
    quantizer = make_quantizer("static")
    weight = dataclasses.replace(
        quantizer.global_config.weight, qscheme=scheme, ch_axis=None, observer_or_fake_quant_ctr=MinMaxObserver
    )
    quantizer.global_config = dataclasses.replace(quantizer.global_config, weight=weight)
    monkeypatch.setattr(x86_inductor_quantizer, "get_weight_qspec", lambda config: config.weight)
    module, x = make_converted(quantizer)
    expected, recorder = module(x), GraphRecorder(module)
    assert count_calls(module)["dequantize_per_channel"] == 0
    assert compute_relative_error(recorder.run(x) if through_backend else lower(module)(x), expected) < 1e-5
    assert (recorder.call_counts if through_backend else count_calls(module))["qx.linear"] == 3


def test_bfloat16_autocast():
    module, x = make_converted("static")
    expected, recorder = module(x), GraphRecorder(module)
    with torch.autocast("cpu"):
        actual = recorder.run(x)
    assert (
        actual.dtype == torch.bfloat16
        and recorder.call_counts["qx.linear"] == 3
        and compute_relative_error(actual, expected) < 0.01
    )


def test_lower_keeps_one_copy_of_each_weight_and_moves_between_devices(device):
    module, x = make_converted("xpu")
    expected = module(x)
    lower(module)
    assert [buffer.dim() for buffer in module.buffers() if buffer.dtype == torch.int8] == [3, 3, 3]
    assert is_bitwise_equal(copy.deepcopy(module)(x), module(x))
    assert compute_relative_error(module.to(device)(x.to(device)), expected) < 1e-5


def test_report_lists_lowered_layers_and_reasons():
    x = torch.randn(3, 64)
    partial_quantizer = make_quantizer("static").set_module_name_qconfig("down", None)
    layers = report(lower(convert_with_pt2e(Block().eval(), (x,), partial_quantizer))).layers
    assert [layer.reason for layer in layers] == [None, "its weight is not quantized to int8", None]
    assert layers[0].scheme == "W8A8 per-tensor gelu_erf"


def get_weight(module):
    return next(buffer for buffer in module.buffers() if buffer.dtype == torch.int8)


def test_backend_packs_weights_once():
    module, x = make_converted("static")
    recorder = GraphRecorder(module)
    recorder.run(x)
    with torch.profiler.profile() as profile:
        recorder.run(x)
    assert [event.name for event in profile.events() if "qlinear_xpu" in event.name] == ["qlinear_xpu::linear"] * 3


def replace_buffers(module, dtype):
    module.load_state_dict({k: v // 2 + 1 if v.dtype == dtype else v for k, v in module.state_dict().items()})


WRITES = {
    "load_state_dict": lambda module: replace_buffers(module, torch.int8),
    "data": lambda module: get_weight(module).data.neg_(),
    "data_view": lambda module: get_weight(module).data[:40].zero_(),
    "data_assignment": lambda module: setattr(get_weight(module), "data", get_weight(module).flip(0)),
    "storage": lambda module: get_weight(module).untyped_storage().fill_(3),
    "numpy": lambda module: get_weight(module).numpy()[:20].fill(-50),
    "zero_points": lambda module: replace_buffers(module, torch.int64),
}


@pytest.mark.parametrize("is_inference", [False, True])
def test_backend_sees_every_write(is_inference):
    module, x = make_converted("static")
    with torch.inference_mode(is_inference), torch.no_grad():
        module = copy.deepcopy(module)
        recorder = GraphRecorder(module)
        for name, write in WRITES.items():
            before = recorder.run(x)
            write(module)
            after = recorder.run(x)
            assert compute_relative_error(after, module(x)) < 1e-5 < compute_relative_error(after, before), name


def test_backend_sees_a_write_through_an_earlier_array():
    module, x = make_converted("static")
    array, recorder = get_weight(module).numpy(), GraphRecorder(module)
    before = recorder.run(x)
    array *= -1
    assert compute_relative_error(recorder.run(x), module(x)) < 1e-5 < compute_relative_error(module(x), before)


def test_backend_sees_a_write_inside_the_graph():
    module, x = make_converted("static")
    reference, weight = copy.deepcopy(module), get_weight(module)
    get_weight(reference).neg_()
    recorder = GraphRecorder(lambda x: module(x + 0 * weight.neg_()[0, 0]))
    assert compute_relative_error(recorder.run(x), reference(x)) < 1e-5 and recorder.call_counts["qx.linear"] == 2


@pytest.mark.parametrize(
    ("name", "last", "dynamic"), [("static", nn.Softmax(-1), None), ("dynamic", nn.Linear(24, 8), True)], ids=str
)
def test_through_inductor(name, last, dynamic):
    x = torch.randn(5, 64)
    model, rows = nn.Sequential(nn.Linear(64, 24), last).eval(), ({0: torch.export.Dim.DYNAMIC},)
    module = convert_with_pt2e(model, (x,), make_quantizer(name), dynamic_shapes=rows)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="qlinear_xpu", fullgraph=True, dynamic=dynamic)
    for batch in (x, x[:3] if dynamic else -x):
        assert compute_relative_error(compiled(batch), module(batch)) < 1e-5
        get_weight(module).data.neg_()
    with torch.profiler.profile() as profile:
        compiled(x)
    assert sum(event.name == "qlinear_xpu::linear" for event in profile.events()) == 1 + bool(dynamic)


@pytest.mark.parametrize("through_backend", [False, True])
@torch.enable_grad()
def test_gradient_through_a_quantization_raises(through_backend):
    module, x = make_converted("static")
    recorder = GraphRecorder(module)
    y = (recorder.run if through_backend else lower(module))(x.requires_grad_())
    assert (recorder.call_counts if through_backend else count_calls(module))["qx.linear"] == 3
    with pytest.raises(RuntimeError, match="PT2E graph has no gradient"):
        y.sum().backward()


def test_tangent_through_a_quantization_raises():
    module, x = make_converted("static")
    with pytest.raises(RuntimeError, match="PT2E graph has no gradient"):
        torch.func.jvp(lower(module), (x,), (x,))


@torch.enable_grad()
def test_head_trains_on_a_frozen_graph():
    module, x = make_converted("static")
    model = nn.Sequential(module.requires_grad_(False), nn.Linear(10, 3))
    recorder = GraphRecorder(model)
    actual, expected = (torch.autograd.grad(f(x).sum(), model[1].weight)[0] for f in (recorder.run, model))
    assert compute_relative_error(actual, expected) < 1e-5 and recorder.call_counts["qx.linear"] == 3


def test_lossy_cast_of_an_operand_is_kept():
    decomposed, weight = torch.ops.quantized_decomposed, torch.randint(-127, 128, (8, 64), dtype=torch.int8)

    def run(q):
        x = decomposed.dequantize_per_tensor(q, 0.1, 0, -128, 127, torch.int8).to(torch.float8_e5m2).float()
        return F.linear(x, decomposed.dequantize_per_tensor(weight, 0.1, 0, -128, 127, torch.int8))

    assert is_bitwise_equal(GraphRecorder(run).run(-weight), run(-weight))


def test_lowered_module_loads_the_state_of_version_1():
    directory = Path(__file__).parents[1] / "compatibility" / "version_1"
    state = torch.load(directory / "pt2e_state_dict.pt")
    model = nn.Sequential(nn.Linear(70, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    module = convert_with_pt2e(model, (torch.randn(2, 3, 70),), make_quantizer("static"))
    lower(module).load_state_dict(state)
    assert module.state_dict().keys() == state.keys()
    assert all(torch.equal(tensor, state[key]) for key, tensor in module.state_dict().items())


def test_lowered_module_exports_and_lowers_again():
    module, x = make_converted("static")
    expected = lower(module)(x)
    with torch.enable_grad():
        program = torch.export.export(module, (x,))
    assert is_bitwise_equal(program.module()(x), expected)
    assert is_bitwise_equal(torch.export.export(module, (x,), strict=True).module()(x), expected)
    assert is_bitwise_equal(lower(module)(x), expected) and count_calls(module)["forbid_partial_derivative"] == 1


def test_shared_weight_after_an_in_place_operation():
    model = FunctionModule(lambda layer, x: layer(layer(x.cos().mul_(2)).relu()), nn.Linear(64, 64))
    module = convert_with_pt2e(model.eval(), (x := torch.randn(3, 64),), make_quantizer("static"))
    recorder = GraphRecorder(module)
    assert compute_relative_error(recorder.run(x), module(x)) < 1e-5 and recorder.call_counts["qx.linear"] == 2
