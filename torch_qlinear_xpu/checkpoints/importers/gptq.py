"""GPTQ checkpoints, as AutoGPTQ, GPTQModel and AutoRound write them."""

import torch
from torch import Tensor

from ...quantization.external_weights import import_unsigned_weight
from ...weight import QuantizedWeight
from ..validation import check_type, parse_pattern
from .base import (
    Config,
    Importer,
    Tensors,
    ceil_div,
    check_group_size,
    check_setting,
    get_block_size,
    get_scales,
    get_tensor,
    unpack_words,
)


def _check_layer_settings(settings: Config) -> None:
    check_setting("GPTQ bits", settings.get("bits"), (4, 8))
    check_group_size("GPTQ group_size", settings["group_size"])


def find_permutation(
    tensors: Tensors, key: str, in_features: int, group_size: int, is_reordered: bool
) -> Tensor | None:
    """The order of the input features in which each group is contiguous, or None if that is their own order."""
    if in_features <= group_size or (key not in tensors and not is_reordered):
        return None
    group_indices = get_tensor(tensors, key, (torch.int32, torch.int64), (in_features,))
    sorted_indices, permutation = group_indices.sort(stable=True)
    if not torch.equal(sorted_indices.long(), torch.arange(in_features, device=permutation.device) // group_size):
        raise ValueError(f"{key} does not form groups of {group_size} input features, as group_size requires")
    return None if torch.equal(sorted_indices, group_indices) else permutation


class GptqImporter(Importer):
    tensor_keys = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Config) -> None:
        formats = [config[key] for key in ("checkpoint_format", "format") if config.get(key)]
        for format in formats:
            check_setting("GPTQ checkpoint_format", format, ("gptq", "gptq_v2"))
        if len(set(formats)) > 1:
            raise ValueError("GPTQ format and checkpoint_format differ; accepted: equal values")
        check_setting("GPTQ is_marlin_format", config.get("is_marlin_format") or False, (False,))
        check_setting("GPTQ pack_dtype", config.get("pack_dtype") or "int32", ("int32",))
        for key in ("adapter", "rotation"):
            check_setting(f"GPTQ {key}", config.get(key) or None, (None,))
        self.stores_decremented_zero_points = "gptq_v2" not in formats
        self.settings = {"group_size": 128, **config}
        # GPTQModel's settings for the layers that match a pattern. Layers that "-:" excludes are stored in float.
        self.overrides = {
            parse_pattern("GPTQ dynamic", pattern.removeprefix("+:")): self.settings
            | check_type(pattern, settings, dict)
            for pattern, settings in check_type("GPTQ dynamic", config.get("dynamic") or {}, dict).items()
            if not pattern.startswith("-:")
        }
        for settings in (self.settings, *self.overrides.values()):
            _check_layer_settings(settings)

    def convert(
        self, tensors: Tensors, shape: tuple[int, int], layer_name: str, class_name: str, float_activations: bool
    ) -> QuantizedWeight:
        settings = next((s for pattern, s in self.overrides.items() if pattern.match(layer_name)), self.settings)
        (out_features, in_features), bits = shape, settings["bits"]
        group_size = get_block_size(settings["group_size"], in_features)
        group_count = ceil_div(in_features, group_size)
        words = get_tensor(tensors, "qweight", (torch.int32,), (ceil_div(in_features * bits, 32), out_features))
        zero_words = get_tensor(tensors, "qzeros", (torch.int32,), (group_count, ceil_div(out_features * bits, 32)))
        scales = get_scales(tensors, "scales", (group_count, out_features))
        if self.stores_decremented_zero_points:
            # GPTQModel decrements whole words, so a zero point of 0 has borrowed from the next field.
            zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
        zero_points = unpack_words(zero_words, bits, out_features)
        # Some symmetric checkpoints are mislabeled, and would load with every weight off by one step.
        if settings.get("sym") and zero_points.unique().tolist() in ([2 ** (bits - 1) - 1], [2 ** (bits - 1) + 1]):
            raise ValueError(
                "qzeros is off by one for sym=True, so checkpoint_format names the wrong zero-point convention; "
                f"set it to {'gptq_v2' if self.stores_decremented_zero_points else 'gptq'!r} in config.json"
            )
        codes = unpack_words(words.T, bits, in_features)
        is_reordered = bool(settings.get("desc_act")) and not settings.get("static_groups")
        permutation = find_permutation(tensors, "g_idx", in_features, group_size, is_reordered)
        return import_unsigned_weight(codes, bits, scales.T, zero_points.T, group_size, float_activations, permutation)
