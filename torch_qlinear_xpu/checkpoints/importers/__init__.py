"""Importers for other libraries' quantized checkpoints. They keep the stored integers and scales."""

from collections.abc import Mapping
from typing import Any

from .awq import AwqImporter
from .base import CONVERSION_HINT, Importer
from .compressed_tensors import CompressedTensorsImporter
from .experts import stack_experts
from .fp8 import Fp8Importer
from .gptq import GptqImporter

_IMPORTERS: dict[str, type[Importer]] = {
    "compressed-tensors": CompressedTensorsImporter,
    "gptq": GptqImporter,
    "awq": AwqImporter,
    "fp8": Fp8Importer,
}

__all__ = ["Importer", "get_importer", "stack_experts"]


def get_importer(config: Mapping[str, Any]) -> Importer:
    """For the `quantization_config` of a config.json. Raises ValueError if its scheme is not supported."""
    method = config.get("quant_method")
    method = getattr(method, "value", method)  # transformers holds an enum
    if method not in list(_IMPORTERS):
        accepted = ", ".join(map(repr, _IMPORTERS))
        raise ValueError(f"quant_method is {method!r}; accepted: {accepted}. {CONVERSION_HINT}")
    return _IMPORTERS[method](config)
