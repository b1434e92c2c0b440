"""Runs a sequence of plans: gathers their tensors, and makes the native calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.dispatch import tree_leaves, tree_map
from .assembly import BlockPlan, plan_ops
from .block_arguments import BlockArguments
from .cross_attention import get_cross_heads
from .instructions import FIRST_ARGUMENT_SLOT, ModuleCall, ScratchTensor, TokenLayout
from .kv_cache import extend_cache, get_self_attention_cache
from .padding import get_token_ranges

# More tokens than this go through all the blocks a few sequences at a time, so that their rows stay in the cache.
_TOKENS_PER_THREAD = 256

type PlanCall = tuple[BlockPlan, BlockArguments | None]
type NativeCall = tuple[list[int], list[int]]  # the plans' handles and their slots


def _gather_tensors(
    hidden: Tensor, calls: Sequence[PlanCall], outputs: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[NativeCall | ModuleCall]]:
    """Also extends the KV caches."""
    tensors, input_index, token_count = [hidden], 0, hidden.shape[1]
    handles: list[int] = []
    slots: list[int] = []
    parts: list[NativeCall | ModuleCall] = [(handles, slots)]
    bound_arguments: dict[Any, tuple[range, Any]] = {None: (range(0), None)}
    scratch_indices: dict[ScratchTensor, int] = {}
    for (plan, arguments), output in zip(calls, outputs, strict=True):
        if arguments not in bound_arguments and arguments:
            indices = range(len(tensors), len(tensors) + len(arguments.tensors))
            bound_arguments[arguments] = indices, get_self_attention_cache(arguments.cache)
            tensors += arguments.tensors
        argument_indices, cache = bound_arguments[arguments]
        plan_slots = [input_index, -1 if output is None else len(tensors), *argument_indices]
        if output is not None:
            tensors.append(output)
        for attention in plan.cached_attentions:
            plan_slots += (len(tensors), len(tensors) + 1)
            if arguments and attention.cross_inputs:
                encoder_output = arguments.tensors[attention.cross_inputs.slot - FIRST_ARGUMENT_SLOT]
                tensors += get_cross_heads(arguments.cache, attention, encoder_output)
            else:
                tensors += extend_cache(cache, attention, hidden, token_count)
        for scratch in plan.scratch_tensors:
            if scratch not in scratch_indices:
                scratch_indices[scratch] = len(tensors)
                tensors.append(hidden.new_empty(len(hidden), token_count, scratch.size, dtype=torch.float32))
            plan_slots.append(scratch_indices[scratch])
        for part in plan.parts:
            if isinstance(part, int):
                handles.append(part)
                slots += plan_slots
            else:
                handles, slots = [], []
                parts += part, (handles, slots)
        input_index = -1
    return tensors, parts


def run_plans(hidden: Tensor, calls: Sequence[PlanCall], outputs: Sequence[Tensor | None]) -> None:
    """Each plan's input is the result of the one before. Only the outputs that are given are written."""
    tensors, parts = _gather_tensors(hidden, calls, outputs)
    (batch_size, token_count, _), width = hidden.shape, max(plan.width for plan, _ in calls)
    token_ranges = get_token_ranges(hidden) if all(plan.can_skip_padding for plan, _ in calls) else []
    for output in outputs if token_ranges else ():
        if output is not None:
            output.zero_()

    chunk_count = 1
    # Experts, planned or not, need many tokens to use each of their weights more than once.
    if batch_size > 1 and len(parts) == 1 and hidden.is_cpu and not any(plan.scratch_tensors for plan, _ in calls):
        chunk_count = max(1, batch_size * token_count // (_TOKENS_PER_THREAD * torch.get_num_threads()))
    chunk_size = -(-batch_size // chunk_count)
    rows = hidden.new_empty(chunk_size, token_count, width, dtype=torch.float32)
    if chunk_size == batch_size:
        return _run_parts(parts, rows, tensors, token_ranges)
    for begin in range(0, batch_size, chunk_size):
        end = min(begin + chunk_size, batch_size)
        chunks = [tensor[begin:end] if len(tensor) == batch_size else tensor for tensor in tensors]
        _run_parts(parts, rows[: end - begin], chunks, token_ranges[2 * begin : 2 * end])


def _run_parts(
    parts: list[NativeCall | ModuleCall], rows: Tensor, tensors: list[Tensor], token_ranges: list[int]
) -> None:
    for part in parts:
        if isinstance(part, ModuleCall):
            _call_module(part, rows, token_ranges)
        elif len(parts) == 1:
            plan_ops.run.default(rows, part[0], tensors, part[1], token_ranges)
        else:  # each of many calls gets only the tensors that it uses
            handles, slots = part
            indices = {index: position for position, index in enumerate({*slots} - {-1})}
            used_tensors = [tensors[index] for index in indices]
            plan_ops.run.default(rows, handles, used_tensors, [indices.get(i, -1) for i in slots], token_ranges)


def _call_module(call: ModuleCall, rows: Tensor, token_ranges: list[int]) -> None:
    if token_ranges:
        rows = rows.flatten(0, 1)[None, : sum(token_ranges[1::2]) - sum(token_ranges[::2])]
    sources, (batch_size, token_count, _) = iter(call.sources), rows.shape

    def get_view(columns: Any) -> Tensor:
        return rows.narrow(2, int(columns[0]), len(columns))

    def make_argument(leaf: Any) -> Any:
        if not isinstance(leaf, TokenLayout):
            return leaf
        leading_shape = (batch_size * token_count,) if leaf.is_flat else (batch_size, token_count)
        values = get_view(next(sources)).to(leaf.dtype, memory_format=torch.contiguous_format, copy=True)
        return values.view(*leading_shape, *leaf.trailing_shape)

    args, kwargs = tree_map(make_argument, call.arguments)
    with torch.no_grad():
        results = tree_leaves(call.module(*args, **kwargs))
        for index, target in zip(call.output_indices, call.targets, strict=True):
            get_view(target).copy_(results[index].reshape(batch_size, token_count, -1))
