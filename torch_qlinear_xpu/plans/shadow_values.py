"""Emits instructions for arithmetic on shadow values.

A shadow has a tensor's shape, and holds for each element the token that it belongs to and its virtual column. Views,
slices and concatenations are applied to shadows unchanged, so any way of writing them needs no instruction and no rule.
"""

import functools
from typing import Any

import numpy as np

from .instructions import (
    BUFFER_SHIFT,
    Columns,
    Instruction,
    RowInstruction,
    RowOperation,
    ScalarFunction,
    UnsupportedError,
)

type Shadow = np.ndarray

# Tokens count from 1. A weight has token 0, and is loaded into every token's row.
_TOKEN_SHIFT = 44
_COLUMN_MASK = (1 << _TOKEN_SHIFT) - 1


def get_tokens(shadow: Shadow) -> np.ndarray:
    return shadow >> _TOKEN_SHIFT


def get_row_tokens(shadow: Shadow) -> np.ndarray:
    """With a last dimension of 1. Each row must lie within one token."""
    tokens = get_tokens(shadow)
    if (tokens != tokens[..., :1]).any():
        raise UnsupportedError("it reduces across tokens")
    return tokens[..., :1]


class InstructionEmitter:
    def __init__(self, token_count: int) -> None:
        self.token_count = token_count
        self.instructions: list[Instruction] = []
        self._buffer_count = 0

    def _group_by_token(self, tokens: np.ndarray) -> np.ndarray:
        """[token, element]: flat positions, in row-major order within each token."""
        counts = np.bincount(tokens.ravel(), minlength=self.token_count + 1)
        if tokens.size == 0 or (counts[0] != tokens.size and (counts[0] or (counts[1:] != counts[1]).any())):
            raise UnsupportedError("it treats tokens differently")
        return np.argsort(tokens.ravel(), kind="stable").reshape(1 if counts[0] else self.token_count, -1)

    def allocate(self, tokens: np.ndarray) -> tuple[Shadow, Columns]:
        """A new buffer, for a result whose elements belong to `tokens`."""
        positions = self._group_by_token(tokens)
        if positions.shape[1] >> BUFFER_SHIFT:
            raise UnsupportedError(f"it has {positions.shape[1]} values per token")
        columns = np.arange(positions.shape[1]) + (self._buffer_count << BUFFER_SHIFT)
        self._buffer_count += 1
        shadow = tokens.astype(np.int64).ravel() << _TOKEN_SHIFT
        shadow[positions] |= columns
        return shadow.reshape(tokens.shape), columns

    def _get_columns(self, shadow: Shadow, tokens: np.ndarray) -> Columns:
        own_tokens = get_tokens(shadow)
        columns = (shadow & _COLUMN_MASK).ravel()[self._group_by_token(tokens)]
        if ((own_tokens != tokens) & (own_tokens != 0)).any() or (columns != columns[0]).any():
            raise UnsupportedError("it mixes tokens outside attention")
        return columns[0]

    def emit_binary(self, operation: RowOperation, left: Shadow, right: Shadow) -> Shadow:
        operands = np.broadcast_arrays(left, right)
        tokens = np.asarray(np.maximum(*map(get_tokens, operands)))
        result, target = self.allocate(tokens)
        self.instructions.append(RowInstruction([self._get_columns(x, tokens) for x in operands], [target], operation))
        return result

    def make_contiguous(self, shadow: Shadow) -> Columns:
        """Consecutive columns that hold the values in row-major order."""
        columns = self._get_columns(shadow, get_tokens(shadow))
        if (np.diff(columns) == 1).all():
            return columns
        self.emit_binary(RowOperation.COPY, shadow, shadow)
        return self.instructions[-1].targets[0]

    def emit_function(self, function: ScalarFunction, shadow: Shadow) -> Shadow:
        source, (result, target) = self.make_contiguous(shadow), self.allocate(np.asarray(get_tokens(shadow)))
        self.instructions.append(RowInstruction([source], [target], RowOperation.FUNCTION, function))
        return result

    def emit_mean(self, shadow: Shadow) -> Shadow:
        """Over the last dimension, which remains with size 1."""
        source, (result, target) = self.make_contiguous(shadow), self.allocate(get_row_tokens(shadow))
        self.instructions.append(RowInstruction([source], [target], RowOperation.MEAN))
        return result

    def emit_sum(self, shadow: Shadow, dim: int) -> Shadow:
        """The dimension remains with size 1."""
        if dim % shadow.ndim == shadow.ndim - 1:
            return self.emit_function(("linear", shadow.shape[-1], 0.0), self.emit_mean(shadow))
        return functools.reduce(
            functools.partial(self.emit_binary, RowOperation.ADD), np.split(shadow, shadow.shape[dim], dim)
        )

    def emit_row_operation(self, operation: RowOperation, shadow: Shadow, size: int, weight: Any = None) -> Shadow:
        """One that turns a token's only row into `size` values."""
        source, (result, target) = self.make_contiguous(shadow), self.allocate(get_row_tokens(shadow).repeat(size, -1))
        if len(source) != shadow.shape[-1]:
            raise UnsupportedError(f"it applies {operation.name.lower()} to several rows per token")
        self.instructions.append(RowInstruction([source], [target], operation, operand=weight))
        return result

    def emit_normalization(self, x: Shadow, epsilon: float, is_centered: bool) -> Shadow:
        x = self.emit_binary(RowOperation.SUBTRACT, x, self.emit_mean(x)) if is_centered else x
        variance = self.emit_function(("linear", 1.0, epsilon), self.emit_mean(self.emit_function(("square", 0, 0), x)))
        return self.emit_binary(RowOperation.MULTIPLY, x, self.emit_function(("pow", 1.0, -0.5), variance))
