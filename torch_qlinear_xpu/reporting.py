"""What became of each layer of a model, and where its bytes are."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .nn.linear import QLinear
from .nn.module import QuantizedModule, iterate_quantized_parameters
from .nn.prepacked_weight import PrepackedWeight
from .ops.kernels import get_kernel_name
from .plans import describe_plans
from .quantization.conversion import SKIP_REASON_ATTRIBUTE
from .quantization.notes import get_note
from .quantization.observation import observe_layer_inputs
from .quantization.registry import EMBEDDING, get_unsupported_reason, is_float_layer
from .weight import QuantizedWeight, iterate_row_blocks

# Modules that are not layers are printed on a line of their own from this share of the bytes up.
_MIN_PRINTED_SHARE = 0.01


@dataclass
class LayerReport:
    name: str
    scheme: str
    bytes: int | None = None  # of its own parameters; a tied one counts where it first appears
    kernel: str | None = None
    reason: str | None = None  # why it is not quantized
    error: float | None = None
    note: str | None = None  # how a quantized layer got its scheme


@dataclass
class BlockReport:
    """How a block of an optimized model ran in its last call."""

    name: str
    is_planned: bool
    details: str  # what ran in PyTorch, or why there was no plan


@dataclass(repr=False)
class Report:
    layers: list[LayerReport]  # quantized layers, and linear layers and experts that are not
    other_modules: list[LayerReport] = field(default_factory=list)  # all others that have parameters
    blocks: list[BlockReport] = field(default_factory=list)

    @property
    def total_bytes(self) -> int:
        return sum(entry.bytes or 0 for entry in (*self.layers, *self.other_modules))

    @property
    def quantized_bytes(self) -> int:
        return sum(layer.bytes or 0 for layer in self.layers if layer.reason is None)

    def _get_printed_entries(self) -> list[LayerReport]:
        limit = _MIN_PRINTED_SHARE * self.total_bytes
        small = [entry.bytes or 0 for entry in self.other_modules if (entry.bytes or 0) < limit]
        remainder = [LayerReport(f"({len(small)} small modules)", "float", sum(small))] if small else []
        return [*self.layers, *(entry for entry in self.other_modules if (entry.bytes or 0) >= limit), *remainder]

    def _describe_blocks(self) -> Iterator[str]:
        for (is_planned, details), group in itertools.groupby(self.blocks, attrgetter("is_planned", "details")):
            first, *others = (block.name for block in group)
            names = f"{first} to {others[-1]}" if others else first
            yield f"{names}: {details}" if is_planned else f"{names}: not planned, because {details}"

    def __repr__(self) -> str:
        rows = [("layer", "scheme", "bytes", "error", "kernel, or why not", "note")]
        for entry in self._get_printed_entries():
            size = "" if entry.bytes is None else f"{entry.bytes:,}"
            error = "" if entry.error is None else f"{entry.error:.2%}"
            kernel = entry.reason or entry.kernel or ""
            rows.append((entry.name or "(the model)", entry.scheme, size, error, kernel, entry.note or ""))
        columns = [
            (max(map(len, column)), index) for index, column in enumerate(zip(*rows, strict=True)) if any(column[1:])
        ]
        lines = [
            "  ".join((str.rjust if i in (2, 3) else str.ljust)(row[i], width) for width, i in columns) for row in rows
        ]
        summary = (
            f"{sum(layer.reason is None for layer in self.layers)} of {len(self.layers)} layers are quantized. "
            f"Parameters take {self.total_bytes:,} bytes, {self.quantized_bytes:,} of them in those layers."
        )
        return "\n".join([*map(str.rstrip, lines), summary, *self._describe_blocks()]).lstrip()


def describe_scheme(weight: QuantizedWeight, input_scale_label: str = "static") -> str:
    format = weight.format
    weight_label = "WF8" if format.value_type == "fp8_e4m3" else f"W{format.bits}"
    traits = {
        f"group-{format.group_size}": format.group_size > 0,
        "per-row": weight.input_scale is None and not weight.has_float_activations and not format.group_size,
        input_scale_label: weight.input_scale is not None,
        "rotated": weight.is_rotated,
        "equalized": weight.input_factors is not None,
        "asymmetric": format.zero_point_type != "none",
        "permuted": weight.input_permutation is not None,
    }
    label = weight_label + ("A16" if weight.has_float_activations else "A8")
    return " ".join([label, *(name for name, applies in traits.items() if applies)])


def _count_new_bytes(module: nn.Module, counted: set[int]) -> int:
    """Of the parameters that are not in `counted`, which then has them."""
    tensors = [*module.parameters(recurse=False)]
    new = [tensor for tensor in tensors if id(tensor) not in counted and not nn.parameter.is_lazy(tensor)]
    counted.update(map(id, new))
    return sum(tensor.nbytes for tensor in new)


def _measure_noise_and_signal(layer: QLinear, x: Tensor) -> Tensor:
    """Squared norms. The float weight is gone, so its rounding counts as uniform noise of one step."""
    weight, rows = layer.weight.quantized, x.reshape(-1, x.shape[-1]).float()
    actual, sums = layer.forward(rows), rows.new_zeros(2)
    # Noise passes through the input as the kernel sees it.
    factors = rows.new_ones(rows.shape[1]) if weight.input_factors is None else weight.input_factors
    seen = rows if weight.input_permutation is None else rows[:, weight.input_permutation]
    if weight.row_sums is not None:
        seen = seen - (seen @ factors.square())[:, None] / factors.square().sum()
    input_energy = (seen * factors).square().sum()
    for block in iterate_row_blocks(weight.shape):
        expected = rows @ weight.dequantize(torch.float32, block).T
        expected += 0 if layer.bias is None else layer.bias[block]
        steps = weight.read_entry("weight_scale", block).float().reshape(expected.shape[1], -1)
        noise = (actual[:, block] - expected).square().sum() + input_energy * steps.square().mean(1).sum() / 12
        sums += torch.stack([noise, expected.square().sum()])
    return sums.cpu()


def _measure_errors(model: nn.Module, example: Any) -> dict[nn.Module, float]:
    """‖error‖ / ‖output‖"""
    sums: dict[nn.Module, Tensor] = defaultdict(lambda: torch.zeros(2, device="cpu"))

    def observe(layer: QLinear, x: Tensor, _: int) -> None:
        sums[layer] += _measure_noise_and_signal(layer, x)

    layers = [module for module in model.modules() if isinstance(module, QLinear)]
    observe_layer_inputs(model, layers, [example], observe)
    return {layer: float((noise / signal.clamp(min=1e-30)).sqrt()) for layer, (noise, signal) in sums.items()}


def report(model: nn.Module, example_inputs: Any = None) -> Report:
    """Each layer's scheme, bytes and kernel, or why it was left in float. Print the result.

    With `example_inputs` (a tensor, a tuple or a dict) it adds each linear layer's relative error, worst first.
    """
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    errors = {} if example_inputs is None else _measure_errors(model, example_inputs)
    result, counted = Report([]), set[int]()
    for name, module in model.named_modules():
        byte_count = _count_new_bytes(module, counted)
        weights = [weight.quantized for _, weight in iterate_quantized_parameters(module)]
        if isinstance(module, QuantizedModule) and weights:
            scheme, kernel = "; ".join(dict.fromkeys(map(describe_scheme, weights))), get_kernel_name(weights[0].device)
            result.layers.append(
                LayerReport(name, scheme, byte_count, kernel, error=errors.get(module), note=get_note(module))
            )
        elif is_float_layer(module):
            reason = vars(module).get(SKIP_REASON_ATTRIBUTE) or get_unsupported_reason(module)
            entries = result.other_modules if EMBEDDING.matches(module) else result.layers
            entries.append(LayerReport(name, "float", byte_count, reason=reason or "it has not been converted"))
        elif weights or isinstance(module, PrepackedWeight):  # the storage of a graph, whose nodes are its layers
            byte_count += sum(buffer.nbytes for buffer in module.buffers())
            result.other_modules.append(LayerReport(name, "quantized", byte_count))
        elif byte_count:
            reason = f"{type(module).__name__} has no quantized form"
            result.other_modules.append(LayerReport(name, "float", byte_count, reason=reason))
        if isinstance(module, torch.fx.GraphModule):
            from .compile.reporting import get_lowering_results

            for layer in get_lowering_results(module):
                entry = LayerReport(layer.name, "float", reason=layer.reason)
                if layer.weight is not None:
                    entry.scheme = " ".join([describe_scheme(layer.weight, "per-tensor"), *layer.fusions])
                    entry.kernel = get_kernel_name(layer.weight.device)
                result.layers.append(entry)
    result.blocks = [BlockReport(*description) for description in describe_plans(model)]
    result.layers.sort(key=lambda layer: -(layer.error or 0))
    return result
