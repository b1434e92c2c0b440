"""The GGUF block types that have a weight format with the same values."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...quantization.external_weights import import_grouped_weight
from ...weight import QuantizedWeight

type DecodedBlocks = tuple[Tensor, Tensor, Tensor | None]  # values, scales, offsets; each [N, block count, ...]

_GROUP_SIZE = 32


def _read_half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16)


def _split_nibbles(data: Tensor) -> Tensor:
    """A run of bytes holds one run of values in its low halves, and the next in its high halves."""
    return torch.cat([data & 15, data >> 4], -1)


def _decode_q4_k(blocks: Tensor) -> DecodedBlocks:
    """Eight groups, whose 6-bit scales and minimums multiply two float16 values. float32 holds the products exactly."""
    scale_bytes, minimum_bytes, low_bits = blocks[..., 4:16].split(4, -1)
    scales = torch.cat([scale_bytes & 63, low_bits & 15 | scale_bytes >> 6 << 4], -1)
    minimums = torch.cat([minimum_bytes & 63, low_bits >> 4 | minimum_bytes >> 6 << 4], -1)
    values = _split_nibbles(blocks[..., 16:].unflatten(-1, (4, _GROUP_SIZE)))
    return values, _read_half(blocks, 0).float() * scales, -_read_half(blocks, 2).float() * minimums


# type name: (bytes per block, decoder)
BLOCK_TYPES: dict[str, tuple[int, Callable[[Tensor], DecodedBlocks]]] = {
    "Q4_0": (18, lambda blocks: (_split_nibbles(blocks[..., 2:]), _read_half(blocks, 0), None)),
    "Q4_1": (20, lambda blocks: (_split_nibbles(blocks[..., 4:]), _read_half(blocks, 0), _read_half(blocks, 2))),
    "Q8_0": (34, lambda blocks: (blocks[..., 2:].view(torch.int8), _read_half(blocks, 0), None)),
    "Q4_K": (144, _decode_q4_k),
}


def import_gguf_blocks(data: Tensor, type_name: str, float_activations: bool = False) -> QuantizedWeight:
    """`data` is uint8 [N, bytes per row], or [E, N, bytes per row] for experts."""
    block_bytes, decode = BLOCK_TYPES[type_name]
    parts = decode(data.unflatten(-1, (-1, block_bytes)))
    values, scales, offsets = (part if part is None else part.flatten(data.dim() - 1) for part in parts)
    if not all(part.isfinite().all() for part in (scales, offsets) if part is not None):
        raise ValueError(f"a {type_name} block has a scale that is NaN or infinite; accepted: finite scales")
    return import_grouped_weight(values, scales, offsets, _GROUP_SIZE, float_activations)  # type: ignore[arg-type]
