"""Small random decoders, each as an eager quantized model beside its optimized copy."""

import copy

import torch
import transformers

import torch_qlinear_xpu as qx

from .oracle import compute_relative_error

_SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,
}


def make_model_pair(
    model_type="llama", dtype=torch.float32, options=None, model_class=transformers.AutoModelForCausalLM, **sizes
):
    """Float activations by default: with int8 ones, a rounding tie that falls the other way would hide small faults."""
    sizes = {name: value for name, value in (_SIZES | sizes).items() if value != "default"}
    model = model_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    qx.quantize_model(model.to(dtype), **({"activations": "float"} if options is None else options))
    return model, qx.optimize_model(copy.deepcopy(model))


def make_encoder_decoder_pair(model_type, dtype=torch.float32, **options):
    """(the two models, their inputs). The second sequence of a text input ends with padding."""
    sizes = {"head_dim": "default", "num_key_value_heads": "default", "decoder_start_token_id": 1} | options
    inputs = {"input_ids": make_tokens(2, 11), "attention_mask": make_padding_mask([11, 4])}
    model_class = transformers.AutoModelForSeq2SeqLM
    if "t5" in model_type:
        sizes |= {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 3}
    else:
        sizes |= {"decoder_layers": 3, "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
        sizes |= {"init_std": 0.1, "forced_eos_token_id": None}
    if model_type == "whisper":
        sizes |= {"num_mel_bins": 8, "max_source_positions": 70, "begin_suppress_tokens": None, "eos_token_id": 2}
        inputs = {"input_features": torch.randn(2, 8, 140, dtype=dtype)}
        model_class = transformers.AutoModelForSpeechSeq2Seq
    return make_model_pair(model_type, dtype, model_class=model_class, **sizes), inputs


def make_padding_mask(lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def compute_generation_error(models, inputs, device="cpu", **options):
    """Over the logits of all steps. The tokens must be equal."""
    expected, actual = (
        transformers.GenerationMixin.generate(
            model,
            **{name: tensor.to(model.device) for name, tensor in inputs.items()},
            **{"max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True} | options,
        )
        for model in (models[0], models[1].to(device))
    )
    assert actual.sequences.tolist() == expected.sequences.tolist()
    return compute_relative_error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits))


def list_native_calls(function):
    """Those of its second call, when the plans exist. Embeddings are left out."""
    function()
    with torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events() if "qlinear" in event.name and "embedding" not in event.name]


def make_tokens(batch_size=2, token_count=9):
    return torch.randint(3, 100, (batch_size, token_count))


def get_plan_details(model):
    return {block.details for block in qx.report(model).blocks}


def compute_step_errors(models, tokens, chunk_sizes, padding_count=0, device="cpu"):
    """Feeds the tokens chunk by chunk through a cache. The first sequence starts with padding."""
    mask = torch.ones_like(tokens)
    mask[0, :padding_count] = 0
    caches, errors, start = [None, None], [], 0
    for size in chunk_sizes:
        inputs = {"input_ids": tokens[:, start : start + size], "attention_mask": mask[:, : start + size]}
        outputs = [
            model(**{name: t.to(model.device) for name, t in inputs.items()}, cache=cache, use_cache=True)
            for model, cache in zip((models[0], models[1].to(device)), caches, strict=True)
        ]
        caches, is_real = [output.cache for output in outputs], mask[:, start : start + size].bool()
        errors.append(compute_relative_error(outputs[1].logits.cpu()[is_real], outputs[0].logits[is_real]))
        start += size
    return errors
