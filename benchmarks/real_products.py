"""The operator through torch.ops on real layers' weights and activations."""

import torch_qlinear_xpu as qx

from . import product
from .layers import capture_real_layers


def run():
    layers = list(capture_real_layers())
    operands = [
        ((qx.quantize_rows(x)[0].int() + 128).byte(), qx.quantize_weight(layer.weight)[0]) for layer, x in layers
    ]
    product.compare_contenders("Real layers", operands)
