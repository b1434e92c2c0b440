"""AWQ checkpoints in AutoAWQ's GEMM layout."""

import torch
from torch import Tensor

from ...quantization.external_weights import import_unsigned_weight
from ...weight import QuantizedWeight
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


def _unpack_channels(tensors: Tensors, key: str, row_count: int, out_features: int) -> Tensor:
    """[out_features, row_count]. A word holds eight output channels: the four even ones, then the four odd ones."""
    words = get_tensor(tensors, key, (torch.int32,), (row_count, ceil_div(out_features, 8)))
    fields = unpack_words(words, 4, 8 * words.shape[1])
    return fields.unflatten(1, (-1, 2, 4)).mT.flatten(1)[:, :out_features].T


class AwqImporter(Importer):
    tensor_keys = ("qweight", "qzeros", "scales")

    def __init__(self, config: Config) -> None:
        check_setting("AWQ bits", config.get("bits", config.get("w_bit", 4)), (4,))
        for key in ("version", "format", "checkpoint_format"):
            layout = config.get(key) or "gemm"
            check_setting(f"AWQ {key}", str(getattr(layout, "value", layout)).lower(), ("gemm",))
        if config.get("backend") == "llm-awq":
            check_setting("AWQ backend", config["backend"], ("autoawq",))
        self.group_size = config.get("group_size", config.get("q_group_size", 128))
        check_group_size("AWQ group_size", self.group_size)

    def convert(
        self, tensors: Tensors, shape: tuple[int, int], layer_name: str, class_name: str, float_activations: bool
    ) -> QuantizedWeight:
        out_features, in_features = shape
        group_size = get_block_size(self.group_size, in_features)
        group_count = ceil_div(in_features, group_size)
        codes = _unpack_channels(tensors, "qweight", in_features, out_features)
        zero_points = _unpack_channels(tensors, "qzeros", group_count, out_features)
        scales = get_scales(tensors, "scales", (group_count, out_features))
        return import_unsigned_weight(codes, 4, scales.T, zero_points, group_size, float_activations)
