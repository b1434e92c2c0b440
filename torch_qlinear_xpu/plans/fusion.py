"""Merges instructions into the linear layers, whose epilogues and shared quantization make them nearly free."""

from collections import defaultdict

import numpy as np
import torch

from ..weight import QuantizedWeight
from .instructions import Instruction, Linear, RowInstruction, RowOperation, ScratchTensor, get_buffers


def remove_unused_instructions(instructions: list[Instruction]) -> list[Instruction]:
    """Attention may update the cache, a module may have any effect, and scratch tensors have consecutive slots."""
    kept, needed = [], set[int]()
    for instruction in reversed(instructions):
        has_scratch = isinstance(getattr(instruction, "operand", None), ScratchTensor)
        is_pure = isinstance(instruction, RowInstruction | Linear) and instruction.targets and not has_scratch
        if not is_pure or needed & get_buffers(instruction.targets) or instruction is instructions[0]:
            kept.append(instruction)
            needed |= get_buffers(instruction.sources)
    return kept[::-1]


def _quantize_input_alike(a: Linear, b: Linear) -> bool:
    def get_settings(weight: QuantizedWeight) -> tuple[object, ...]:
        return weight.format, weight.input_flags, weight.row_sums is None, weight.input_factors is None

    x, y = a.layers[0].weight, b.layers[0].weight
    return (
        np.array_equal(a.sources[0], b.sources[0])
        and get_settings(x) == get_settings(y)
        and (x.input_factors is None or torch.equal(x.input_factors, y.input_factors))  # type: ignore[arg-type]
    )


def fuse_instructions(instructions: list[Instruction]) -> list[Instruction]:
    users = defaultdict(list)
    for instruction in instructions:
        for buffer in get_buffers(instruction.sources):
            users[buffer].append(instruction)
    removed: set[Instruction] = set()

    def find_sole_user(linear: Linear, operation: RowOperation) -> RowInstruction | None:
        """One that reads the whole result, in order."""
        user, *others = users[get_buffers(linear.targets).pop()]
        if others or not isinstance(user, RowInstruction) or user.operation is not operation:
            return None
        return user if any(np.array_equal(source, linear.targets[0]) for source in user.sources) else None

    linears = [instruction for instruction in instructions if isinstance(instruction, Linear)]
    for linear in linears:
        if activation := find_sole_user(linear, RowOperation.FUNCTION):
            linear.layers[0].post_op, linear.targets = activation.function, activation.targets
            removed.add(activation)

    products = {linear: find_sole_user(linear, RowOperation.MULTIPLY) for linear in linears}
    for index, first in enumerate(linears):
        for later in linears[index + 1 :]:
            if removed & {first, later} or first.is_gated or not _quantize_input_alike(first, later):
                continue
            removed.add(later)
            first.layers += later.layers
            first.targets += later.targets
            if len(first.layers) == 2 and (product := products[first]) and product is products[later]:
                first.is_gated, first.targets = True, product.targets
                removed.add(product)
    return [instruction for instruction in instructions if instruction not in removed]
