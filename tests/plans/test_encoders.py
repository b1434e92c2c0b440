"""Encoders, encoder-decoders and vision transformers as plans, beside the eager quantized models."""

import copy

import pytest
import sentence_transformers
import torch
import transformers
from hypothesis import given, settings
from support.decoders import (
    compute_generation_error,
    get_plan_details,
    list_native_calls,
    make_encoder_decoder_pair,
    make_model_pair,
    make_padding_mask,
    make_tokens,
)
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tensors import seeded_draws

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.plans.padding import discarded_padding_mask

ENCODER_OPTIONS = {"head_dim": "default", "cls_token_id": 1, "sep_token_id": 2}
SENTENCES = ["Yes.", "A cat sleeps on the warm windowsill all afternoon, and nobody disturbs it.", "Rain falls."]


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def make_encoder_pair(model_type, **options):
    return make_model_pair(model_type, model_class=transformers.AutoModel, **ENCODER_OPTIONS | options)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert"])
def test_encoder_is_planned(model_type):
    eager, planned = make_encoder_pair(model_type)
    inputs = {"input_ids": make_tokens(2, 20), "attention_mask": make_padding_mask([20, 7])}
    assert compute_relative_error(planned(**inputs)[0], eager(**inputs)[0]) < 1e-3
    assert get_plan_details(planned) == {"planned"}


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "clip_vision_model", "siglip_vision_model"])
def test_vision_transformer_is_planned(model_type):
    eager, planned = make_encoder_pair(model_type, image_size=32, patch_size=8)
    images = torch.randn(3, 3, 32, 32)
    assert compute_relative_error(planned(images)[0], eager(images)[0]) < 1e-3
    assert get_plan_details(planned) == {"planned"}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["t5", "mt5", "bart", "whisper"])
def test_encoder_decoder_is_planned(model_type, attention):
    (eager, planned), inputs = make_encoder_decoder_pair(model_type, attn_implementation=attention)
    for use_cache, token_count in ((False, 5), (True, 11)):
        arguments = inputs | {"decoder_input_ids": make_tokens(2, token_count), "use_cache": use_cache}
        assert compute_relative_error(planned(**arguments).logits, eager(**arguments).logits) < 1e-3
        assert get_plan_details(planned) == {"planned"}
    for options in ({}, {"num_beams": 2}):
        assert compute_generation_error((eager, planned), inputs, **options) < 1e-3
        assert get_plan_details(planned) == {"planned"}


def test_encoder_decoder_cache_continues_in_either_model():
    models, inputs = make_encoder_decoder_pair("t5")
    tokens = make_tokens(2, 6)
    expected = models[0](**inputs, decoder_input_ids=tokens).logits[:, 4:]
    for first, second in (models, models[::-1]):
        cache = first(**inputs, decoder_input_ids=tokens[:, :4], use_cache=True).cache
        actual = second(**inputs, decoder_input_ids=tokens[:, 4:], cache=cache, use_cache=True).logits
        assert compute_relative_error(actual, expected) < 1e-3


def test_encoder_decoder_step_is_one_native_call():
    (_, planned), inputs = make_encoder_decoder_pair("t5")
    counts = [len(list_native_calls(lambda n=n: planned.generate(**inputs, max_new_tokens=n))) for n in (3, 8)]
    assert counts[1] - counts[0] == 5


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_large_batch_equals_its_sequences(model_type, set_threads):
    """The batch is split into unequal chunks."""
    set_threads(1)
    model, tokens = make_encoder_pair(model_type)[1], make_tokens(7, 120)
    mask = make_padding_mask([120, 3, 50, 119, 7, 64, 65])
    outputs = [model(tokens[i : i + 2], attention_mask=mask[i : i + 2])[0] for i in range(0, 7, 2)]
    assert is_bitwise_equal(model(tokens, attention_mask=mask)[0], torch.cat(outputs))


@settings(max_examples=8)
@given(seeded_draws())
def test_discarded_padding_does_not_change_other_tokens(draw):
    model_type = draw(["bert", "modernbert", "llama"])
    eager, planned = make_encoder_pair(model_type, local_attention=8, use_cache=False)
    mask = make_padding_mask([draw([2, 3, 40, 130]) for _ in range(draw([1, 8]))] + [131])
    mask[-1, 5] = 0
    mask = mask.flip(1) if draw([False, True]) else mask
    inputs, is_real = {"input_ids": make_tokens(*mask.shape), "attention_mask": mask}, mask.bool()
    with discarded_padding_mask.set(mask):
        actual = planned(**inputs, output_hidden_states=True)
    assert compute_relative_error(actual[0][is_real], eager(**inputs)[0][is_real]) < 1e-3
    assert not actual.hidden_states[1][0][~is_real[0]].any(), get_plan_details(planned)


def test_sentence_transformer_skips_padding():
    eager = qx.quantize_model(
        sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    )
    planned = qx.optimize_model(copy.deepcopy(eager))
    expected, actual = (model.encode(SENTENCES, convert_to_tensor=True) for model in (eager, planned))
    assert torch.cosine_similarity(actual, expected).min() > 0.998 and get_plan_details(planned) == {"planned"}
    features = planned(planned.preprocess(SENTENCES))
    assert not features["token_embeddings"][features["attention_mask"] == 0].any()


def test_padding_is_computed_for_a_module_that_reads_it():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.insert(1, sentence_transformers.sentence_transformer.modules.CNN(384, 128))
    padding_states = []
    model[1].register_forward_pre_hook(
        lambda _, args: padding_states.append(args[0]["token_embeddings"][args[0]["attention_mask"] == 0])
    )
    model.encode(SENTENCES)
    qx.optimize_model(qx.quantize_model(model)).encode(SENTENCES)
    expected, actual = padding_states
    assert compute_relative_error(actual, expected) < 0.1 and get_plan_details(model) == {"planned"}


def test_cross_encoder_is_planned():
    model = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("Where does the cat sleep?", sentence) for sentence in SENTENCES]
    expected = model.predict(pairs, convert_to_tensor=True)
    actual = qx.optimize_model(qx.quantize_model(model)).predict(pairs, convert_to_tensor=True)
    assert compute_relative_error(actual, expected) < 0.02 and get_plan_details(model) == {"planned"}
