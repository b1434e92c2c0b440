"""A real model, end to end. benchmarks/accuracy.py measures more of them."""

import copy

import torch
import transformers
from torchao import quantization as ao

from torch_qlinear_xpu import quantize_model, report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The ferry leaves at dawn.", "Bread needs flour, water, salt and a warm place to rise for some hours."]


@torch.no_grad()
def test_minilm_is_closer_to_float32_than_torchao(backend, monkeypatch):
    if backend.name == "reference":  # weights get the layout of a device without kernels
        monkeypatch.setattr("torch_qlinear_xpu.config.get_backend_name", lambda device: "reference")
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager")
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    expected, peer = model(**batch)[0].flatten(), copy.deepcopy(model)
    ao.quantize_(peer, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    limit = 1 - torch.cosine_similarity(peer(**batch)[0].flatten(), expected, 0)
    quantize_model(model)
    actual = model.to(backend.device)(**batch.to(backend.device))[0].cpu().flatten()
    assert [layer.reason for layer in report(model).layers] == [None] * 38  # 37 linear layers and the word table
    assert 1 - torch.cosine_similarity(actual, expected, 0) < limit
