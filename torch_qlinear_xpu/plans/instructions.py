"""A traced block as instructions over one row of float32 values per token.

Until assembly, a column is virtual: each result has a buffer of its own, whose index is in the high bits.
"""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..weight import QuantizedWeight

BUFFER_SHIFT = 22
# The slots that every plan has: the block's input, unless it is in the rows already, and its output, if it is needed.
INPUT_SLOT, OUTPUT_SLOT, FIRST_ARGUMENT_SLOT = 0, 1, 2

type ScalarFunction = tuple[str, float, float]  # as `eltwise` takes it: name, alpha, beta
type Columns = np.ndarray
IDENTITY: ScalarFunction = ("none", 0.0, 0.0)


class UnsupportedError(Exception):
    """A block does something that plans cannot express. The text says what."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.callable_modules: list[nn.Module] = []  # those around the cause that could run in PyTorch, innermost first


class RowOperation(enum.IntEnum):
    """In the order of csrc/core/row_program.h."""

    LOAD = 0
    STORE = enum.auto()
    FUNCTION = enum.auto()
    MEAN = enum.auto()
    PRODUCT = enum.auto()
    TOP_K = enum.auto()
    COPY = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()


@dataclass(eq=False)
class Instruction:
    sources: list[Columns]
    targets: list[Columns]  # each is a whole buffer


@dataclass(frozen=True)
class ScratchTensor:
    """A float32 tensor [batch, token, size] outside the rows. All blocks share it."""

    index: int
    size: int


@dataclass(eq=False)
class RowInstruction(Instruction):
    operation: RowOperation
    function: ScalarFunction = IDENTITY
    operand: Tensor | ScratchTensor | int | None = None  # of a load, store or product; a number is a slot


@dataclass
class LinearLayer:
    weight: QuantizedWeight
    bias: Tensor | None
    post_op: ScalarFunction = IDENTITY


@dataclass(eq=False)
class Linear(Instruction):
    """Layers that share one source. Each has a target, unless they are a gated pair, whose product is the target."""

    layers: list[LinearLayer]
    is_gated: bool = False


@dataclass(eq=False)
class Experts(Instruction):
    """Has no columns: stores before it and a load after it move its operands."""

    layers: list[LinearLayer]  # one, which is a stack
    first_scratch_index: int  # of the input; the expert indices and the output follow


@dataclass(frozen=True)
class CrossInputs:
    """Keys and values that are projections of an encoder's output."""

    slot: int
    projections: tuple[nn.Module, ...]


@dataclass(eq=False)
class Attention(Instruction):
    """The sources are the query and, unless it has `cross_inputs`, the key and the value."""

    head_counts: tuple[int, int]  # of the query and the key
    depths: tuple[int, int]  # of the key and the value
    scale: float
    soft_cap: float
    is_causal: bool
    sinks: Tensor | None
    bias_slot: int
    mask_slot: int
    cache_index: int | None
    cache_dtype: torch.dtype
    cross_inputs: CrossInputs | None


@dataclass(frozen=True)
class TokenLayout:
    """Stands for a tensor [batch, token, ...] or, if it is flat, [batch * token, ...]."""

    is_flat: bool
    trailing_shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class ModuleCall(Instruction):
    """Runs in PyTorch. Each `TokenLayout` among its arguments is a source."""

    module: nn.Module
    arguments: Any  # (args, kwargs)
    output_indices: list[int]  # for each target, its index among the leaves of the result


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    # If the block returns a tuple: for each item after the first, the slot of the argument that it is, or -1 for None.
    returned_slots: tuple[int, ...] | None = None


def get_buffers(columns: list[Columns]) -> set[int]:
    return {buffer for each in columns for buffer in np.flatnonzero(np.bincount(each >> BUFFER_SHIFT)).tolist()}
