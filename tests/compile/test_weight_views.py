"""Views of a quantized weight inside compiled code."""

import pytest
import torch

import torch_qlinear_xpu as qx


@pytest.fixture
def layer():
    torch.compiler.reset()
    with torch.no_grad():
        yield qx.QLinear.from_float(torch.nn.Linear(64, 8))


@pytest.mark.parametrize(
    "read", [lambda w: w[2:5], lambda w: w.chunk(2)[1].T * 2, lambda w: w.view(-1)[3:67].clone().add_(1)]
)
def test_view_reads_the_dequantized_values(layer, read):
    compiled = torch.compile(lambda: read(layer.weight), backend="aot_eager", fullgraph=True)
    assert compiled().tolist() == read(layer.dequantize()).tolist()


@pytest.mark.parametrize(
    "write", [lambda w: w[0].zero_(), lambda w: w.data[:2, 3].mul_(2), lambda w: w.view(-1).fill_(1), torch.zero_]
)
def test_write_raises_and_changes_nothing(layer, write):
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="writes to a quantized weight in traced code"):
        torch.compile(lambda: write(layer.weight).sum(), backend="aot_eager", fullgraph=True)()
    assert torch.equal(layer.dequantize(), before)
