"""The valid checkpoints that the file fuzzer starts from, and the public loaders of each."""

import functools
import shutil
from pathlib import Path

import torch
import transformers
from support.gguf_files import write_gguf_file
from support.imported_checkpoints import SCHEMES, write_imported_checkpoint
from torch import nn

import torch_qlinear_xpu as qx

VERSION_1 = Path(__file__).parents[1] / "compatibility/version_1"
_SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def make_llama():
    config = transformers.LlamaConfig(**_SIZES, num_hidden_layers=1, tie_word_embeddings=True, attention_bias=True)
    return transformers.LlamaForCausalLM(config).eval()


def make_mixtral():
    config = transformers.MixtralConfig(**_SIZES, num_hidden_layers=1, num_key_value_heads=1, num_local_experts=2)
    return transformers.MixtralForCausalLM(config).eval()


def make_version_1_llama():
    return transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(VERSION_1 / "pretrained")).eval()


class PlainModule(nn.Module):
    """Has the tensor names of `model`, but is no transformers model."""

    def __init__(self, model):
        super().__init__()
        self.model, self.lm_head = model.model, model.lm_head

    def forward(self, tokens):
        return (self.lm_head(self.model(tokens)[0]),)


def _save_file(make_model, directory, **options):
    qx.save_model(qx.quantize_model(make_model(), **options), directory / "model.safetensors")


def _save_directory(make_model, directory, max_shard_size="1GB", **options):
    qx.quantize_model(make_model(), **options).save_pretrained(directory, max_shard_size=max_shard_size)


def _import_directory(make_model, scheme_name):
    return lambda directory: write_imported_checkpoint(directory, make_model(), scheme_name)


_FILE_LOADERS = ["load_model(file)"]
_SAVED_LOADERS = ["load_model(directory)", "from_pretrained", "transformers"]
_IMPORT_LOADERS = ["load_model(directory)", "from_pretrained", "load_model(plain module)"]
# name: (writer, the target of load_model, loaders)
SAMPLES = {
    "file-version-1": (
        lambda directory: shutil.copy(VERSION_1 / "llama.safetensors", directory / "model.safetensors"),
        make_version_1_llama,
        _FILE_LOADERS,
    ),
    "file-int8": (functools.partial(_save_file, make_llama), make_llama, _FILE_LOADERS),
    "file-experts": (functools.partial(_save_file, make_mixtral, group_size=32), make_mixtral, _FILE_LOADERS),
    "directory-4-bit": (
        functools.partial(_save_directory, make_llama, bits=4, calibration=[torch.arange(64)[None]]),
        make_llama,
        _SAVED_LOADERS,
    ),
    "directory-shards": (
        functools.partial(_save_directory, make_mixtral, max_shard_size="60KB"),
        make_mixtral,
        _SAVED_LOADERS,
    ),
    **{name: (_import_directory(make_llama, name), make_llama, _IMPORT_LOADERS) for name in SCHEMES},
    "awq-experts": (_import_directory(make_mixtral, "awq"), make_mixtral, _IMPORT_LOADERS[:2]),
    "gguf": (lambda directory: write_gguf_file(directory / "model.gguf", "Q4_0"), None, ["from_pretrained(gguf)"]),
}


def prepare_load(loader_name, make_model, directory):
    """(the model that loading changes or None, the call that loads)"""
    if loader_name.startswith("load_model"):
        target = PlainModule(make_model()) if "plain" in loader_name else make_model()
        path = directory / "model.safetensors" if "file" in loader_name else directory
        return target, functools.partial(qx.load_model, target, path)
    load = transformers.AutoModelForCausalLM.from_pretrained if loader_name == "transformers" else qx.from_pretrained
    return None, functools.partial(load, directory, **({"gguf_file": "model.gguf"} if "gguf" in loader_name else {}))
