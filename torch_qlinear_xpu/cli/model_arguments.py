"""The arguments of the commands that load a model."""

import argparse
from typing import Any

import torch

from ..integrations.pretrained import from_pretrained


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub name or a directory")
    parser.add_argument("--bits", type=int, choices=(8, 4), help="of the weights (default: 8, or the saved value)")


def get_device_map(device: torch.device) -> torch.device | None:
    """transformers requires accelerate for any device_map, which the CPU does not need."""
    return None if device.type == "cpu" else device


def load_quantized_model(name: str, bits: int | None, **options: Any) -> Any:
    return from_pretrained(name, **options, **({} if bits is None else {"bits": bits}))
