"""Records transformers' attention interface and KV cache, each as a whole."""

import copy
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Never

import numpy as np
from torch import Tensor, nn
lazy import transformers

from .._torch_compat.dispatch import disable_dispatch_modes
from .instructions import Attention, UnsupportedError
from .recorder import Recorder
from .shadow_values import get_tokens

_IMPLEMENTATION_NAME = "qlinear_xpu_recorder"
# A sliding window is in the mask and the cache already. The others serve other implementations.
_IGNORED_OPTIONS = {
    "sliding_window",
    "position_ids",
    "use_cache",
    "cache_position",
    "return_dict",
    "output_hidden_states",
    "cache_positions",
}


class _CacheLength:
    """T5 reads this in every block, but does not use it when it is given a position bias."""

    def _refuse(self, *_: Any) -> Never:
        raise UnsupportedError("it uses the cache's length")

    __bool__ = __eq__ = __index__ = __add__ = __radd__ = __gt__ = __lt__ = _refuse


class CacheRecorder:
    """Replaces a cache among the traced block's arguments."""

    def __init__(self, attention: AttentionRecorder, is_cross: bool = False) -> None:
        self._attention, self._is_cross = attention, is_cross

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("__") else UnsupportedError)(f"it uses the cache's {name}")

    def __len__(self) -> int:
        """Models test a cache's truth only before they read it, which the traced path never does."""
        return 1

    def get_seq_length(self, *_: Any) -> _CacheLength:
        return _CacheLength()

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The results have no shadows, so attention is the only supported use of them."""
        if self._attention.cache_update is not None:
            raise UnsupportedError("it updates the cache twice before attention")
        if self._is_cross != self._attention.recorder.projections.is_projection(key):
            raise UnsupportedError("it mixes the caches of self-attention and cross-attention")
        with disable_dispatch_modes():
            self._attention.cache_update = key.clone(), value.clone(), (key, value), layer_idx
        return self._attention.cache_update[:2]


def make_recording_cache_pair(attention: AttentionRecorder) -> Any:
    """It is empty, so the block computes its cross-attention's keys and values."""
    cache = object.__new__(transformers.EncoderDecoderCache)
    cache.self_attention_cache, cache.cross_attention_cache = CacheRecorder(attention), CacheRecorder(attention, True)
    cache.is_updated = {}
    return cache


@dataclass
class AttentionRecorder:
    recorder: Recorder
    mask_slots: dict[int, int] = field(default_factory=dict)  # by the id of a mask or bias
    cache_update: tuple[Tensor, Tensor, tuple[Tensor, Tensor], int] | None = None

    def check_finished(self) -> None:
        if self.cache_update is not None:
            raise UnsupportedError("it updates the cache without attending to it")

    def _make_heads_contiguous(self, heads: Tensor) -> np.ndarray:
        shadow = self.recorder.get_shadow(heads).swapaxes(1, 2)
        if shadow.ndim != 4 or not np.array_equal(get_tokens(shadow), self.recorder.make_tokens(shadow.shape)):
            raise UnsupportedError("its attention runs over something other than the tokens")
        return self.recorder.emitter.make_contiguous(shadow)

    def record(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        cache_index = None
        if self.cache_update is not None and key is self.cache_update[0] and value is self.cache_update[1]:
            (key, value), cache_index = self.cache_update[2:]
            self.cache_update = None
        scale, soft_cap, sinks, is_causal = (options.pop(n, None) for n in ("scaling", "softcap", "s_aux", "is_causal"))
        bias = options.pop("position_bias", None)
        if id(bias) in self.recorder.zero_tensors:
            self.mask_slots[id(bias)] = -1
        if unknown := [n for n, v in options.items() if n not in _IGNORED_OPTIONS and (isinstance(v, Tensor) or v)]:
            raise UnsupportedError(f"its attention has the option {unknown[0]}")
        if any(t is not None and id(t) not in self.mask_slots for t in (mask, bias)) or isinstance(scale, Tensor):
            raise UnsupportedError("it computes its attention's mask, bias or scale")
        if sinks is not None and not self.recorder.is_weight(sinks):
            raise UnsupportedError("it computes its attention sinks")
        is_sdpa = module.config.original_attention == "sdpa"
        if is_sdpa and (soft_cap is not None or sinks is not None):
            raise UnsupportedError("sdpa does not take its soft cap or sinks")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal

        projections = self.recorder.projections
        cross_inputs = projections.get_cross_inputs(key, value) if projections.is_projection(key) else None
        sources = [*map(self._make_heads_contiguous, [query] if cross_inputs else [query, key, value])]
        output = query.new_zeros(*self.recorder.batch_shape, query.shape[1], value.shape[3])
        shadow, target = self.recorder.emitter.allocate(self.recorder.make_tokens(output.shape))
        self.recorder.emitter.instructions.append(
            Attention(
                sources,
                [target],
                head_counts=(query.shape[1], key.shape[1]),
                depths=(key.shape[3], value.shape[3]),
                scale=query.shape[3] ** -0.5 if scale is None else float(scale),
                soft_cap=float(soft_cap or 0),
                is_causal=bool(is_sdpa and is_causal and mask is None),
                sinks=sinks,
                bias_slot=self.mask_slots.get(id(bias), -1),
                mask_slot=self.mask_slots.get(id(mask), -1),
                cache_index=cache_index,
                cache_dtype=key.dtype,
                cross_inputs=cross_inputs,
            )
        )
        self.recorder.set_shadow(output, shadow)
        return output


active_recorder: ContextVar[AttentionRecorder] = ContextVar("active_recorder")


def _record_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    with disable_dispatch_modes():
        return active_recorder.get().record(module, query, key, value, attention_mask, options), None


def make_recording_config(config: Any) -> Any:
    """A copy of a transformers config, under which the attention interface records itself."""
    if (implementation := config._attn_implementation or "eager") not in ("sdpa", "eager"):
        raise UnsupportedError(f"its attention implementation is {implementation!r}")
    transformers.AttentionInterface.register(_IMPLEMENTATION_NAME, _record_attention)
    recording_config = copy.copy(config)
    vars(recording_config).update(_attn_implementation_internal=_IMPLEMENTATION_NAME, original_attention=implementation)
    return recording_config
