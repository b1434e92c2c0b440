"""Checkpoints in the compressed-tensors format of llm-compressor and vLLM."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.external_weights import import_grouped_weight, import_int8_weight, import_unsigned_weight
from ...weight import QuantizedWeight
from ..validation import check_type, parse_pattern
from .base import (
    CONVERSION_HINT,
    Config,
    Importer,
    Tensors,
    ceil_div,
    check_block_shape,
    check_group_size,
    check_setting,
    expand_blocks_to_rows,
    get_block_size,
    get_scales,
    get_tensor,
    unpack_words,
)
from .gptq import find_permutation

_LAYOUTS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_SCALAR_SHAPES = ((), (1,), (1, 1))


@dataclass(frozen=True)
class _Scheme:
    """One of the config's `config_groups`."""

    bits: int
    is_float: bool
    is_packed: bool
    is_symmetric: bool
    is_reordered: bool
    block_shape: tuple[int, int]  # of the weights that share a scale; -1 is a whole dimension
    inputs: Config  # empty for weight-only quantization


def _get_block_shape(name: str, weights: Config) -> tuple[int, int]:
    group_size = weights.get("group_size")
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategy = weights.get("strategy") or implied
    check_setting(f"{name} weights strategy", strategy, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        structure = weights.get("block_structure")
        if isinstance(structure, str) and re.fullmatch(r"\d+x\d+", structure):
            structure = [int(size) for size in structure.split("x")]
        return check_block_shape(f"{name} weights block_structure", structure)
    height, width = {"tensor": (-1, -1), "channel": (1, -1), "group": (1, group_size)}[strategy]
    check_group_size(f"{name} weights group_size", width)
    return height, width  # type: ignore[return-value]


def _parse_scheme(name: str, group: Config, default_layout: str | None) -> _Scheme:
    weights = check_type(f"{name} weights", group.get("weights") or {}, dict)
    inputs = check_type(f"{name} input_activations", group.get("input_activations") or {}, dict)
    layout = group.get("format") or default_layout
    check_setting(f"{name} format", layout, _LAYOUTS)
    check_setting(f"{name} output_activations", group.get("output_activations") or None, (None,))
    encoding = weights and (weights.get("type", "int"), weights.get("num_bits", 8))
    check_setting(f"{name} weights (type, num_bits)", encoding or None, (("int", 8), ("int", 4), ("float", 8)))
    input_encoding = inputs.get("type", "int"), inputs.get("num_bits", 8)
    check_setting(f"{name} input_activations (type, num_bits)", input_encoding, (("int", 8), ("float", 8)))
    if inputs and not inputs.get("dynamic"):
        check_setting(f"{name} static input_activations strategy", inputs.get("strategy") or "tensor", ("tensor",))
    is_float, is_symmetric = encoding[0] == "float", weights.get("symmetric", True)
    if is_float:
        check_setting(f"{name} fp8 weights symmetric", is_symmetric, (True,))
        check_setting(f"{name} fp8 format", layout, ("float-quantized", "naive-quantized"))
    is_reordered = weights.get("actorder") in (True, "group", "dynamic")
    block_shape = _get_block_shape(name, weights)
    return _Scheme(
        int(encoding[1]), is_float, layout == "pack-quantized", is_symmetric, is_reordered, block_shape, inputs
    )


def _check_zero_point_absent(tensors: Tensors, key: str) -> None:
    """Older versions store zeros for a symmetric scheme."""
    if key in tensors and tensors[key].float().any():
        raise ValueError(f"{key} is stored and nonzero, but the quantization_config has symmetric: true")


def _read_input_parameters(tensors: Tensors, inputs: Config) -> tuple[Tensor | None, Tensor | None]:
    """The scale and zero point of static activations."""
    if not inputs or inputs.get("dynamic"):
        if "input_scale" in tensors:
            setting = "dynamic: true" if inputs else "no input_activations"
            raise ValueError(f"input_scale is stored, but the quantization_config has {setting}")
        return None, None
    scale = get_scales(tensors, "input_scale", *_SCALAR_SHAPES)
    if scale <= 0:
        raise ValueError(f"input_scale is {float(scale)}; accepted: a positive scale, as calibration gives")
    if inputs.get("symmetric", True):
        _check_zero_point_absent(tensors, "input_zero_point")
        return scale, None
    return scale, get_tensor(tensors, "input_zero_point", (torch.int8,), *_SCALAR_SHAPES)


def _read_codes(tensors: Tensors, scheme: _Scheme, shape: tuple[int, int]) -> Tensor:
    """The integer weights plus 2 ** (bits - 1), which is how packed words hold them."""
    if not scheme.is_packed:
        return _add_midpoint("weight", get_tensor(tensors, "weight", (torch.int8,), shape), scheme.bits)
    if "weight_shape" in tensors:
        stored_shape = get_tensor(tensors, "weight_shape", (torch.int64, torch.int32), (2,)).tolist()
        if stored_shape != list(shape):
            raise ValueError(f"weight_shape is {stored_shape}; accepted for this layer: {list(shape)}")
    words = get_tensor(tensors, "weight_packed", (torch.int32,), (shape[0], ceil_div(shape[1] * scheme.bits, 32)))
    return unpack_words(words, scheme.bits, shape[1])


def _add_midpoint(key: str, values: Tensor, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        raise ValueError(f"{key} has values outside -8 to 7, but the quantization_config has num_bits: 4")
    return codes


def _read_zero_points(tensors: Tensors, scheme: _Scheme, scale_shape: tuple[int, ...]) -> Tensor | None:
    key = "weight_zero_point"
    if scheme.is_symmetric:
        _check_zero_point_absent(tensors, key)
        return None
    if key not in tensors:
        raise ValueError(f"{key} is missing, but the quantization_config has symmetric: false")
    if scheme.is_packed and tensors[key].dtype == torch.int32 and len(scale_shape) == 2:
        words = get_tensor(tensors, key, (torch.int32,), (ceil_div(scale_shape[0] * scheme.bits, 32), scale_shape[1]))
        return unpack_words(words.T, scheme.bits, scale_shape[0]).T
    return _add_midpoint(key, get_tensor(tensors, key, (torch.int8,), scale_shape), scheme.bits)


class CompressedTensorsImporter(Importer):
    tensor_keys = (
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_scale",
        "weight_zero_point",
        "weight_g_idx",
        "input_scale",
        "input_zero_point",
    )

    def __init__(self, config: Config) -> None:
        for key in ("kv_cache_scheme", "transform_config"):
            if config.get(key):
                raise ValueError(f"quantization_config has a {key}; accepted: none. {CONVERSION_HINT}")
        sparsity = check_type("sparsity_config", config.get("sparsity_config") or {}, dict)
        check_setting("sparsity_config format", sparsity.get("format", "dense"), ("dense",))
        self.schemes: dict[str, _Scheme] = {}  # by target
        for name, group in check_type("config_groups", config.get("config_groups") or {}, dict, dict).items():
            targets = check_type(f"{name} targets", group.get("targets"), list, str)
            self.schemes |= dict.fromkeys(targets, _parse_scheme(name, group, config.get("format")))
        if not self.schemes:
            raise ValueError(f"config_groups has no targets; accepted: at least one. {CONVERSION_HINT}")
        self.patterns = {t: parse_pattern("targets", t[3:]) for t in sorted(self.schemes) if t.startswith("re:")}

    def _find_scheme(self, layer_name: str, class_name: str) -> _Scheme:
        """compressed-tensors prefers an exact name, then a pattern, then a class name."""
        patterns = [target for target, pattern in self.patterns.items() if pattern.match(layer_name)]
        fallbacks = [] if class_name == "Embedding" else ["Linear"]  # targets also match base classes
        for target in (layer_name, *patterns, class_name, *fallbacks):
            if target in self.schemes:
                return self.schemes[target]
        first, *others = self.schemes.values()
        if any(other != first for other in others):
            raise ValueError(f"it is quantized, but matches none of the config's targets {list(self.schemes)}")
        return first  # the layer was renamed when it was saved

    def convert(
        self, tensors: Tensors, shape: tuple[int, int], layer_name: str, class_name: str, float_activations: bool
    ) -> QuantizedWeight:
        scheme = self._find_scheme(layer_name, class_name)
        height, width = map(get_block_size, scheme.block_shape, shape, strict=True)
        block_counts = ceil_div(shape[0], height), ceil_div(shape[1], width)
        flat_shapes = _SCALAR_SHAPES if block_counts == (1, 1) else [block_counts[:1]] * (block_counts[1] == 1)
        stored_scales = get_scales(tensors, "weight_scale", block_counts, *flat_shapes)

        def expand_to_rows(blocks: Tensor) -> Tensor:
            return expand_blocks_to_rows(blocks.reshape(block_counts), height, shape[0])

        scales = expand_to_rows(stored_scales)
        zero_points = _read_zero_points(tensors, scheme, tuple(stored_scales.shape))
        zero_points = None if zero_points is None else expand_to_rows(zero_points)
        input_scale, input_zero_point = _read_input_parameters(tensors, scheme.inputs)
        permutation = find_permutation(tensors, "weight_g_idx", shape[1], width, scheme.is_reordered)
        if scheme.is_float:
            values = get_tensor(tensors, "weight", (torch.float8_e4m3fn,), shape)
            return import_grouped_weight(values, scales, None, width, float_activations, permutation)

        codes = _read_codes(tensors, scheme, shape)
        has_int8_inputs = bool(scheme.inputs) and scheme.inputs.get("type", "int") == "int" and not float_activations
        if has_int8_inputs and scheme.bits == 8 and scheme.block_shape[1] == -1:
            # W8A8 was calibrated for one activation scale per row or per tensor, which the fastest kernels use.
            values, zero_points = (t if t is None else (t - 128).view(torch.int8) for t in (codes, zero_points))  # type: ignore[assignment]
            return import_int8_weight(values, scales, zero_points, input_scale, input_zero_point)
        return import_unsigned_weight(codes, scheme.bits, scales, zero_points, width, float_activations, permutation)
