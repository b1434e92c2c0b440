"""Checkpoints with the quant_method "fp8": e4m3 weights with a scale per tensor, channel or block."""

import torch

from ...quantization.external_weights import import_grouped_weight
from ...weight import QuantizedWeight
from .base import (
    Config,
    Importer,
    Tensors,
    ceil_div,
    check_block_shape,
    check_setting,
    expand_blocks_to_rows,
    get_block_size,
    get_scales,
    get_tensor,
)


class Fp8Importer(Importer):
    # The input scales are not used: fp8 weights always run with float activations.
    tensor_keys = ("weight", "weight_scale", "weight_scale_inv", "input_scale", "activation_scale")

    def __init__(self, config: Config) -> None:
        check_setting("fp8 fmt", config.get("fmt") or "e4m3", ("e4m3",))
        block_shape = config.get("weight_block_size")
        self.block_shape = check_block_shape("fp8 weight_block_size", block_shape) if block_shape else None

    def convert(
        self, tensors: Tensors, shape: tuple[int, int], layer_name: str, class_name: str, float_activations: bool
    ) -> QuantizedWeight:
        values = get_tensor(tensors, "weight", (torch.float8_e4m3fn,), shape)
        # Despite its name, weight_scale_inv multiplies the stored values.
        key = "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"
        if not self.block_shape:
            scales = get_scales(tensors, key, (), (1,), (1, 1), (shape[0], 1)).reshape(-1, 1)
            return import_grouped_weight(values, scales, None, shape[1], float_activations)
        height, width = map(get_block_size, self.block_shape, shape, strict=True)
        scales = get_scales(tensors, key, (ceil_div(shape[0], height), ceil_div(shape[1], width)))
        return import_grouped_weight(
            values, expand_blocks_to_rows(scales, height, shape[0]), None, width, float_activations
        )
