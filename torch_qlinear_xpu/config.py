"""Weight formats, and the options that select one."""

import functools
from dataclasses import dataclass

import torch

from .ops.native import info
from .ops.xpu import get_backend_name

GROUP_SIZES = (32, 64, 128)
_DEFAULT_GROUP_SIZE = 64


@dataclass(frozen=True)
class WeightFormat:
    """How weights are encoded. The format table in csrc/core defines which combinations exist."""

    value_type: str = "int8"  # or "int4", "fp8_e4m3"
    group_size: int = 0  # 0 is one scale per output channel
    zero_point_type: str = "none"  # or "integer", "offset"
    scale_dtype: torch.dtype = torch.float32

    @property
    def bits(self) -> int:
        return 4 if self.value_type == "int4" else 8

    def get_code(self, device: torch.device) -> int:
        """The operators' `format` argument, which also identifies the packed layout of `device`."""
        return _get_format_code(self, get_backend_name(device))


@functools.cache
def _get_format_code(format: WeightFormat, backend: str) -> int:
    return info.weight_format(backend, format.value_type, format.group_size, format.zero_point_type, format.scale_dtype)


@dataclass(frozen=True)
class QuantizationOptions:
    """The arguments that `quantize_model` and `QLinear.from_float` share."""

    bits: int = 8
    group_size: int | None = None
    activations: str = "int8"
    rotate: bool = True

    def __post_init__(self) -> None:
        accepted_values = {
            "bits": (8, 4),
            "group_size": (None, *GROUP_SIZES),
            "activations": ("int8", "float"),
            "rotate": (True, False),
        }
        for name, accepted in accepted_values.items():
            if (value := getattr(self, name)) not in accepted or isinstance(value, float):
                raise ValueError(f"{name} is {value!r}; accepted: {', '.join(map(repr, accepted))}")

    @property
    def format(self) -> WeightFormat:
        if self.bits == 4:
            return WeightFormat("int4", self.group_size or _DEFAULT_GROUP_SIZE, "none", torch.float16)
        return WeightFormat("int8", self.group_size or 0)
