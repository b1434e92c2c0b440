"""The `quantization_config` of transformers and diffusers."""

import copy
import dataclasses
import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ..config import QuantizationOptions
from ..quantization.selection import Skip

FORMAT_VERSION = 2  # directories of version 1 have no quantization_config


class QuantizationMethod(enum.StrEnum):
    """An enum, because diffusers reads `quant_method.value`."""

    QLINEAR_XPU = "qlinear_xpu"


@dataclass
class QLinearConfig:
    """Makes `from_pretrained` quantize each weight as it loads. The options are those of `quantize_model`.

    optimize: call `optimize_model` on the loaded model.
    """

    bits: int = 8
    group_size: int | None = None
    activations: str = "int8"
    embeddings: bool = True
    skip: Skip = None
    optimize: bool = True

    quant_method: ClassVar[QuantizationMethod] = QuantizationMethod.QLINEAR_XPU
    # Both describe the checkpoint that is being loaded: the format version if `save_pretrained` wrote it, and the
    # quantization_config of the other library if one quantized it.
    format_version: int | None = field(default=None, init=False, repr=False, compare=False)
    source_config: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.get_options()
        for name in ("embeddings", "optimize"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} is {value!r}; accepted: True, False")
        if not (self.skip is None or isinstance(self.skip, str) or callable(self.skip)):
            patterns = list(self.skip) if hasattr(self.skip, "__iter__") else [None]
            if not all(isinstance(pattern, str) for pattern in patterns):
                raise ValueError(f"skip is {self.skip!r}; accepted: module names, or a predicate on (name, layer)")
            self.skip = patterns  # type: ignore[assignment]

    def get_options(self) -> QuantizationOptions:
        return QuantizationOptions(self.bits, self.group_size, self.activations)

    @classmethod
    def get_option_names(cls) -> list[str]:
        return [option.name for option in dataclasses.fields(cls) if option.init]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        options = {name: value for name, value in values.items() if name != "quant_method"}
        version = options.pop("format_version", None)
        if version not in (None, FORMAT_VERSION):
            raise ValueError(
                f"quantization_config has format_version {version!r}; accepted: {FORMAT_VERSION}. "
                "A newer version needs a newer torch-qlinear-xpu"
            )
        if unknown := options.keys() - cls.get_option_names():
            raise ValueError(f"quantization_config has {min(unknown)!r}; accepted: {', '.join(cls.get_option_names())}")
        config = cls(**options)
        config.format_version = version
        return config

    def to_dict(self) -> dict[str, Any]:
        """A `skip` predicate is left out. Loading does not need it, since the tensors show which layers are float."""
        options = {name: getattr(self, name) for name in self.get_option_names()}
        version = {} if self.format_version is None else {"format_version": self.format_version}
        skip = None if callable(self.skip) else self.skip
        return {"quant_method": self.quant_method.value, **options, "skip": skip, **version}

    def copy(self) -> Self:
        """Each model gets its own, since loading changes it."""
        return copy.copy(self)

    def check_float_checkpoint(self) -> None:
        if self.format_version is not None:
            raise ValueError("its config says that it is quantized, but its weights file has no quantized weight")

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


def is_own_config(quantization_config: Any) -> bool:
    """For the object, or its dictionary."""
    if isinstance(quantization_config, Mapping):
        return quantization_config.get("quant_method") == QLinearConfig.quant_method
    return isinstance(quantization_config, QLinearConfig)
