"""Small random models of many architectures, each with inputs."""

import inspect

import diffusers
import torch
import transformers

# Applied to every config and sub-config that has the attribute.
_SMALL_VALUES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "projection_dim"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "image_size"), 32),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "vocab_size": 2048,
    "patch_size": 8,
}
_CAUSAL = (
    "llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gpt_oss gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox "
    "gptj opt bloom falcon starcoder2 stablelm olmo2 olmoe cohere granite granitemoe gpt_bigcode mamba deepseek_v3 "
    "llama4_text smollm3 lfm2"
)
_OTHER_CLASSES = {
    "AutoModelForMaskedLM": "bert roberta distilbert albert electra modernbert mpnet",
    "AutoModelForSeq2SeqLM": "t5 bart marian",
    "AutoModelForSpeechSeq2Seq": "whisper",
    "AutoModelForImageTextToText": "gemma3 llava",
    "AutoModel": "vit dinov2 clip siglip resnet convnext swin wav2vec2",
}
_OVERRIDES = {
    "gptj": {"rotary_dim": 16},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "q_lora_rank": 32, "head_dim": 64},
    "whisper": {"max_source_positions": 8},
    "marian": {"decoder_vocab_size": 2048},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 1},
    "resnet": {"hidden_sizes": [64, 128], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2},
    "swin": {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    "wav2vec2": {"conv_dim": [32] * 7},
}
_TRANSFORMERS_CLASSES = dict.fromkeys(_CAUSAL.split(), "AutoModelForCausalLM") | {
    name: class_name for class_name, names in _OTHER_CLASSES.items() for name in names.split()
}


def _make_config(config_class, overrides):
    default, values = config_class(), {}
    stored = default.to_dict()
    for name, value in _SMALL_VALUES.items():
        if (stored_name := default.attribute_map.get(name, name)) in stored:
            values.setdefault(stored_name, value)
    for name in config_class.sub_configs:
        if (sub_config := getattr(default, name)) is not None:
            values[name] = _make_config(type(sub_config), {})
    return config_class(**values | overrides)


def _make_transformers_model(name):
    config = _make_config(transformers.CONFIG_MAPPING[name], _OVERRIDES.get(name, {}))
    model = getattr(transformers, _TRANSFORMERS_CLASSES[name]).from_config(config)
    tokens = torch.randint(2, 100, (2, 8))
    inputs = {"input_ids": tokens, "input_features": torch.randn(2, 80, 16), "input_values": torch.randn(2, 2000)}
    inputs |= {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    inputs |= {"pixel_values": torch.randn(2, 3, 32, 32)} if _TRANSFORMERS_CLASSES[name] == "AutoModel" else {}
    accepted = inspect.signature(model.forward).parameters
    is_text = model.main_input_name == "input_ids" and _TRANSFORMERS_CLASSES[name] != "AutoModel"
    unused = ("input_features", "input_values") if is_text else ()
    return model, {key: value for key, value in inputs.items() if key in accepted and key not in unused}


def _make_diffusers_model(name):
    latents, text, steps = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 32), torch.tensor([3.0, 500.0])
    blocks = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "in_channels": 4}
    conditioned = {"hidden_states": latents, "encoder_hidden_states": text, "timestep": steps}
    pooled = {"pooled_projections": torch.randn(2, 32)}
    joint = blocks | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    unet = {"block_out_channels": (32, 64), "layers_per_block": 1, "in_channels": 4}
    options, inputs = {
        "UNet2DModel": (
            unet
            | {
                "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
                "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
            },
            {"sample": latents, "timestep": steps},
        ),
        "AutoencoderKL": ({"in_channels": 4}, {"sample": latents}),
        "DiTTransformer2DModel": (
            blocks | {"sample_size": 8},
            {"hidden_states": latents, "timestep": steps, "class_labels": torch.tensor([1, 2])},
        ),
        "SD3Transformer2DModel": (joint | {"caption_projection_dim": 32, "sample_size": 8}, conditioned | pooled),
        "FluxTransformer2DModel": (
            joint | {"num_single_layers": 1, "axes_dims_rope": (4, 6, 6)},
            conditioned
            | pooled
            | {"hidden_states": torch.randn(2, 6, 4), "img_ids": torch.zeros(6, 3), "txt_ids": torch.zeros(5, 3)},
        ),
        "WanTransformer3DModel": (
            blocks | {"text_dim": 32, "ffn_dim": 64, "freq_dim": 32},
            conditioned | {"hidden_states": latents[:, :, None]},
        ),
    }[name]
    return getattr(diffusers, name)(**options), inputs


ARCHITECTURES = [*_TRANSFORMERS_CLASSES, "UNet2DModel", "AutoencoderKL", "WanTransformer3DModel"]
ARCHITECTURES += [f"{name}Transformer2DModel" for name in ("DiT", "SD3", "Flux")]


def make_architecture(name):
    """(model, keyword arguments of its forward)"""
    model, inputs = (_make_transformers_model if name in _TRANSFORMERS_CLASSES else _make_diffusers_model)(name)
    return model.eval(), inputs
