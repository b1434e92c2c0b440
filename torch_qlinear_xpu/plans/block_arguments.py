"""What a plan depends on among the arguments that follow a block's hidden states."""

import enum
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops.limits import FLOAT_DTYPES
from .instructions import TokenLayout
from .kv_cache import is_encoder_decoder_cache, is_supported_cache

CONSTANT_TYPES = (type(None), bool, int, float, str)
_MASK_NAMES = {"attention_mask", "encoder_attention_mask", "position_bias", "encoder_decoder_position_bias"}


class Role(enum.Enum):
    MASK = enum.auto()  # or a bias of the attention scores
    CACHE = enum.auto()
    ENCODER_DECODER_CACHE = enum.auto()
    ENCODER_OUTPUT = enum.auto()
    UNTRACED_TENSOR = enum.auto()  # a plan is possible only if the block just passes it on


def get_identities(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that pass the same objects in the same way."""
    return names, *kwargs, *map(id, args), *map(id, kwargs.values())


class BlockArguments:
    """Calls with equal `signature` run the same plan. Consecutive blocks usually share one instance."""

    def __init__(self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> None:
        self._values = args, kwargs  # keeps their ids from being reused
        self.batch_shape, self.device = hidden.shape[:2], hidden.device
        self.tensors: list[Tensor] = []  # in the order of their slots
        self.cache: Any = None
        self.unsupported_reason: str | None = None
        positional = tuple(map(self._describe, [*names, *[""] * len(args)], args, strict=False))
        keywords = tuple((name, self._describe(name, value)) for name, value in kwargs.items())
        self.signature = (hidden.shape[2], hidden.dtype, hidden.device, positional, keywords)

    def _describe(self, name: str, value: Any) -> Any:
        if type(value) in CONSTANT_TYPES:
            return value
        if type(value) is tuple:
            return tuple(self._describe(name, item) for item in value)
        if type(value) is Tensor and value.device == self.device and not value.requires_grad:
            if name in _MASK_NAMES and value.dim() == 4:
                self.tensors.append(value)
                return Role.MASK
            batch_size, token_count = self.batch_shape
            if name == "encoder_hidden_states" and value.dim() == 3 and len(value) == batch_size:
                self.tensors.append(value)
                return Role.ENCODER_OUTPUT
            if value.dtype in FLOAT_DTYPES and value.shape[:2] in ((batch_size, token_count), (1, token_count)):
                self.tensors.append(value)
                return TokenLayout(False, tuple(value.shape[2:]), value.dtype)
            return Role.UNTRACED_TENSOR
        if self.cache is None and is_supported_cache(value):
            self.cache = value
            return Role.ENCODER_DECODER_CACHE if is_encoder_decoder_cache(value) else Role.CACHE
        self.unsupported_reason = f"its argument {name} is a {type(value).__name__}"
        if type(value).__name__ == "DynamicCache":
            self.unsupported_reason += " that is offloaded, or has layers other than full and sliding attention"
        return None


def build_arguments(signature: tuple[Any, ...], make_value: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    """(args, kwargs). Calls `make_value` for each role and layout, in the order of their slots."""

    def build(description: Any) -> Any:
        if type(description) is tuple:
            return tuple(map(build, description))
        return make_value(description) if isinstance(description, Role | TokenLayout) else description

    *_, positional, keywords = signature
    return build(positional), {name: build(description) for name, description in keywords}
