"""The frozen parameter that holds a quantized weight, and appears as the float weight that it stands for."""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.tensor_subclass import (
    make_wrapper,
    mark_as_parameter,
    try_set_metadata,
)
from ..config import WeightFormat
from ..quantization.rounding import requantize
from ..weight import SETTING_KEYS, TENSOR_FIELDS, QuantizedWeight, creating_persistent_tensors
from ..weight_functions import gather_rows
from .traced_view import run_on_traced_values
from .virtual_tensor import ALL_ROWS, DerivedTensor, VirtualTensor

aten = torch.ops.aten


class QuantizedParameter(VirtualTensor):
    """Reading it dequantizes, and writing to it quantizes the rows that changed.

    Its shape is the float module's: that of `quantized`, with trailing ones (a convolution) or transposed.
    """

    is_transposed: bool
    _is_traced = False

    @staticmethod
    def __new__(
        cls,
        source: QuantizedWeight | Tensor,
        like: Tensor | None = None,
        is_transposed: bool = False,
        strides: Sequence[int] | None = None,
        **_: Any,
    ) -> Any:
        """`like` gives the shape and dtype. accelerate passes a tensor, in `type(parameter)(tensor, ...)`."""
        if isinstance(source, QuantizedParameter):
            return cls(source.quantized, source, source.is_transposed, source.stride())
        if isinstance(source, Tensor):
            return torch.nn.Parameter(source, requires_grad=False)
        shape, dtype = (source.shape, torch.float32) if like is None else (like.shape, like.dtype)
        parameter = make_wrapper(cls, shape, dtype, source.device, strides)
        parameter.quantized, parameter.is_transposed = source, is_transposed
        mark_as_parameter(parameter)
        return parameter

    # Tracers find a subclass's tensors by attribute name. Dynamo's guards read these, and call the method below, in
    # every compiled call, so they avoid Python frames.
    descriptor = property(attrgetter("quantized.descriptor"))
    packed = property(attrgetter("quantized.packed"))
    row_sums = property(attrgetter("quantized.row_sums"))
    input_factors = property(attrgetter("quantized.input_factors"))
    input_scale = property(attrgetter("quantized.input_scale"))
    input_zero_point = property(attrgetter("quantized.input_zero_point"))
    input_permutation = property(attrgetter("quantized.input_permutation"))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        fields = vars(self.quantized)
        names = [name for name in TENSOR_FIELDS if fields[name] is not None]
        format_fields = tuple(vars(fields["format"]).values())
        settings = (format_fields, fields["shape"], fields["input_flags"])
        return names, (*settings, self.dtype, self.is_transposed, fields["packed"].device.type)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Any) -> Tensor:
        format_fields, *settings, dtype, is_transposed, packed_device = context
        settings = [WeightFormat(*format_fields), *settings]
        device = tensors["packed"].device
        # diffusers offloads by moving the inner tensors, but each device type has its own packed layout.
        needs_repacking = device.type != packed_device and "meta" not in (device.type, packed_device)
        if needs_repacking:
            tensors = {name: tensor.to(packed_device) for name, tensor in tensors.items()}
        quantized = QuantizedWeight(*settings, **tensors)  # type: ignore[arg-type]
        parameter = make_wrapper(QuantizedParameter, shape, dtype, device, strides)
        parameter.quantized, parameter.is_transposed = (
            quantized.to(device) if needs_repacking else quantized,
            is_transposed,
        )
        return parameter

    def read(self, rows: slice = ALL_ROWS) -> Tensor:
        if not self.is_transposed:
            values = self.quantized.dequantize(self.dtype, rows)
            return values.view(len(values), *self.shape[1:])
        if self.dim() == 2:
            return self.quantized.dequantize(self.dtype).T[rows].contiguous()
        return self.quantized.dequantize(self.dtype, rows).mT.contiguous()

    def write(self, values: Tensor) -> None:
        self.quantized.assign(requantize(self.quantized, self.view_as_matrix(values)))

    def view_as_matrix(self, values: Tensor) -> Tensor:
        """From this parameter's layout to [..., N, K]."""
        return values.mT if self.is_transposed else values.flatten(len(self.quantized.shape) - 1)

    def set_data(self, values: Tensor) -> None:
        """As for any parameter, `values` may have another shape, dtype or device."""
        if isinstance(values, QuantizedParameter) and values.quantized is self.quantized:
            replacement = values
        else:
            replacement = self.quantize_like(values)
        if not try_set_metadata(self, replacement):
            raise RuntimeError(f"data is on device {values.device}; accepted: a device like {self.device}")
        self.quantized, self.is_transposed = replacement.quantized, replacement.is_transposed

    def quantize_like(self, values: Tensor) -> QuantizedParameter:
        """A new parameter for `values`, with this one's format and input transform."""
        if isinstance(values, QuantizedParameter) and values.is_transposed == self.is_transposed:
            return QuantizedParameter(values)
        if not values.is_floating_point() or values.dim() != self.dim():
            raise ValueError(
                f"the new weight is {values.dtype} {list(values.shape)}; accepted: a float tensor of rank {self.dim()}"
            )
        plain = values.read() if isinstance(values, VirtualTensor) else values.detach()
        return QuantizedParameter(requantize(self.quantized, self.view_as_matrix(plain)), values, self.is_transposed)

    def apply_conversion(self, convert: Callable[[Tensor], Tensor]) -> QuantizedParameter:
        """For `nn.Module._apply`: follows `convert` to its device and float dtype, but casts no stored tensor.

        Where torch allows it the object stays the same, and so stays tied.
        """

        def move(tensor: Tensor) -> Tensor:
            moved = convert(tensor.flatten())
            return moved.view(tensor.shape) if moved.dtype == tensor.dtype else tensor.to(moved.device)

        target = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        quantized = self.quantized.map_tensors(move, target.device)
        if quantized.device == self.device and quantized.packed.is_set_to(self.packed):
            quantized = self.quantized  # state entries taken earlier keep referring to it
        like = torch.empty(self.shape, dtype=target.dtype, device="meta")
        converted = QuantizedParameter(quantized, like, self.is_transposed)
        if not try_set_metadata(self, converted):
            return converted
        self.quantized = quantized
        return self

    def run_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in (aten.detach.default, aten.alias.default):
            return QuantizedParameter(self)
        is_matrix = self.dim() == len(self.quantized.shape) == 2
        is_transposition = is_matrix and (
            op is aten.t.default or (op in _TRANSPOSITIONS and _swaps_dimensions(op, args))
        )
        if self.is_weight_matrix and (indices := _get_row_indices(op, args)) is not None:
            return gather_rows(self, indices, self.dtype)
        if type(self.packed) is not Tensor:  # being traced, which needs a view to be a plain or a traceable tensor
            if is_transposition:
                like = torch.empty(self.shape[::-1], dtype=self.dtype, device="meta")
                return QuantizedParameter(self.quantized, like, not self.is_transposed, self.stride()[::-1])
            return run_on_traced_values(op, args, kwargs, VirtualTensor, lambda tensor: tensor.read())
        if op is aten._to_copy.default and kwargs.get("dtype", self.dtype) == self.dtype:
            device = kwargs.get("device") or self.device
            return QuantizedParameter(self.quantized.to(device), self, self.is_transposed)
        if op is aten.copy_.default and self._has_layout_of(args[1]):
            self.quantized.assign(args[1].quantized.to(self.device))
            return self
        return self._transpose() if is_transposition and not self.is_transposed else NotImplemented

    def _has_layout_of(self, other: Any) -> bool:
        is_quantized = isinstance(other, QuantizedParameter)
        return is_quantized and (other.shape, other.is_transposed) == (self.shape, self.is_transposed)

    def _transpose(self) -> DerivedTensor:
        like = torch.empty(self.shape, dtype=self.dtype, device="meta").T
        view = _TransposedWeight(
            like, self.device, self.quantized, lambda rows: self.read().T[rows], lambda t: self.write(t.T)
        )
        view.is_linear_operand, view.parameter = True, self
        return view

    @property
    def is_linear_operand(self) -> bool:  # type: ignore[override]
        return self.is_transposed and self.dim() == 2

    @property
    def is_weight_matrix(self) -> bool:  # type: ignore[override]
        return not self.is_transposed and self.dim() == len(self.quantized.shape) == 2

    # Integers cannot be trained: `model.requires_grad_()` unfreezes the other parameters only.
    requires_grad = property(lambda self: False, lambda self, value: None)

    def requires_grad_(self, mode: bool = True) -> QuantizedParameter:
        return self

    # Tools that add up a model's size get the stored bytes.
    nbytes = property(lambda self: self.quantized.nbytes)

    def element_size(self) -> int:
        return 1

    # The address identifies tied weights. It holds no float array, so code that reads memory must first copy.
    def data_ptr(self) -> int:
        return self.packed.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.packed.untyped_storage()

    def is_contiguous(self, *_: Any, **__: Any) -> bool:
        return False

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        return self.read()

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedParameter:
        with creating_persistent_tensors():
            return QuantizedParameter(copy.deepcopy(self.quantized, memo), self, self.is_transposed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The state is device-independent, so `map_location` can move it to another kind of device."""
        state = {key: t.item() if key in SETTING_KEYS else t for key, t in self.quantized.get_state().items()}
        return load_parameter, (state, self.quantized.shape, tuple(self.shape), self.dtype, self.is_transposed)


class _TransposedWeight(DerivedTensor):
    parameter: QuantizedParameter

    def run_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return QuantizedParameter(self.parameter) if op is aten.t.default else NotImplemented


def load_parameter(
    state: dict[str, Any],
    matrix_shape: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    is_transposed: bool,
) -> QuantizedParameter:
    """Pickles name this function, so its module, name and arguments are part of the saved format."""
    for key in state.keys() & SETTING_KEYS:
        state[key] = torch.tensor(
            state[key], dtype=torch.bool if type(state[key]) is bool else torch.int32, device="cpu"
        )
    like = torch.empty(shape, dtype=dtype, device="meta")
    return QuantizedParameter(QuantizedWeight.from_state(state, matrix_shape), like, is_transposed)


torch.serialization.add_safe_globals([load_parameter])
_TRANSPOSITIONS = (aten.transpose.int, aten.permute.default)


def _swaps_dimensions(op: Any, args: Any) -> bool:
    return args[1] % 2 != args[2] % 2 if op is aten.transpose.int else args[1][0] % 2 == 1


def _get_row_indices(op: Any, args: Any) -> Tensor | None:
    """The indices of an operator that gathers rows of its first argument."""
    if op is aten.embedding.default:
        return args[1]
    if op is aten.index_select.default and args[1] == 0 and args[2].dim() == 1:
        return args[2]
    if op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype in (torch.int32, torch.int64):
        indices = args[1][0].to(args[0].device)
        return indices.where(indices >= 0, indices + len(args[0]))
    return None
