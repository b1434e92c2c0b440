"""The block Hadamard rotation that the quantizer applies on request, as a matrix product."""

import torch
from torch import Tensor

from ..ops.limits import ROTATION_BLOCK_SIZE, ROTATION_SIGNS


def _make_rotation_matrix(x: Tensor) -> Tensor:
    matrix = x.new_ones(1, 1)
    for _ in range(ROTATION_BLOCK_SIZE.bit_length() - 1):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    bit_indices = torch.arange(ROTATION_BLOCK_SIZE, device=x.device)[:, None]
    is_negated = torch.full_like(bit_indices, ROTATION_SIGNS) >> bit_indices & 1
    return matrix * (1 - 2 * is_negated) / ROTATION_BLOCK_SIZE**0.5


def rotate_blocks(x: Tensor, inverse: bool = False) -> Tensor:
    """Rotates each complete block of the last dimension. The remaining elements are unchanged."""
    block_count = x.shape[-1] // ROTATION_BLOCK_SIZE
    end, matrix = block_count * ROTATION_BLOCK_SIZE, _make_rotation_matrix(x)
    with torch.autocast(x.device.type, enabled=False):
        blocks = x[..., :end].unflatten(-1, (block_count, ROTATION_BLOCK_SIZE)) @ (matrix.T if inverse else matrix)
    return torch.cat([blocks.flatten(-2), x[..., end:]], -1)
