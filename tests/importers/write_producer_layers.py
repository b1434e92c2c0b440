"""Writes producer_layers.safetensors: layers packed by AutoRound 0.17 and AutoAWQ 0.2.7, and their own decoding.

Neither library is a test dependency. Install both with --no-deps, and also datasets and py-cpuinfo, to run this.
"""

import importlib.util
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

OUT_FEATURES, IN_FEATURES = 32, 128


def register_package_without_init(name):
    """These modules import GPU kernels and model classes, which packing does not need."""
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def make_layer(bits, group_size, is_symmetric):
    """(a float layer, scales, zero points)"""
    group_count = 1 if group_size == -1 else IN_FEATURES // group_size
    scales = (torch.rand(OUT_FEATURES, group_count) + 0.5).half().float() / 2**bits
    zero_points = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else torch.randint_like(scales, 1, 2**bits)
    codes = torch.randint(2**bits, (OUT_FEATURES, group_count, IN_FEATURES // group_count))
    layer = nn.Linear(IN_FEATURES, OUT_FEATURES, bias=False)
    layer.weight.data = ((codes - zero_points[..., None]) * scales[..., None]).flatten(1)
    return layer, scales, zero_points


def main():
    for name in ("awq", "awq.modules.linear"):
        register_package_without_init(name)
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    torch.manual_seed(0)
    layers = {}
    for layout, module in (("gptq", qlinear_torch_zp), ("gptq_v2", qlinear_torch)):
        for bits, group_size, is_symmetric in ((4, 32, False), (4, -1, True), (8, 64, False)):
            packed = module.QuantLinear(bits, group_size, IN_FEATURES, OUT_FEATURES, False)
            packed.pack(*make_layer(bits, group_size, is_symmetric), device="cpu")
            decoded = packed(torch.eye(IN_FEATURES)).T
            layers[f"{layout} {bits} {group_size}"] = packed.state_dict() | {"expected": decoded}
    layer, scales, zero_points = make_layer(4, 64, False)
    packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zero_points.T)
    decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    layers["awq 4 64"] = packed.state_dict() | {"expected": decoded}
    tensors = {
        f"{name}.{key}": (tensor.half() if key == "expected" else tensor).contiguous()
        for name, state in layers.items()
        for key, tensor in state.items()
    }
    safetensors.torch.save_file(tensors, Path(__file__).with_name("producer_layers.safetensors"))


if __name__ == "__main__":
    main()
