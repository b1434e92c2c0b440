"""transformers' methods that change a model's embeddings and head."""

import copy

import pytest
import torch
from support import tiny_models
from support.oracle import compute_relative_error
from support.pretrained import assert_same_weights, get_quantized_names, make_untied_llama, run_model
from torch import nn

import torch_qlinear_xpu as qx


def replace_input_embeddings(model):
    model.set_input_embeddings(nn.Embedding.from_pretrained(model.get_input_embeddings().weight.flip(0)))
    model.tie_weights()


def replace_output_embeddings(model):
    old = model.get_output_embeddings()
    model.set_output_embeddings(nn.Linear(old.in_features, old.out_features, old.bias is not None, old.weight.device))
    model.tie_weights()


def grow_vocabulary(model):
    model.resize_token_embeddings(model.config.vocab_size + 3, pad_to_multiple_of=8)


EDITS = {
    "tie": lambda model: model.tie_weights(),
    "grow": grow_vocabulary,
    "grow at random": lambda model: model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False),
    "replace input": replace_input_embeddings,
    "replace output": replace_output_embeddings,
}


@pytest.mark.parametrize("make_model", [tiny_models.llama, tiny_models.bert, make_untied_llama])
@pytest.mark.parametrize("embeddings", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_edit_matches_float_model_and_round_trips(tmp_path, device, make_model, embeddings, edit):
    float_model = make_model().to(device)
    model = qx.quantize_model(copy.deepcopy(float_model), embeddings=embeddings)
    before, quantized_names = run_model(model, device), get_quantized_names(model)
    for edited in (model, float_model):
        torch.manual_seed(1)
        EDITS[edit](edited)
    actual, expected = run_model(model, device), run_model(float_model, device)
    assert actual.shape == expected.shape and compute_relative_error(actual, expected) < 0.03
    assert edit != "tie" or torch.equal(actual, before)
    assert edit.startswith("replace") or get_quantized_names(model) == quantized_names

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map=device)
    assert torch.equal(run_model(loaded, device), actual)
    if not edit.startswith("replace"):
        assert_same_weights(loaded, model)
