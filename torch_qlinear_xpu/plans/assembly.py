"""Gives a program's buffers their columns, and builds native plans from its instructions."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_compat.dispatch import disable_dispatch_modes
from .fusion import fuse_instructions, remove_unused_instructions
from .instructions import (
    BUFFER_SHIFT,
    Attention,
    Columns,
    Experts,
    Instruction,
    Linear,
    ModuleCall,
    Program,
    RowInstruction,
    RowOperation,
    ScratchTensor,
    get_buffers,
)

plan_ops = torch.ops.qlinear_xpu_plan
_CACHE_LINE_FLOATS = 16
_MAX_ROW_PROGRAM_TENSORS = 8


@dataclass(eq=False)
class BlockPlan:
    """Leaves its result where it found its input, at the start of each row, so that plans can follow each other."""

    parts: list[int | ModuleCall]  # the handles of native plans, and what runs in PyTorch between them
    width: int
    # Those whose keys and values are outside the rows. Each has two slots, after those of the arguments.
    cached_attentions: list[Attention]
    scratch_tensors: list[ScratchTensor]  # their slots come last
    returned_slots: tuple[int, ...] | None
    can_skip_padding: bool


def _allocate_columns(instructions: list[Instruction]) -> int:
    """Replaces virtual columns in place, and returns the row's width. The first buffer is the hidden states."""
    last_uses = {b: i for i, each in enumerate(instructions) for b in get_buffers(each.sources + each.targets)}
    offsets, width = np.zeros(max(last_uses) + 1, np.int64), 0
    live: dict[int, tuple[int, int]] = {}
    for index, instruction in enumerate(instructions):
        for target in instruction.targets:
            buffer, start = int(target[0]) >> BUFFER_SHIFT, 0
            if buffer not in live:
                size = -(-len(target) // _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
                for begin, end in sorted(live.values()):
                    start = start if start + size <= begin else end
                live[buffer], offsets[buffer], width = (start, start + size), start, max(width, start + size)
        live = {buffer: extent for buffer, extent in live.items() if last_uses[buffer] > index}
    for instruction in instructions:
        for columns in (instruction.sources, instruction.targets):
            columns[:] = [offsets[each >> BUFFER_SHIFT] + (each & (1 << BUFFER_SHIFT) - 1) for each in columns]
    # An odd number of cache lines spreads consecutive rows over the cache sets.
    return width | _CACHE_LINE_FLOATS


def _split_into_segments(target: Columns, left: Columns, right: Columns) -> list[int]:
    """Runs within which both operands have constant strides, as the fields of csrc/core/row_program.h's Segment."""
    steps = np.diff([left, right])
    changes = np.append(np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1, len(target) - 1)
    fields, start = [], 0
    while start < len(target):
        is_last = start == len(target) - 1
        end = start if is_last else changes[np.searchsorted(changes, start, "right")]
        strides = (0, 0) if is_last else steps[:, start]
        fields += [target[start], end + 1 - start, left[start], strides[0], right[start], strides[1]]
        start = end + 1
    return [*map(int, fields)]


def _list_functions(functions: list[tuple[str, float, float]]) -> tuple[list[str], list[float]]:
    return [name for name, *_ in functions], [float(value) for _, *values in functions for value in values]


def _add_row_program(plan: tuple[Tensor, int], instructions: list[RowInstruction]) -> None:
    fields: list[int] = []
    segments: list[int] = []
    operands: list[Any] = []
    for each in instructions:
        first_source, first_target = (int(columns[0][0]) if columns else 0 for columns in (each.sources, each.targets))
        count, group_size, tensor_index = len((each.targets or each.sources)[0]), 0, len(operands)
        if each.operand is not None:
            operands.append(each.operand)
        if each.operation is RowOperation.MEAN:
            group_size = len(each.sources[0]) // count
        elif each.operation is RowOperation.PRODUCT:
            group_size = len(each.sources[0])
        elif each.operation is RowOperation.TOP_K:
            count, group_size = count // 2, len(each.sources[0])
        elif each.operation >= RowOperation.COPY:
            first_source = len(segments) // 6
            segments += _split_into_segments(*each.targets, *each.sources)
            count = len(segments) // 6 - first_source
        fields += [int(each.operation), first_target, first_source, count, group_size, tensor_index]
    weights = [operand if isinstance(operand, Tensor) else None for operand in operands]
    slots = [-1 if isinstance(operand, Tensor) else operand for operand in operands]
    plan_ops.add_row_program(
        *plan, fields, *_list_functions([i.function for i in instructions]), segments, weights, slots
    )


def _add_linear(plan: tuple[Tensor, int], linear: Linear) -> None:
    weights = [layer.weight for layer in linear.layers]
    formats, out_features, in_features, flags = zip(*(weight.descriptor for weight in weights), strict=True)
    plan_ops.add_linear(
        *plan,
        int(linear.sources[0][0]),
        in_features[0],
        flags[0],
        weights[0].input_factors,
        [weight.packed for weight in weights],
        formats,
        out_features,
        [layer.bias for layer in linear.layers],
        [weight.row_sums for weight in weights],
        [int(target[0]) for target in linear.targets * (2 if linear.is_gated else 1)],
        *_list_functions([layer.post_op for layer in linear.layers]),
        linear.is_gated,
    )


def _add_experts(plan: tuple[Tensor, int], experts: Experts, first_slot: int) -> None:
    weight, bias = experts.layers[0].weight, experts.layers[0].bias
    plan_ops.add_experts(
        *plan, first_slot, weight.packed, *weight.descriptor, bias, weight.row_sums, weight.input_factors
    )


def _add_attention(plan: tuple[Tensor, int], attention: Attention, cache_slot: int) -> None:
    columns = [int(each[0]) for each in attention.sources + attention.targets]
    if attention.cross_inputs:
        columns[1:1] = -1, -1
    options = attention.scale, attention.soft_cap, attention.is_causal, attention.sinks
    slots = attention.bias_slot, attention.mask_slot, cache_slot
    plan_ops.add_attention(*plan, *columns, *attention.head_counts, *attention.depths, *options, *slots)


def _add_steps(
    plan: tuple[Tensor, int],
    instructions: list[Instruction],
    cache_slots: dict[Attention, int],
    first_scratch_slot: int,
) -> None:
    pending: list[RowInstruction] = []
    for instruction in [*instructions, None]:
        is_full = sum(each.operand is not None for each in pending) == _MAX_ROW_PROGRAM_TENSORS
        if pending and (is_full or not isinstance(instruction, RowInstruction)):
            _add_row_program(plan, pending)
            pending = []
        match instruction:
            case RowInstruction():
                pending.append(instruction)
            case Linear():
                _add_linear(plan, instruction)
            case Experts():
                _add_experts(plan, instruction, first_scratch_slot + instruction.first_scratch_index)
            case Attention():
                _add_attention(plan, instruction, cache_slots.get(instruction, -1))


def _destroy_plan(anchor: Tensor, handle: int) -> None:
    """The garbage collector may call this under any dispatch mode."""
    with disable_dispatch_modes():
        plan_ops.destroy(anchor, handle)


def assemble_plan(program: Program, argument_slot_end: int, device: torch.device) -> BlockPlan:
    instructions = fuse_instructions(remove_unused_instructions(program.instructions))
    hidden, result = instructions[0].targets[0], instructions[-1].sources[0]
    if len(result) == len(hidden) and get_buffers([result]) != get_buffers([hidden]):
        instructions.append(RowInstruction([result, result], [hidden], RowOperation.COPY))
    attentions = [each for each in instructions if isinstance(each, Attention)]
    cached = [each for each in attentions if each.cache_index is not None or each.cross_inputs]
    first_scratch_slot, scratch_tensors = argument_slot_end + 2 * len(cached), []
    for each in instructions:
        if isinstance(each, RowInstruction) and isinstance(each.operand, ScratchTensor):
            scratch_tensors.append(each.operand)
            each.operand = first_scratch_slot + each.operand.index
    can_skip_padding = (
        bool(attentions) and not (cached or scratch_tensors) and all(a.mask_slot >= 0 for a in attentions)
    )
    cache_slots = {attention: argument_slot_end + 2 * index for index, attention in enumerate(cached)}
    block_plan = BlockPlan(
        [], _allocate_columns(instructions), cached, scratch_tensors, program.returned_slots, can_skip_padding
    )

    anchor = torch.empty(0, device=device)
    for is_call, group in itertools.groupby(instructions, lambda each: isinstance(each, ModuleCall)):
        if is_call:
            block_plan.parts += group  # type: ignore[arg-type]
            continue
        handle = plan_ops.create(anchor, block_plan.width, first_scratch_slot + len(scratch_tensors))
        weakref.finalize(block_plan, _destroy_plan, anchor, handle).atexit = False
        _add_steps((anchor, handle), list(group), cache_slots, first_scratch_slot)
        block_plan.parts.append(handle)
    return block_plan
