"""vmap: one call if the batch dimension only adds rows, or else one call for each sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.dispatch import OpOverload, get_schema, tree_leaves, tree_map


def _select_sample(argument: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, list | tuple):
        return [_select_sample(*pair, index) for pair in zip(argument, dim, strict=True)]
    return argument if dim is None else argument.select(dim, index)


def _fold_into_rows(
    args: Sequence[Any], dims: Sequence[Any], row_indices: list[int], batch_size: int
) -> list[Any] | None:
    """The arguments of a single call whose first dimension is the batch, or None if there is no such call."""
    rows = {
        index: arg.expand(batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        for index, (arg, dim) in enumerate(zip(args, dims, strict=True))
        if index in row_indices and isinstance(arg, Tensor) and (arg.dim() > 0)
    }
    other_dims = tree_leaves([dim for index, dim in enumerate(dims) if index not in rows])
    if not rows or any(dim is not None for dim in other_dims):
        return None
    leading_shapes = [tensor.shape[:-1] for tensor in rows.values()]
    if not all(shape and shape == leading_shapes[0] for shape in leading_shapes):
        return None
    return [rows.get(index, arg) for index, arg in enumerate(args)]


def register_batching(library: torch.library.Library, op: OpOverload, row_arguments: tuple[str, ...]) -> None:
    schema = get_schema(op)
    row_indices = [index for index, argument in enumerate(schema.arguments) if argument.name in row_arguments]

    def run_batched(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        if (folded := _fold_into_rows(args, dims, row_indices, info.batch_size)) is not None:
            return op(*folded), 0
        results = [op(*_select_sample(args, dims, index)) for index in range(info.batch_size)]
        return tree_map(lambda *samples: torch.stack(samples), *results), 0

    if not schema.is_mutable:  # torch's own fallback raises for the others
        torch.library.register_vmap(op, run_batched, lib=library)
