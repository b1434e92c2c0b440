"""Grows transformers' dynamic KV cache in place. Its layers keep their classes, and hold views of larger buffers."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .instructions import Attention

_BUFFERS_ATTRIBUTE = "_qlinear_xpu_buffers"
_CACHE_MODULE = "transformers.cache_utils"
_MIN_SPARE_POSITIONS = 128


@dataclass(slots=True)
class _Buffers:
    """Valid only while the layer holds `keys` and `values`, which reordering, cropping or eager appending replace."""

    key_buffer: Tensor
    value_buffer: Tensor
    shapes: tuple[torch.Size, torch.Size]
    strides: tuple[tuple[int, ...], tuple[int, ...]]
    capacity: int
    start: int
    end: int
    keys: Tensor | None = None
    values: Tensor | None = None


def is_encoder_decoder_cache(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get(_CACHE_MODULE), "EncoderDecoderCache", None)


def get_self_attention_cache(cache: Any) -> Any:
    return cache.self_attention_cache if is_encoder_decoder_cache(cache) else cache


def is_supported_cache(value: Any) -> bool:
    if is_encoder_decoder_cache(value):
        return is_supported_cache(value.self_attention_cache) and is_supported_cache(value.cross_attention_cache)
    module: Any = sys.modules.get(_CACHE_MODULE)
    if module is None or type(value) is not module.DynamicCache or value.offloading:
        return False
    layer_types = {*map(type, value.layers), value.layer_class_to_replicate or module.DynamicLayer}
    # A sliding layer that records its past returns fewer positions than it holds.
    return layer_types <= {module.DynamicLayer, module.DynamicSlidingWindowLayer} and not any(
        layer.is_sliding and layer.record_past for layer in value.layers
    )


def copy_cache(cache: Any) -> Any:
    """Of a supported cache. It shares the tensors, which transformers replaces and never writes to."""
    result = copy.copy(cache)
    if is_encoder_decoder_cache(cache):
        result.self_attention_cache = copy_cache(cache.self_attention_cache)
        result.cross_attention_cache = copy_cache(cache.cross_attention_cache)
        result.is_updated = cache.is_updated.copy()
    else:
        result.layers = [*map(copy.copy, cache.layers)]
    return result


def _allocate_buffers(layer: Any, attention: Attention, hidden: Tensor) -> _Buffers:
    batch_size, token_count, _ = hidden.shape
    length = layer.keys.shape[2] if layer.is_initialized and layer.keys.numel() else 0
    capacity = length + token_count + max(_MIN_SPARE_POSITIONS, (length + token_count) // 4)
    keys, values = (
        torch.empty(
            batch_size, attention.head_counts[1], capacity, depth, dtype=attention.cache_dtype, device=hidden.device
        )
        for depth in attention.depths
    )
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    for buffer, cached in ((keys, layer.keys), (values, layer.values)) if length else ():
        if cached.shape != buffer[:, :, :length].shape:
            raise ValueError(f"the cache has shape {list(cached.shape)}; accepted: {list(buffer[:, :, :length].shape)}")
        buffer[:, :, :length] = cached
    return _Buffers(keys, values, (keys.shape, values.shape), (keys.stride(), values.stride()), capacity, 0, length)


def extend_cache(cache: Any, attention: Attention, hidden: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """The keys and values to attend to. The plan fills their last `token_count` positions."""
    layers = cache.layers
    while len(layers) <= attention.cache_index and cache.layer_class_to_replicate:  # type: ignore[operator]
        layers.append(cache.layer_class_to_replicate())
    layer = layers[attention.cache_index]
    attributes = vars(layer)
    buffers = attributes.get(_BUFFERS_ATTRIBUTE)
    if (
        buffers is None
        or buffers.keys is not layer.keys
        or buffers.values is not layer.values
        or buffers.end + token_count > buffers.capacity
    ):
        buffers = attributes[_BUFFERS_ATTRIBUTE] = _allocate_buffers(layer, attention, hidden)
    buffers.end += token_count
    length = buffers.end - buffers.start
    # as_strided takes a third of the time of narrow, and this runs twice for each layer and token.
    (batch_size, head_count, _, key_depth), (*_, value_depth) = buffers.shapes
    key_strides, value_strides = buffers.strides
    keys = layer.keys = buffers.keys = buffers.key_buffer.as_strided(
        (batch_size, head_count, length, key_depth), key_strides, buffers.start * key_depth
    )
    values = layer.values = buffers.values = buffers.value_buffer.as_strided(
        (batch_size, head_count, length, value_depth), value_strides, buffers.start * value_depth
    )
    if layer.is_sliding:
        layer.cumulative_length += token_count
        layer.keys = buffers.keys = keys[:, :, 1 - layer.sliding_window :]
        layer.values = buffers.values = values[:, :, 1 - layer.sliding_window :]
        buffers.start = buffers.end - layer.keys.shape[2]
    return keys, values
