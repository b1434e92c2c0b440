"""Prints versions, devices and kernels, and checks each device's results against the reference."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import conversions, functional
from ..config import WeightFormat
from ..ops.native import ops
from ..reference import ReferenceMode
from ..weight import FLOAT_ACTIVATIONS_FLAG, ROTATE_FLAG, QuantizedWeight, get_state_specs
from . import check_plans
from .machine import describe_device, describe_versions, list_devices
from .report_file import add_report_argument, copy_output_to

add_arguments = add_report_argument

FORMATS = (
    WeightFormat("int8"),
    WeightFormat("int8", 0, "integer"),
    WeightFormat("int8", 128),
    WeightFormat("int8", 32, "integer", torch.float16),
    WeightFormat("int4", 32, "none", torch.float16),
    WeightFormat("int4", 64, "integer", torch.bfloat16),
    WeightFormat("int4", 32, "offset", torch.float16),
    WeightFormat("fp8_e4m3"),
    WeightFormat("fp8_e4m3", 128),
)

type Comparison = Callable[[Tensor, Tensor], bool]


def is_within_rounding(actual: Tensor, expected: Tensor) -> bool:
    error = (actual.double() - expected.double()).abs()
    if not expected.is_floating_point():
        return bool(error.max() <= 1 and error.mean() < 1e-3)  # a near tie may round either way
    return bool((error <= torch.finfo(expected.dtype).eps * expected.abs() + 2e-6 * expected.abs().max()).all())


def is_within_activation_error(actual: Tensor, expected: Tensor) -> bool:
    """Devices may encode the input differently. Rounding it to int8 gives a relative error of about 0.01."""
    return bool((actual.double() - expected.double()).norm() <= 0.02 * expected.double().norm())


@dataclass
class Case:
    """`arguments` are on the CPU. `reference` takes them too; the default is `function` in ReferenceMode."""

    name: str
    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    compare: Comparison = is_within_rounding
    reference: Callable[..., Tensor] | None = None


def _run_linear(w: Tensor, **arguments: Any) -> Tensor:
    return functional.linear(packed=functional.prepack(w), **arguments)


def _make_linear_cases(row_count: int, in_features: int, out_features: int) -> Iterator[Case]:
    shape = f"{row_count}x{in_features}x{out_features}"
    x = torch.randint(256, (row_count, in_features), dtype=torch.uint8)
    w = torch.randint(-128, 128, (out_features, in_features), dtype=torch.int8)
    unscaled = {"x": x, "w": w, "w_scale": 1.0, "x_scale": 1.0, "out_dtype": torch.float32}
    scales = {"w_scale": torch.rand(out_features) / 99, "x_scale": torch.rand(row_count) / 99}
    scaled = unscaled | scales | {"bias": torch.randn(out_features)}
    zero_points = {"x_zero_point": x[:, 0].int(), "w_zero_point": w[:, 0]}
    byte_output = {"x_zero_point": 99, "out_dtype": torch.int8, "out_scale": 0.3, "out_zero_point": 5}
    yield Case(f"product {shape}", _run_linear, unscaled, torch.equal)
    yield Case(f"product with zero points {shape}", _run_linear, unscaled | zero_points, torch.equal)
    yield Case(f"8-bit output {shape}", _run_linear, scaled | byte_output)
    # Integers with a maximum of 127 quantize without rounding, so there are no ties.
    integers = (x // 2).index_fill(1, torch.tensor(0), 127)
    for dtype, post_op in ((torch.float32, "gelu_erf"), (torch.float16, "swish"), (torch.bfloat16, "relu")):
        other = torch.randn(row_count, out_features).to(dtype)
        options = {"x": (integers / 64).to(dtype), "x_scale": None, "other": other, "out_dtype": dtype}
        yield Case(f"{dtype} with {post_op} {shape}", _run_linear, scaled | options | {"post_op": post_op})


def _make_conversion_cases() -> Iterator[Case]:
    x = torch.randn(33, 320)
    q = (30 * x).clamp(-128, 127).char()
    yield Case("rotated rows", lambda x: functional.quantize_rows(x, rotate=True)[0], {"x": x})
    yield Case("row scales", lambda x: functional.quantize_rows(x)[1], {"x": x}, torch.equal)
    yield Case("quantize", conversions.quantize, {"x": x, "scale": 0.02, "zero_point": 3, "dtype": torch.int8})
    yield Case("dequantize", conversions.dequantize, {"q": q, "scale": x[0].abs(), "zero_point": 3, "axis": 1})
    exact_functions: dict[str, Callable[..., Tensor]] = {
        "reorder": lambda x: conversions.reorder(x.T, x.new_empty(x.T.shape)),
        "permutation": lambda x: conversions.batch_permutation(x, torch.arange(len(x)).flip(0).to(x.device)),
        "stochastic rounding": partial(conversions.stochastic_round, dtype=torch.bfloat16, seed=1),
        "MX": lambda x: conversions.mx_dequantize(*conversions.mx_quantize(x, torch.float8_e4m3fn)),
    }
    yield from (Case(name, function, {"x": x}, torch.equal) for name, function in exact_functions.items())
    for name in ("gelu_erf", "mish", "soft_relu", "tanh"):
        yield Case(name, conversions.eltwise, {"x": x, "name": name})


def _make_weight(format: WeightFormat, shape: tuple[int, ...], input_flags: int) -> QuantizedWeight:
    """Random values over their whole range. A rotated weight also has input factors and row sums."""
    specs = get_state_specs(format, shape)
    (value_dtype, value_shape), (scale_dtype, scale_shape) = next(iter(specs.values())), specs["weight_scale"]
    values = torch.randint(256, value_shape, dtype=torch.uint8).view(value_dtype)
    if value_dtype.is_floating_point:
        values = (100 * torch.randn(value_shape)).clamp(-448, 448).to(value_dtype)
    scales = ((1 + torch.rand(scale_shape)) / (100 if format.bits == 4 else 1600)).to(scale_dtype)
    zero_points = {"integer": torch.randint(6, 11, scale_shape, dtype=torch.int8), "offset": -8 * scales}
    fields = {"row_sums": torch.randn(shape[:-1]), "input_factors": (1 + torch.rand(shape[-1])) / 2}
    parts = (values, scales, zero_points.get(format.zero_point_type))
    return QuantizedWeight.from_parts(
        format, shape[-1], *parts, input_flags=input_flags, **(fields if input_flags & ROTATE_FLAG else {})
    )


def _dequantize(weight: QuantizedWeight) -> Tensor:
    return weight.dequantize()


def _apply_weight(weight: QuantizedWeight, x: Tensor, indices: Tensor | None = None) -> Tensor:
    arguments = (weight.packed, *weight.descriptor, None, weight.row_sums, weight.input_factors)
    return ops.weight_linear(x, *arguments) if indices is None else ops.expert_linear(x, indices, *arguments)


def _apply_float_weight(weight: QuantizedWeight, x: Tensor, indices: Tensor | None = None) -> Tensor:
    if indices is None:
        return x.float() @ weight.dequantize().T
    return torch.einsum("tk,tsnk->tsn", x.float(), weight.dequantize()[indices])


def _describe_format(format: WeightFormat) -> str:
    return f"{format.value_type}, group size {format.group_size}, zero points {format.zero_point_type}"


def _make_format_cases(format: WeightFormat) -> Iterator[Case]:
    name = _describe_format(format)
    make_case = partial(Case, compare=is_within_activation_error, reference=_apply_float_weight)
    inputs = [(1, 1024, torch.float16), (70, 200, torch.bfloat16), (9, 256, torch.float32)]
    for (row_count, in_features, dtype), flags in itertools.product(inputs, (ROTATE_FLAG, FLOAT_ACTIVATIONS_FLAG)):
        weight, x = _make_weight(format, (96, in_features), flags), torch.randn(row_count, in_features).to(dtype)
        yield make_case(f"{name}, input flags {flags}, {dtype}", _apply_weight, {"weight": weight, "x": x})
    experts = _make_weight(format, (4, 48, 200), ROTATE_FLAG)
    arguments = {"weight": experts, "x": torch.randn(5, 200), "indices": torch.randint(4, (5, 2))}
    yield make_case(f"{name}, experts", _apply_weight, arguments)
    yield Case(f"{name}, embedding", _dequantize, {"weight": experts}, reference=_dequantize)


def _make_plan_cases() -> Iterator[Case]:
    blocks, x = check_plans.make_blocks(), torch.randn(2, 5, check_plans.WIDTH)
    run_planned, run_eagerly = partial(check_plans.run_planned_blocks, blocks), lambda x: blocks(x).detach()
    yield Case("planned blocks", run_planned, {"x": x}, is_within_activation_error, run_eagerly)
    cache = torch.randn(2, 2, check_plans.KEY_HEAD_COUNT, 200, check_plans.DEPTH).half()
    arguments = {"rows": torch.randn(2, 1, check_plans.WIDTH), "cache": cache}
    yield Case(
        "planned attention", check_plans.run_planned_attention, arguments, reference=check_plans.compute_attention
    )


def make_cases() -> Iterator[Case]:
    for shape in ((1, 768, 3072), (37, 200, 70), (128, 512, 256)):
        yield from _make_linear_cases(*shape)
    yield from _make_conversion_cases()
    for format in FORMATS:
        yield from _make_format_cases(format)
    yield from _make_plan_cases()


def _replay_on_new_input(weight: QuantizedWeight, x: Tensor) -> Tensor:
    captured_input = torch.zeros_like(x)
    _apply_weight(weight, captured_input)  # compiles the kernels
    with torch.xpu.device(x.device):
        graph = torch.xpu.XPUGraph()
        with torch.xpu.graph(graph):
            y = _apply_weight(weight, captured_input)
        captured_input.copy_(x)
        graph.replay()
    return y


def get_graph_capture_error(device: torch.device) -> str | None:
    x = torch.ones(1).to(device)
    try:
        with torch.xpu.device(device), torch.xpu.graph(torch.xpu.XPUGraph()):
            x.add_(1)
    except RuntimeError as error:
        return str(error)
    return None


def make_graph_cases(formats: Iterable[WeightFormat] = FORMATS) -> Iterator[Case]:
    """For XPU devices."""
    for format in formats:
        arguments = {"weight": _make_weight(format, (256, 14336), ROTATE_FLAG), "x": torch.randn(1, 14336).half()}
        name = f"{_describe_format(format)}, graph capture"
        yield Case(name, _replay_on_new_input, arguments, is_within_activation_error, _apply_float_weight)


def find_failure(case: Case, device: torch.device) -> str | None:
    if case.reference:
        expected = case.reference(**case.arguments)
    else:
        with ReferenceMode():
            expected = case.function(**case.arguments)
    try:
        moved = {k: v.to(device) if isinstance(v, Tensor | QuantizedWeight) else v for k, v in case.arguments.items()}
        actual = case.function(**moved).cpu()
    except RuntimeError as error:
        return f"{case.name}: {error}"
    if case.compare(actual, expected):
        return None
    difference, largest = (float(t.double().abs().max()) for t in (actual.double() - expected.double(), expected))
    return f"{case.name}: differs by up to {difference:.3g} from the reference, whose maximum is {largest:.3g}"


def _check_device(device: torch.device) -> bool:
    print(describe_device(device), flush=True)
    torch.manual_seed(0)
    cases = list(make_cases())
    if device.type == "xpu":
        if reason := get_graph_capture_error(device):
            print(f"  SKIPPED graph capture, which PyTorch cannot do on this device: {reason}")
        else:
            cases += make_graph_cases()
    passed_count = 0
    for case in cases:
        if failure := find_failure(case, device):
            print(f"  FAILED {failure}", flush=True)
        passed_count += failure is None
    print(f"  {passed_count} of {len(cases)} checks passed")
    return passed_count == len(cases)


def run(report: Path | None = None) -> int:
    with copy_output_to(report):
        print(describe_versions())
        results = [_check_device(device) for device in list_devices()]
    return int(not all(results))
