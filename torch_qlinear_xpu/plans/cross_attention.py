"""Keys and values that come from an encoder's output. They are projected outside the plan, once for each cache."""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat.dispatch import get_operator_name
from .instructions import Attention, CrossInputs, UnsupportedError

# Unlike any traced token count, so that the two cannot be confused.
TRACED_ENCODER_LENGTH = 7


def _split_heads(projected: Tensor, head_count: int) -> Tensor:
    return projected.unflatten(2, (head_count, -1)).transpose(1, 2)


def _make_index_tensor(batch_size: int, width: int) -> Tensor:
    shape = torch.Size((batch_size, TRACED_ENCODER_LENGTH, width))
    return torch.arange(shape.numel(), dtype=torch.float32, device="cpu").view(shape)


class ProjectionTracker:
    """While a block is traced, a projection's elements hold their own indices, which shows how they are moved."""

    def __init__(self) -> None:
        self.encoder_output_slots: dict[int, int] = {}  # by the id of the argument
        self._projections: dict[int, tuple[Tensor, int, nn.Linear]] = {}  # the tensor keeps its id unique

    def project(self, layer: nn.Linear, encoder_output: Tensor) -> Tensor:
        result = _make_index_tensor(len(encoder_output), layer.out_features)
        self._projections[id(result)] = result, self.encoder_output_slots[id(encoder_output)], layer
        return result

    def is_projection(self, value: Any) -> bool:
        return id(value) in self._projections

    def move_data(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if not op.is_view and get_operator_name(op) not in ("clone", "_unsafe_view"):
            raise UnsupportedError(f"it calls {op.namespace}.{get_operator_name(op)} on its encoder's keys or values")
        result = op(*args, **kwargs)
        self._projections[id(result)] = result, *self._projections[id(args[0])][1:]
        return result

    def get_cross_inputs(self, key: Tensor, value: Tensor) -> CrossInputs:
        layers = tuple(self._get_projection_layer(heads, *key.shape[:2]) for heads in (key, value))
        return CrossInputs(self._projections[id(key)][1], layers)

    def _get_projection_layer(self, heads: Tensor, batch_size: int, head_count: int) -> nn.Linear:
        if self.is_projection(heads):
            *_, layer = self._projections[id(heads)]
            if heads.equal(_split_heads(_make_index_tensor(batch_size, layer.out_features), head_count)):
                return layer
        raise UnsupportedError("its cross-attention's keys or values are not plain projections")


def get_cross_heads(cache: Any, attention: Attention, encoder_output: Tensor) -> tuple[Tensor, ...]:
    """(keys, values). They are read from the cache, or computed and stored there, as transformers does."""
    index = attention.cache_index
    if index is not None and cache.is_updated.get(index):
        layer = cache.cross_attention_cache.layers[index]
        return layer.keys, layer.values
    projections = attention.cross_inputs.projections  # type: ignore[union-attr]
    with torch.no_grad():
        heads = tuple(_split_heads(layer(encoder_output), attention.head_counts[1]) for layer in projections)
    if index is None:
        return heads
    cache.is_updated[index] = True
    return cache.cross_attention_cache.update(*(each.contiguous() for each in heads), index)
