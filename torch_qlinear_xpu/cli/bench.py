"""Times the layer beside float16 and PyTorch's own quantized operators, or a whole model, on each device."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.linear import QLinear
from .bench_model import print_model_comparison
from .machine import describe_device, describe_versions, list_devices
from .report_file import add_report_argument, copy_output_to
from .timing import print_table, time_interleaved

_SHAPES = [(1, 4096, 4096), (16, 4096, 4096), (32, 384, 1536), (128, 768, 3072), (1024, 1024, 1024)]
_LAYER_OPTIONS: dict[str, dict[str, Any]] = {
    "QLinear int8": {},
    "QLinear int4": {"bits": 4},
    "QLinear int4, float activations": {"bits": 4, "activations": "float"},
}


@dataclass
class Contender:
    call: Callable[[], Tensor]
    input_bytes: int  # of the activations and the weight


def make_pointwise_call(namespace: Any, x: Tensor, w: Tensor, scale: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    """uint8 with scale 0.02 and zero point 128, by int8, plus bias, into float32."""
    layer = (namespace.qlinear_prepack(w, list(x.shape)), scale, torch.zeros_like(scale, dtype=torch.int32), bias)
    return partial(namespace.qlinear_pointwise.default, x, 0.02, 128, *layer, 1.0, 0, torch.float32, "none", [], "")


def make_contenders(device: torch.device, row_count: int, in_features: int, out_features: int) -> dict[str, Contender]:
    layer = torch.nn.Linear(in_features, out_features).half()
    x = torch.randn(row_count, in_features).half().to(device)
    float_call = partial(F.linear, x, layer.weight.to(device), layer.bias.to(device))
    contenders = {"float16": Contender(float_call, x.nbytes + layer.weight.nbytes)}
    for name, options in _LAYER_OPTIONS.items():
        quantized = QLinear.from_float(layer, **options).to(device)
        weight_bytes = sum(tensor.nbytes for tensor in quantized.state_dict().values())
        contenders[name] = Contender(partial(quantized, x), x.nbytes + weight_bytes)

    w = torch.randint(-128, 128, (out_features, in_features), dtype=torch.int8).to(device)
    qx = torch.randint(256, x.shape, dtype=torch.uint8).to(device)
    operands = (qx, w, torch.rand(out_features).to(device), torch.rand(out_features).to(device))
    call = make_pointwise_call(torch.ops.qlinear_xpu, *operands)
    contenders["qlinear_xpu, uint8 input"] = Contender(call, qx.nbytes + w.nbytes)
    try:
        (call := make_pointwise_call(torch.ops.onednn, *operands))()
    except RuntimeError, AttributeError:  # this torch has no such operator for the device
        return contenders
    return contenders | {"torch.ops.onednn, uint8 input": Contender(call, qx.nbytes + w.nbytes)}


def measure_shape(device: torch.device, shape: tuple[int, int, int]) -> Iterator[list[str]]:
    """One table row per contender."""
    contenders = make_contenders(device, *shape)
    synchronize = partial(torch.get_device_module(device).synchronize, device)
    times = time_interleaved({name: each.call for name, each in contenders.items()}, 3, synchronize)
    operation_count = 2 * shape[0] * shape[1] * shape[2]
    for name, seconds in times.items():
        byte_count = contenders[name].input_bytes + contenders[name].call().nbytes
        rates = (seconds * 1e6, operation_count / seconds / 1e12, byte_count / seconds / 1e9)
        yield [" x ".join(map(str, shape)), name, *map(format, rates, (".1f", ".3f", ".1f"), strict=True)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_argument(parser)
    parser.add_argument("--model", help="a Hub name or a directory, to time beside its float version")


def _print_layer_comparison(device: torch.device) -> None:
    print("GB/s counts each operand once; operands may stay in the cache.\n")
    rows = [row for shape in _SHAPES for row in measure_shape(device, shape)]
    print_table(["M x K x N", "contender", "microseconds", "TOPS", "GB/s"], rows)


def run(report: Path | None = None, model: str | None = None) -> int:
    with copy_output_to(report):
        print(describe_versions())
        for device in list_devices():
            print(describe_device(device))
            if model is None:
                _print_layer_comparison(device)
                continue
            try:
                print_model_comparison(model, device)
            except (ImportError, OSError, ValueError) as error:
                sys.exit(f"cannot time {model}: {error}")
    return 0
