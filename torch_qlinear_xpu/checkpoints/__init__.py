"""Saving and loading converted models."""

import os
from pathlib import Path

from torch import nn

from ..integrations.offloading import onload_weights
from .loading import load_checkpoint_into
from .native_format import read_native_file, write_native_file
from .validation import naming_checkpoint
lazy from .directory_format import read_directory


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes one safetensors file. If that fails, whatever was at `path` is still there."""
    with onload_weights(model):
        write_native_file(model, Path(path))


def load_model[Model: nn.Module](model: Model, path: str | os.PathLike[str]) -> Model:
    """Converts and fills a float or meta-device model of the saved architecture, and returns it.

    `path` is a file from `save_model`, or the directory of a compressed-tensors, GPTQ or AWQ checkpoint.
    If it cannot be loaded, the model stays as it was.
    """
    path = Path(path)
    with naming_checkpoint(path):
        load_checkpoint_into(model, read_directory(path, model) if path.is_dir() else read_native_file(path))
    return model
