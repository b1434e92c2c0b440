"""A quantized weight: its packed tensors on one device, and its device-independent state."""

import contextlib
import dataclasses
import hashlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from .config import WeightFormat
from .ops.native import info, ops
from .weight_functions import gather_rows

type State = dict[str, Tensor]
type TensorSpec = tuple[torch.dtype, tuple[int, ...]]

ROTATE_FLAG, FLOAT_ACTIVATIONS_FLAG = 1, 2

# value type: (state key, dtype)
_VALUE_ENTRIES = {
    "int8": ("weight_int8", torch.int8),
    "int4": ("weight_int4", torch.uint8),
    "fp8_e4m3": ("weight_fp8", torch.float8_e4m3fn),
}
_ZERO_POINT_KEYS = {"integer": "weight_zero_point", "offset": "weight_offset"}
# state key: field, for the tensors that are held as they are saved
_UNPACKED_FIELDS = {
    "weight_row_sum": "row_sums",
    "input_factors": "input_factors",
    "input_scale": "input_scale",
    "input_zero_point": "input_zero_point",
    "input_permutation": "input_permutation",
}
VALUE_KEYS = tuple(key for key, _ in _VALUE_ENTRIES.values())
SETTING_KEYS = ("rotated", "float_activations", "weight_group_size")
_PACKED_KEYS = (*VALUE_KEYS, "weight_scale", *_ZERO_POINT_KEYS.values())
STATE_KEYS = (*_PACKED_KEYS, *_UNPACKED_FIELDS, *SETTING_KEYS)
TENSOR_FIELDS = ("packed", *_UNPACKED_FIELDS.values())

_BLOCK_ELEMENT_COUNT = 1 << 20


@contextlib.contextmanager
def creating_persistent_tensors() -> Iterator[None]:
    """Inference tensors cannot be updated or saved for backward later, so modules must not hold any."""
    with torch.inference_mode(False), torch.no_grad():
        yield


_shared_factors = weakref.WeakValueDictionary[tuple[torch.device, bytes], Tensor]()


def _share_factors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes equal input factors one tensor, since only then do fused layers quantize their input once."""
    if type(factors := tensors.get("input_factors")) is not Tensor or factors.is_meta:
        return tensors
    key = factors.device, hashlib.sha256(factors.cpu().numpy().tobytes()).digest()
    return tensors | {"input_factors": _shared_factors.setdefault(key, factors)}


def iterate_row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices of the first dimension, each small enough that a float copy of it costs little memory."""
    step = max(1, _BLOCK_ELEMENT_COUNT // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def get_state_specs(format: WeightFormat, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
    """Every entry that the state of such a weight can have."""
    *channels, in_features = shape
    value_key, value_dtype = _VALUE_ENTRIES[format.value_type]
    scale_shape = (*channels, -(-in_features // format.group_size)) if format.group_size else tuple(channels)
    specs = {
        value_key: (value_dtype, (*channels, -(-in_features * format.bits // 8))),
        "weight_scale": (format.scale_dtype, scale_shape),
        "weight_row_sum": (torch.float32, tuple(channels)),
        "input_factors": (torch.float32, (in_features,)),
        "input_permutation": (torch.int32, (in_features,)),
        "input_scale": (torch.float32, ()),
        "input_zero_point": (torch.int8, ()),
        "rotated": (torch.bool, ()),
        "float_activations": (torch.bool, ()),
        "weight_group_size": (torch.int32, ()),
    }
    if key := _ZERO_POINT_KEYS.get(format.zero_point_type):
        specs[key] = (torch.int8 if format.zero_point_type == "integer" else format.scale_dtype, scale_shape)
    return specs


def _check_entry(name: str, tensor: Tensor, spec: TensorSpec) -> None:
    if (tensor.dtype, tuple(tensor.shape)) != spec:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}; accepted: {spec[0]} {list(spec[1])}")


def _read_format(state: Mapping[str, Tensor], prefix: str) -> WeightFormat:
    value_type = next((name for name, (key, _) in _VALUE_ENTRIES.items() if key in state), "int8")
    required = [_VALUE_ENTRIES[value_type][0], "weight_scale", "rotated"]
    for key in required + ["input_scale"] * ("input_zero_point" in state):
        if key not in state:
            raise ValueError(f"{prefix}{key} is missing")
    group_size = 0
    if "weight_group_size" in state:
        _check_entry(f"{prefix}weight_group_size", state["weight_group_size"], (torch.int32, ()))
        group_size = int(state["weight_group_size"])
    zero_point_type = next((name for name, key in _ZERO_POINT_KEYS.items() if key in state), "none")
    scale_dtype = state["weight_scale"].dtype if group_size else torch.float32
    format = WeightFormat(value_type, group_size, zero_point_type, scale_dtype)
    try:
        format.get_code(torch.device("cpu"))
    except RuntimeError as error:
        raise ValueError(f"{prefix}weight has an unsupported format: {error}") from None
    return format


def _check_state(state: Mapping[str, Tensor], format: WeightFormat, shape: tuple[int, ...], prefix: str) -> None:
    specs = get_state_specs(format, shape)
    for key, tensor in state.items():
        if key not in specs:
            raise ValueError(f"{prefix}{key} is present; accepted for this weight format: {', '.join(specs)}")
        _check_entry(prefix + key, tensor, specs[key])
    if "input_scale" in state and (format.value_type, format.group_size, len(shape)) != ("int8", 0, 2):
        raise ValueError(f"{prefix}input_scale is present; accepted with it: one int8 matrix with per-channel scales")
    permutation = state.get("input_permutation")
    if permutation is not None and not permutation.is_meta and sorted(permutation.tolist()) != [*range(shape[-1])]:
        raise ValueError(f"{prefix}input_permutation is not a permutation of 0 to {shape[-1] - 1}")


@dataclass(eq=False)
class QuantizedWeight:
    """A matrix [N, K] or a stack of experts [E, N, K], with the transform that its input needs.

    The input is permuted, centered if there are `row_sums`, multiplied by `input_factors`, rotated and quantized.
    """

    format: WeightFormat
    shape: tuple[int, ...]
    input_flags: int
    packed: Tensor
    row_sums: Tensor | None = None
    input_factors: Tensor | None = None
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None
    input_permutation: Tensor | None = None
    version: int = field(init=False, default=0)  # counts the calls of `assign`
    descriptor: tuple[int, int, int, int] = field(init=False)  # the operators' arguments that follow `packed`

    def __post_init__(self) -> None:
        self.descriptor = (self.format.get_code(self.device), self.shape[-2], self.shape[-1], self.input_flags)

    @classmethod
    def from_state(
        cls, state: Mapping[str, Tensor], shape: tuple[int, ...], device: torch.device | None = None, prefix: str = ""
    ) -> Self:
        """Validates and packs. The result shares no memory with `state`. Errors name entries as `prefix` + key."""
        shape, format = tuple(shape), _read_format(state, prefix)
        _check_state(state, format, shape, prefix)
        values = state[_VALUE_ENTRIES[format.value_type][0]]
        device = device or values.device
        flags = ROTATE_FLAG * bool(state["rotated"]) | FLOAT_ACTIVATIONS_FLAG * bool(state.get("float_activations"))
        with creating_persistent_tensors():
            tensors = {name: state[key].to(device).clone() for key, name in _UNPACKED_FIELDS.items() if key in state}
            factors = tensors.get("input_factors")
            if factors is not None and not factors.is_meta and bool((factors == 1).all()):
                del tensors["input_factors"]
            parts = (values, state["weight_scale"], state.get(_ZERO_POINT_KEYS.get(format.zero_point_type, "")))
            moved = [part if part is None else part.to(device) for part in parts]
            packed = ops.pack_weight.default(*moved, format.get_code(device), shape[-1])
        return cls(format, shape, flags, packed, **_share_factors(tensors))

    @classmethod
    def from_parts(
        cls,
        format: WeightFormat,
        in_features: int,
        values: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        *,
        input_flags: int = 0,
        **fields: Tensor | None,
    ) -> Self:
        """For quantizers and importers. `fields` are this class's optional tensors."""
        state = _make_settings(format, input_flags)
        state |= {_VALUE_ENTRIES[format.value_type][0]: values, "weight_scale": scales}
        if zero_points is not None:
            state[_ZERO_POINT_KEYS[format.zero_point_type]] = zero_points
        keys = {name: key for key, name in _UNPACKED_FIELDS.items()}
        state |= {keys[name]: tensor for name, tensor in fields.items() if tensor is not None}
        return cls.from_state(state, (*values.shape[:-1], in_features))

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def is_rotated(self) -> bool:
        return bool(self.input_flags & ROTATE_FLAG)

    @property
    def has_float_activations(self) -> bool:
        return bool(self.input_flags & FLOAT_ACTIVATIONS_FLAG)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.get_tensors().values())

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def get_specs(self) -> dict[str, TensorSpec]:
        """The entries of this weight's state.

        `input_factors` is always among them: whether a weight has factors depends on its values, and tools that copy
        entry by entry need the same keys in every model that was quantized with the same options.
        """
        absent = {key for key, name in _UNPACKED_FIELDS.items() if getattr(self, name) is None} - {"input_factors"}
        absent |= set(SETTING_KEYS) - _make_settings(self.format, self.input_flags).keys()
        return {key: spec for key, spec in get_state_specs(self.format, self.shape).items() if key not in absent}

    def unpack(self, rows: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor | None]:
        """(values, scales, zero points) for a slice of the first dimension."""
        start, stop, _ = rows.indices(self.shape[0])
        is_stack = len(self.shape) == 3
        packed, row_range = (
            (self.packed[rows], (0, self.shape[1])) if is_stack else (self.packed, (start, stop - start))
        )
        values, scales, zero_points = ops.unpack_weight.default(packed, *self.descriptor[:3], *row_range)
        return values, scales, None if self.format.zero_point_type == "none" else zero_points

    def read_entry(self, key: str, rows: slice = slice(None)) -> Tensor:
        """A copy of one state entry, or of a slice of its first dimension."""
        if key in VALUE_KEYS:
            return self.unpack(rows)[0]
        if key in _PACKED_KEYS:
            # In blocks, because unpacking also yields the values, which are far larger.
            start, stop, _ = rows.indices(self.shape[0])
            dtype, shape = self.get_specs()[key]
            # Preallocated: small results between the large temporaries would fragment the heap.
            result = self.packed.new_empty(stop - start, *shape[1:], dtype=dtype)
            for block in iterate_row_blocks((stop - start, *self.shape[1:])):
                parts = self.unpack(slice(start + block.start, start + block.stop))
                result[block] = parts[1 if key == "weight_scale" else 2]  # type: ignore[assignment]
            return result
        if key in SETTING_KEYS:
            return _make_settings(self.format, self.input_flags)[key]
        tensor = getattr(self, _UNPACKED_FIELDS[key])
        tensor = self.packed.new_ones(self.shape[-1], dtype=torch.float32) if tensor is None else tensor.clone()
        return tensor[rows] if tensor.dim() else tensor

    def get_state(self) -> State:
        specs = self.get_specs()
        state = dict(zip([key for key in _PACKED_KEYS if key in specs], self.unpack(), strict=False))
        return {key: state[key] if key in state else self.read_entry(key) for key in specs}  # type: ignore[misc]

    def dequantize(self, dtype: torch.dtype = torch.float32, rows: slice = slice(None)) -> Tensor:
        """The float weight, or a slice of its first dimension."""
        start, stop, _ = rows.indices(self.shape[0])
        stride = math.prod(self.shape[1:-1])
        indices = torch.arange(start * stride, stop * stride, device=self.device)
        return gather_rows(self, indices, dtype).view(stop - start, *self.shape[1:])

    def map_tensors(self, function: Callable[[Tensor], Tensor], device: torch.device) -> Self:
        """Applies `function`, which keeps dtypes and returns tensors on `device`. Repacks if the layout differs."""
        with creating_persistent_tensors():
            if self.format.get_code(device) == self.descriptor[0]:
                tensors = {name: function(tensor) for name, tensor in self.get_tensors().items()}
                return dataclasses.replace(self, **_share_factors(tensors))  # type: ignore[arg-type]
            if device.type == "meta":  # has no values to repack
                byte_count = info.packed_weight_bytes(self.format.get_code(device), *self.shape[-2:])
                tensors = {name: tensor.to(device) for name, tensor in self.get_tensors().items()}
                tensors["packed"] = tensors["packed"].new_empty(*self.shape[:-2], byte_count)
                return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]
            state = {key: t if key in SETTING_KEYS else function(t) for key, t in self.get_state().items()}
        return self.from_state(state, self.shape)

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device, copy=True), device)

    def assign(self, other: QuantizedWeight) -> None:
        """Becomes equal to `other`, in the same memory where it fits, as `Tensor.copy_` does."""
        with creating_persistent_tensors():
            for name, new in vars(other).items():
                old = getattr(self, name)
                if (
                    name != "input_factors"  # which other weights may share
                    and isinstance(old, Tensor)
                    and isinstance(new, Tensor)
                    and (old.shape, old.device) == (new.shape, new.device)
                ):
                    old.copy_(new)
                elif name != "version":
                    setattr(self, name, new)
        self.version += 1


def _make_settings(format: WeightFormat, input_flags: int) -> State:
    """These entries are always on the CPU, so that a weight on the meta device has them too."""
    settings = {"rotated": torch.tensor(bool(input_flags & ROTATE_FLAG), device="cpu")}
    if input_flags & FLOAT_ACTIVATIONS_FLAG:
        settings["float_activations"] = torch.tensor(True, device="cpu")
    if format.group_size:
        settings["weight_group_size"] = torch.tensor(format.group_size, dtype=torch.int32, device="cpu")
    return settings
