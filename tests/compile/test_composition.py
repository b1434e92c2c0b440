"""Converted models under stock torch.compile, this package's backend, export and AOTInductor."""

import io
import subprocess
import sys

import pytest
import torch
from support import tiny_models
from support.graphs import GraphRecorder, count_calls
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tensors import make_integers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torch_qlinear_xpu as qx

DYNAMIC_ROWS = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def make_mlp():
    return qx.quantize_model(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)))


@pytest.mark.parametrize("compiler", ["inductor", "qlinear_xpu"])
@pytest.mark.parametrize("unbacked", [False, True])
def test_dynamic_rows(compiler, unbacked):
    model, counter = make_mlp(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for row_count in (4, 1, 7, 0, 300):
        x = torch.randn(row_count, 64)
        if unbacked:
            torch._dynamo.decorators.mark_unbacked(x, 0)
        assert is_bitwise_equal(compiled(x), model(x))
    assert counter.frame_count == (1 if unbacked else 3)  # Dynamo specializes 0 and 1
    assert is_bitwise_equal(compiled(x[:1, None]), model(x[:1, None]))


def test_a_language_model_through_the_backend():
    model = qx.quantize_model(tiny_models.llama())
    compiled = torch.compile(model, backend="qlinear_xpu", fullgraph=True, dynamic=True)
    for length in (9, 5):
        assert (
            compute_relative_error(compiled(tiny_models.tokens(length))[0], model(tiny_models.tokens(length))[0])
            < 0.005
        )


@pytest.mark.parametrize("compiler", ["inductor", "qlinear_xpu"])
def test_never_runs_on_stale_weights(compiler, tmp_path):
    model, x = make_mlp(), torch.randn(3, 64)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    compiled(x)
    model.load_state_dict((other := make_mlp()).state_dict())
    assert is_bitwise_equal(compiled(x), other(x))
    qx.save_model(other := make_mlp(), tmp_path / "other")
    qx.load_model(model, tmp_path / "other")
    assert is_bitwise_equal(compiled(x), other(x))
    assert compute_relative_error(compiled.bfloat16()(x.bfloat16()), other.bfloat16()(x.bfloat16())) < 0.01


def test_weight_of_another_kind_recompiles():
    layer, x = qx.QLinear.from_float(nn.Linear(64, 64)), torch.randn(3, 64)
    recorder, equalized = GraphRecorder(nn.Sequential(layer)), nn.Linear(64, 64)
    equalized.weight[:, 0] *= 1e-4
    for source, options in [(None, {}), (None, {"rotate": False}), (None, {"bits": 4}), (equalized, {})]:
        layer.load_state_dict(qx.QLinear.from_float(source or nn.Linear(64, 64), **options).state_dict())
        assert is_bitwise_equal(recorder.run(x), layer(x))


def test_compiled_code_reads_but_does_not_write_a_weight():
    weight, x = qx.QLinear.from_float(nn.Linear(64, 64)).weight, torch.randn(3, 64)

    def read(x):
        return x @ weight.T, x @ weight, weight.T, weight.t()[3], weight.T.reshape(-1), weight[torch.arange(3)]

    for actual, expected in zip(torch.compile(read, backend="aot_eager", fullgraph=True)(x), read(x), strict=True):
        assert compute_relative_error(actual, expected) < 1e-6
    with pytest.raises(RuntimeError, match="writes to a quantized weight"):
        torch.compile(lambda: weight.mul_(2), backend="aot_eager", fullgraph=True)()


class TiedModel(nn.Module):
    """An embedding, a 4-bit layer, a tied head, and code that reads a weight directly."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False)
        self.head.weight = self.embedding.weight
        qx.quantize_model(self)
        self.hidden = qx.QLinear.from_float(nn.Linear(64, 64), bits=4)

    def forward(self, tokens, offset):
        x = self.embedding(tokens).to(self.hidden.weight.dtype) + offset + self.hidden.weight[0]
        return self.head(self.hidden(x).relu()) + nn.functional.linear(x, self.hidden.weight).sum(-1, keepdim=True)


def assert_same_result_and_gradient(function, model):
    tokens, offset = torch.arange(9), torch.randn(64, requires_grad=True)
    with torch.enable_grad():
        actual, expected = function(tokens, offset), model(tokens, offset)
        gradients = [torch.autograd.grad(y.square().sum(), offset)[0] for y in (actual, expected)]
    assert compute_relative_error(actual, expected) < 1e-5 and compute_relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("compiler", ["inductor", "qlinear_xpu"])
def test_tied_weights_and_gradients_through_inductor(compiler):
    model = TiedModel()
    assert type(model.embedding) is not nn.Embedding
    assert_same_result_and_gradient(torch.compile(model, backend=compiler, fullgraph=True), model)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_lowers(strict):
    model, file, inputs = TiedModel(), io.BytesIO(), (torch.arange(4), torch.zeros(64))
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=(*DYNAMIC_ROWS, None), strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert not program.constants  # which would be second copies of the weights
    loaded = program.module()
    assert_same_result_and_gradient(loaded, model)
    assert_same_result_and_gradient(qx.lower(loaded), model)
    assert "relu" not in count_calls(loaded)
    schemes = {layer.name: layer.scheme for layer in qx.report(loaded).layers}
    assert schemes["hidden"].startswith("W4A8") and schemes["hidden"].endswith("relu")


class MixedModel(nn.Module):
    """A converted block, and both kinds of oneDNN-compatible call."""

    def __init__(self):
        super().__init__()
        self.block = qx.quantize_model(nn.TransformerEncoderLayer(64, 2, 96, norm_first=True).eval())
        self.packed, self.scale = (
            nn.Buffer(qx.prepack(make_integers((64, 64), torch.int8))),
            nn.Buffer(torch.rand(64) / 99),
        )

    def forward(self, x):
        y = self.block(x)
        layer = (qx.quantize(x, 0.1, 3, torch.int8), 0.1, 3, self.packed, self.scale, None)
        op, output = torch.ops.qlinear_xpu.qlinear_pointwise, (None, 1.0, 0, torch.float32)
        op.binary(*layer, y, *output, 1.0, 0, "sum", 0.5, "leaky_relu", [0.1], "")
        return y + op(*layer, *output, "hardtanh", [-1.0, 1.0], "")


@pytest.mark.parametrize("make_model", [make_mlp, MixedModel])
def test_aot_inductor_package(make_model, tmp_path):
    model, x = make_model(), torch.randn(9, 64)
    program = torch.export.export(model, (x[:4],), dynamic_shapes=DYNAMIC_ROWS)
    if make_model is MixedModel:
        program = torch.export.export(qx.lower(program.module()), (x[:4],), dynamic_shapes=DYNAMIC_ROWS)
        assert count_calls(program.graph_module)["qx.fused_weight_linear"] == 2
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert compute_relative_error(torch._inductor.aoti_load_package(package)(x), model(x)) < 0.002


def test_the_backend_is_found_without_an_import(tmp_path):
    program = "import torch; print(torch._dynamo.lookup_backend('qlinear_xpu').__module__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).startswith(
        "torch_qlinear_xpu"
    )
