"""Tensors without storage, whose values are computed when read and handed to their owner when written."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.dispatch import is_composite, tree_leaves
from .._torch_compat.tensor_subclass import (
    DISABLED_TORCH_FUNCTION,
    get_written_arguments,
    make_wrapper,
    tree_map_only,
)
from ..weight import QuantizedWeight
from ..weight_functions import apply_linear, multiply_by_weight

aten = torch.ops.aten
ALL_ROWS = slice(None)


class VirtualTensor(Tensor):
    """Runs any operator on materialized values. Views stay virtual, so a write through one is never lost."""

    __torch_function__ = DISABLED_TORCH_FUNCTION  # type: ignore[assignment]

    quantized: QuantizedWeight  # which the values come from
    is_linear_operand = False  # whether x @ self is the linear layer of `quantized`
    is_weight_matrix = False  # whether self is `quantized` as an [N, K] matrix

    def read(self, rows: slice = ALL_ROWS) -> Tensor:
        """A plain copy of a slice of the first dimension."""
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def run_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Lets a subclass take over an operator whose first argument it is."""
        return NotImplemented

    # These methods access a tensor's memory without calling an operator.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False  # a write to it would not reach the weight
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.set_data(values)

    def set_data(self, values: Tensor) -> None:
        self.copy_(values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], VirtualTensor) else None
        if first is not None and (result := first.run_operator(op, args, kwargs)) is not NotImplemented:
            return result
        if is_composite(op):  # under inference_mode these arrive whole
            return op.decompose(*args, **kwargs)
        if (result := _run_linear(op, args, kwargs)) is not None:
            return result
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} cannot change the layout of a quantized weight; accepted: its out-of-place form")
        if op.is_view and first is not None:
            return _make_views(op, first, args[1:], kwargs)
        return _run_materialized(op, args, kwargs)


class DerivedTensor(VirtualTensor):
    """A state entry of a quantized weight, or a view of another virtual tensor. Copies of it are plain tensors."""

    _read: Callable[[slice], Tensor]
    _write: Callable[[Tensor], None]
    _snapshot: tuple[int, Tensor] | None = None

    @staticmethod
    def __new__(
        cls,
        like: Tensor,
        device: torch.device,
        quantized: QuantizedWeight,
        read: Callable[[slice], Tensor],
        write: Callable[[Tensor], None],
    ) -> DerivedTensor:
        tensor = make_wrapper(cls, like.shape, like.dtype, device, like.stride())
        tensor.quantized, tensor._read, tensor._write = quantized, read, write
        return tensor

    def read(self, rows: slice = ALL_ROWS) -> Tensor:
        return self._read(rows)

    def write(self, values: Tensor) -> None:
        self._write(values)

    def _get_snapshot(self) -> Tensor:
        """Kept, because a caller such as safetensors uses its address after the call has returned."""
        if self._snapshot is None or self._snapshot[0] != self.quantized.version:
            self._snapshot = self.quantized.version, _copy_strides(self.read(), self)
        return self._snapshot[1]

    def data_ptr(self) -> int:
        return self._get_snapshot().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._get_snapshot().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().contiguous().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.read(), memo)


def _copy_strides(values: Tensor, like: Tensor) -> Tensor:
    """View operators compute offsets from the strides that the virtual tensor reports."""
    if values.stride() == like.stride() or 0 in like.stride():
        return values
    return values.new_empty_strided(like.shape, like.stride()).copy_(values)


def _run_linear(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`F.linear(x, weight)` and `x @ weight.T` run the integer kernel, and their backward pass runs in blocks."""
    if op not in (aten.mm.default, aten.addmm.default) or kwargs:
        return None
    *addends, x, operand = args
    if any(isinstance(t, VirtualTensor) for t in (x, *addends)):
        return None
    if operand.is_weight_matrix and not addends and x.dtype == operand.dtype != torch.float64:
        return multiply_by_weight(operand.quantized, x) if x.shape[1:] == operand.shape[:1] else None
    if not operand.is_linear_operand:
        return None
    if addends and addends[0].shape != operand.shape[1:]:
        return apply_linear(operand.quantized, x, None) + addends[0]
    return apply_linear(operand.quantized, x, addends[0] if addends else None)


def _run_materialized(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[int, Tensor] = {}

    def materialize(tensor: VirtualTensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.read()
        return copies[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(VirtualTensor, materialize, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for tensor in tree_leaves(get_written_arguments(op, args, kwargs)):
        if isinstance(tensor, VirtualTensor):
            tensor.write(copies[id(tensor)])
            result = tensor if result is copies[id(tensor)] else result
    return result


def _get_selected_rows(op: Any, row_count: int, args: Any) -> slice | None:
    """The range of the first dimension that a view needs, if the view is no more than that range."""
    if op is aten.select.int and args[0] == 0:
        return slice(args[1] % row_count, args[1] % row_count + 1)
    if op is aten.slice.Tensor and args[:1] == (0,) and args[3:] in ((), (1,)):
        start, stop, _ = slice(*(*args[1:], None, None)[:2]).indices(row_count)
        return slice(start, max(start, stop))
    return None


def _make_views(op: Any, source: VirtualTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    layouts = op(torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta"), *args, **kwargs)

    def apply_view(values: Tensor) -> Any:
        return op(_copy_strides(values, source), *args, **kwargs)

    def make_view(layout: Tensor, read: Callable[[], Tensor], select: Callable[[Any], Tensor]) -> DerivedTensor:
        def write(values: Tensor) -> None:
            whole = _copy_strides(source.read(), source)
            select(apply_view(whole)).copy_(values)
            source.write(whole)

        return DerivedTensor(
            layout, source.device, source.quantized, lambda rows: read() if rows == ALL_ROWS else read()[rows], write
        )

    if op in (aten.detach.default, aten.alias.default):
        view = DerivedTensor(layouts, source.device, source.quantized, source.read, source.write)
        view.is_linear_operand = source.is_linear_operand
        return view
    if isinstance(layouts, Tensor):
        if (rows := _get_selected_rows(op, len(source) if source.dim() else 0, tuple(args))) is not None:
            return make_view(layouts, lambda: source.read(rows).view(layouts.shape), lambda view: view)
        return make_view(layouts, lambda: apply_view(source.read()), lambda view: view)

    # The pieces share one copy of the values, so that reading all of them takes linear time.
    read_pieces = functools.lru_cache(1)(lambda version: apply_view(source.read()))
    return [
        make_view(layout, lambda i=i: read_pieces(source.quantized.version)[i].clone(), lambda views, i=i: views[i])  # type: ignore[misc]
        for i, layout in enumerate(layouts)
    ]
