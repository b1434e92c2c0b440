"""Small transformers and diffusers models, and comparisons between quantized ones."""

import contextlib
import json

import diffusers
import torch
import transformers
from torch import nn

from torch_qlinear_xpu.nn.parameter import QuantizedParameter

from . import tiny_models
from .tiny_models import tokens

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def make_untied_llama():
    config = transformers.LlamaConfig(**_SIZES, vocab_size=2048, intermediate_size=96, tie_word_embeddings=False)
    return transformers.LlamaForCausalLM(config).eval()


def make_mixtral():
    config = transformers.MixtralConfig(**_SIZES, vocab_size=100, intermediate_size=48, num_local_experts=4)
    return transformers.MixtralForCausalLM(config).eval()


def make_gpt_neox():
    """Its head has another name in checkpoints than in the model."""
    return transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(**_SIZES, vocab_size=100, intermediate_size=96)
    ).eval()


def make_gpt2_with_outlier_gain():
    """The final norm amplifies a feature that the head nearly ignores, and one bias cancels an input offset."""
    model = tiny_models.gpt2().requires_grad_(False)
    model.transformer.ln_f.weight[3] = 40
    model.lm_head.weight[:, 3] *= 0.3
    model.transformer.h[0].mlp.c_fc.bias.normal_(0, 5)
    return model


def make_dit():
    config = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    return diffusers.PixArtTransformer2DModel(**config, cross_attention_dim=32, caption_channels=24).eval()


def make_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=24,
    ).eval()


TRANSFORMERS_MODELS = [*tiny_models.ALL, make_untied_llama, make_mixtral, make_gpt_neox, make_gpt2_with_outlier_gain]
DIFFUSERS_MODELS = [make_dit, make_unet]


def make_inputs(model, device="cpu"):
    if not any(isinstance(module, diffusers.ModelMixin) for module in model.modules()):
        return [tokens().to(device)], {}
    latents, text = torch.arange(512.0).sin().view(2, 4, 8, 8), torch.arange(240.0).cos().view(2, 5, 24)
    options = {"encoder_hidden_states": text.to(device, model.dtype), "timestep": torch.tensor([3, 500], device=device)}
    return [latents.to(device, model.dtype)], options


@torch.no_grad()
def run_model(model, device="cpu"):
    args, kwargs = make_inputs(model, device)
    return model(*args, **kwargs)[0].cpu()


def get_quantized_names(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if isinstance(parameter, QuantizedParameter)}


def assert_same_weights(actual, expected):
    """Bit for bit, with the same dtypes and the same ties."""
    torch.testing.assert_close(
        *({k: t.clone().cpu() for k, t in m.state_dict().items()} for m in (actual, expected)), rtol=0, atol=0
    )
    assert describe_parameters(actual) == describe_parameters(expected)


def describe_parameters(model: nn.Module):
    return {name: parameter.dtype for name, parameter in model.named_parameters()}


@contextlib.contextmanager
def editing_config(directory):
    config = json.loads((directory / "config.json").read_text())
    yield config
    (directory / "config.json").write_text(json.dumps(config))
