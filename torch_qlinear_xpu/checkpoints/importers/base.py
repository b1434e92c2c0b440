"""The interface of an importer, and the checks that all of them need."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config import GROUP_SIZES, QuantizationOptions
from ...ops.limits import FLOAT_DTYPES
from ...weight import QuantizedWeight
from ..validation import prefixing_errors

type Config = Mapping[str, Any]
type Tensors = Mapping[str, Tensor]

CONVERSION_HINT = "Load the model's float checkpoint instead, with bits=8 or bits=4"


class Importer(ABC):
    """Its constructor validates a checkpoint's `quantization_config`."""

    tensor_keys: tuple[str, ...]  # the names, within a layer, of the tensors that can hold its weight

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @abstractmethod
    def convert(
        self, tensors: Tensors, shape: tuple[int, int], layer_name: str, class_name: str, float_activations: bool
    ) -> QuantizedWeight: ...

    def is_quantized(self, tensors: Tensors) -> bool:
        """False for a layer that the checkpoint keeps in float."""
        return any(
            key != "weight" or not tensors[key].is_floating_point() or tensors[key].itemsize == 1
            for key in self.tensor_keys
            if key in tensors
        )

    def import_weight(
        self,
        layer_name: str,
        tensors: Tensors,
        shape: Sequence[int],
        activations: str = "int8",
        class_name: str = "Linear",
    ) -> QuantizedWeight:
        """`shape` is (out_features, in_features). Raises ValueError if `tensors` contradict it or the config."""
        float_activations = QuantizationOptions(activations=activations).activations == "float"
        with prefixing_errors(f"layer {layer_name!r}: "):
            return self.convert(tensors, (shape[0], shape[1]), layer_name, class_name, float_activations)


def check_setting(name: str, value: Any, accepted: Sequence[Any]) -> None:
    if value not in accepted or isinstance(value, float):
        raise ValueError(f"{name} is {value!r}; accepted: {', '.join(map(repr, accepted))}. {CONVERSION_HINT}")


def check_group_size(name: str, group_size: Any) -> None:
    """-1 stands for a whole row."""
    if type(group_size) is not int or (group_size != -1 and (group_size <= 0 or group_size % min(GROUP_SIZES))):
        raise ValueError(
            f"{name} is {group_size!r}; accepted: -1 or a multiple of {min(GROUP_SIZES)}. {CONVERSION_HINT}"
        )


def check_block_shape(name: str, block_shape: Any) -> tuple[int, int]:
    """(rows, columns) of the weights that share a scale."""
    sizes = list(block_shape) if isinstance(block_shape, list | tuple) else []
    if len(sizes) != 2 or type(sizes[0]) is not int or sizes[0] <= 0:
        raise ValueError(f"{name} is {block_shape!r}; accepted: two positive integers")
    check_group_size(f"{name}[1]", sizes[1])
    return sizes[0], sizes[1]


def get_block_size(block_size: int, size: int) -> int:
    """Within a dimension of `size`. A config may claim any larger block, which must not size an allocation."""
    return size if block_size == -1 else min(block_size, size)


def expand_blocks_to_rows(blocks: Tensor, block_height: int, row_count: int) -> Tensor:
    return blocks.repeat_interleave(block_height, 0)[:row_count]


def get_tensor(tensors: Tensors, key: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
    """The tensor that the config requires, with one of `dtypes` and one of `shapes`."""
    if key not in tensors:
        raise ValueError(f"{key} is missing, but the quantization_config requires it")
    tensor = tensors[key]
    if tensor.dtype not in dtypes or tensor.shape not in shapes:
        raise ValueError(
            f"{key} is {tensor.dtype} {list(tensor.shape)}; accepted for this layer and quantization_config: "
            f"{' or '.join(map(str, dtypes))} {' or '.join(str(list(shape)) for shape in shapes)}"
        )
    return tensor


def get_scales(tensors: Tensors, key: str, *shapes: tuple[int, ...]) -> Tensor:
    scales = get_tensor(tensors, key, FLOAT_DTYPES, *shapes)
    if not scales.isfinite().all():
        raise ValueError(f"{key} has NaN or infinity; accepted: finite scales")
    return scales


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def unpack_words(words: Tensor, bits: int, field_count: int) -> Tensor:
    """The first `field_count` unsigned fields of each row of int32 words, least significant first, as uint8."""
    fields = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1).flatten(1)
    return fields[:, :field_count]
