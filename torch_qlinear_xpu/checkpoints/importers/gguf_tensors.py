"""From a GGUF file's tensors to a model's state dict.

transformers knows each architecture's names, and how llama.cpp has rearranged it, such as the order of the q and k
rows. It gets a column of row ids in place of each quantized matrix, and so undoes that without touching a block.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import gguf
lazy from transformers import core_model_loading, modeling_gguf_pytorch_utils
lazy from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported

from ...config import QuantizationOptions
from ...quantization.rounding import quantize_matrix
from ...weight import QuantizedWeight, State
from .gguf_blocks import BLOCK_TYPES, import_gguf_blocks
from .gguf_file import GgufFile, GgufTensor

_FLOAT_TYPES = ("F32", "F16", "BF16")
_ROW_BITS = 32


def check_tensor_shape(name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    if list(shape) != list(expected):
        raise ValueError(f"{name} has shape {list(shape)}; its metadata requires {list(expected)}")


class RowSelection:
    """A weight as rows of the file's tensors. Each of `row_ids` is (tensor index << _ROW_BITS) + row index."""

    def __init__(self, tensors: Sequence[GgufTensor], row_ids: Tensor, input_permutation: Tensor | None = None) -> None:
        self.row_ids, self.input_permutation = row_ids.numpy(), input_permutation
        self.sources = {index: tensors[index] for index in np.unique(self.row_ids >> _ROW_BITS)}
        self.type_names = sorted({tensor.tensor_type.name for tensor in self.sources.values()})

    def check_shape(self, shape: torch.Size) -> None:
        """`shape` is that of the matrix which the model needs."""
        for source in self.sources.values():
            check_tensor_shape(source.name, (*self.row_ids.shape, source.shape[-1]), shape)

    def read(self, dequantize: bool) -> Tensor:
        result = None
        for index, tensor in self.sources.items():
            is_selected = self.row_ids >> _ROW_BITS == index
            rows = tensor.data.reshape(-1, tensor.data.shape[-1])[self.row_ids[is_selected] - (index << _ROW_BITS)]
            rows = gguf.dequantize(rows, tensor.tensor_type) if dequantize else rows
            result = np.empty((*self.row_ids.shape, rows.shape[-1]), rows.dtype) if result is None else result
            result[is_selected] = rows
        return torch.from_numpy(result)

    def import_weight(self, options: QuantizationOptions) -> tuple[QuantizedWeight, str]:
        """(the weight, a note for `report`)"""
        note = f"GGUF {' and '.join(self.type_names)}"
        if len(self.type_names) == 1 and (type_name := self.type_names[0]) in BLOCK_TYPES:
            weight = import_gguf_blocks(self.read(False), type_name, options.activations == "float")
        else:
            weight, note = quantize_matrix(self.read(True), options), f"{note}, rounded to int8"
        return dataclasses.replace(weight, input_permutation=self.input_permutation), note


def _iterate_tensors(file: GgufFile) -> Iterator[tuple[str, np.ndarray]]:
    for index, tensor in enumerate(file.tensors):
        if tensor.tensor_type.name in _FLOAT_TYPES or tensor.data.ndim == 1:
            yield tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)
        else:
            channels = tensor.data.shape[:-1]
            yield tensor.name, np.arange(np.prod(channels)).reshape(*channels, 1) + (index << _ROW_BITS)


@contextlib.contextmanager
def _naming_tensor(name: str) -> Iterator[None]:
    """transformers reshapes a tensor by the metadata's sizes, without checking them."""
    try:
        yield
    except (ValueError, IndexError, RuntimeError) as error:
        raise ValueError(f"the shape of {name} does not match its metadata ({error})") from None


def _apply_processor(file: GgufFile, architecture: str, model: Any) -> State:
    utilities = modeling_gguf_pytorch_utils
    processor = utilities.TENSOR_PROCESSORS.get(architecture, utilities.TensorProcessor)(config=model.config.to_dict())
    names, state = utilities.get_gguf_hf_weights_map(model, processor), dict[str, Tensor]()
    for name, data in _iterate_tensors(file):
        with _naming_tensor(name):
            result = processor.process(data, name, tensor_key_mapping=names, parsed_parameters={"tensors": state})
        if result.name in names:
            state[names[result.name]] = torch.from_numpy(np.array(result.weights))
    return state


def _apply_converters(file: GgufFile, architecture: str, model: Any) -> tuple[State, State]:
    mapping = get_gguf_conversion_mapping(architecture, model.config)
    renamings = [entry for entry in mapping if isinstance(entry, core_model_loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, core_model_loading.WeightConverter)]
    sources: dict[str, dict[str, Any]] = defaultdict(dict)
    for gguf_name, data in _iterate_tensors(file):
        name, pattern = core_model_loading.rename_source_key(gguf_name, renamings, converters)
        sources[name][pattern] = torch.from_numpy(np.array(data))
    state, permutations = {}, {}
    for name in sources.keys() & model.state_dict().keys():
        tensors = sources.pop(name)
        converter = next((entry for entry in converters if tensors.keys() & entry.source_patterns), None)
        for operation in converter.operations if converter else ():
            if hasattr(operation, "input_permutation") and next(iter(tensors.values())).dtype == torch.int64:
                permutations[name] = operation.input_permutation.int()  # columns cannot move between blocks
            else:
                with _naming_tensor(name):
                    tensors = operation.convert(tensors, converter.source_patterns, converter.target_patterns)  # type: ignore[union-attr]
        (state[name],) = tensors.values()
    return state, permutations


def map_tensors(file: GgufFile, architecture: str, model: Any) -> tuple[State, State]:
    """(the state dict, whose int64 entries are row ids; the input permutations of some of these entries)"""
    if is_gguf_arch_supported(architecture):
        return _apply_converters(file, architecture, model)
    return _apply_processor(file, architecture, model), {}
