"""Files that release 0.1.0 wrote, beside the outputs that it computed from them."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support.oracle import compute_relative_error
from torch import nn

import torch_qlinear_xpu as qx

DIRECTORY = Path(__file__).with_name("version_1")
EXPECTED = safetensors.torch.load_file(DIRECTORY / "expected.safetensors")


def build_model():
    encoder = nn.TransformerEncoderLayer(64, 2, 24, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Linear(70, 64), encoder, nn.Linear(64, 8), nn.Linear(8, 5, bias=False)).eval()


def load_state_dict():
    model = qx.quantize_model(build_model())
    model.load_state_dict(torch.load(DIRECTORY / "state_dict.pt"))
    return model


MODULE_LOADERS = {
    "save_model": lambda: qx.load_model(build_model(), DIRECTORY / "model.safetensors"),
    "state dict": load_state_dict,
    "pickle": lambda: torch.load(DIRECTORY / "pickled_model.pt", weights_only=False),
}


@pytest.mark.parametrize("name", MODULE_LOADERS)
@torch.no_grad()
def test_modules_open_whole(name, device):
    model, saved = MODULE_LOADERS[name](), torch.load(DIRECTORY / "state_dict.pt")
    assert all(torch.equal(model.state_dict()[key], tensor) for key, tensor in saved.items())
    assert [layer.reason for layer in qx.report(model).layers] == [None] * 9
    assert compute_relative_error(model.to(device)(EXPECTED["input"].to(device)), EXPECTED["output"]) < 1e-5


@pytest.mark.parametrize("name", ["exported.pt2", "exported_lowered.pt2"])
@torch.no_grad()
def test_exported_programs_run(name):
    module = torch.export.load(DIRECTORY / name).module()
    assert compute_relative_error(module(EXPECTED["input"]), EXPECTED["output"]) < 1e-5


@pytest.mark.parametrize("route", ["float model", "quantized model", "state dict"])
@torch.no_grad()
def test_float_embedding_beside_its_quantized_head_opens(route):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(DIRECTORY / "pretrained")).eval()
    if route != "float model":
        qx.quantize_model(model)
    if route == "state dict":
        model.load_state_dict(safetensors.torch.load_file(DIRECTORY / "pretrained/model.safetensors"))
    else:
        qx.load_model(model, DIRECTORY / "llama.safetensors")
    assert compute_relative_error(model(EXPECTED["tokens"]).logits, EXPECTED["logits"]) < 1e-5


def test_single_layer_matches_its_float_weight():
    """It holds a rotated Linear(80, 3) whose weight was sin(0.37 · i), and whose bias is 1, 2, 3."""
    layer, x = qx.load_model(nn.Linear(80, 3), DIRECTORY / "linear.safetensors"), torch.randn(5, 80)
    weight = (0.37 * torch.arange(240)).sin().view(3, 80)
    assert compute_relative_error(layer(x), x @ weight.T + torch.tensor([1, 2, 3])) < 0.015
