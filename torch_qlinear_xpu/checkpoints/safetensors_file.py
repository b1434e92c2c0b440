"""Reading and writing safetensors files."""

import itertools
import json
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from .._memory import release_freed_memory
from ..nn.virtual_tensor import DerivedTensor
from ..weight import iterate_row_blocks


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """(tensors, metadata). The tensors are mapped, not read."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path.name} is truncated, damaged or not a safetensors file ({error})") from None


def iterate_bytes(tensor: Tensor) -> Iterator[memoryview]:
    """In row-major order, a block at a time."""
    blocks = (tensor[rows] for rows in iterate_row_blocks(tensor.shape)) if tensor.dim() else [tensor]
    for block in blocks if tensor.numel() else ():
        copy = block.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        yield copy.view(-1).view(torch.uint8).numpy().data
        if isinstance(tensor, DerivedTensor):  # each block was unpacked into new memory
            release_freed_memory()


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """The library's writer needs all tensors in memory at once, which would unpack the whole model."""
    from safetensors import TensorSpec

    # The widest elements come first, which aligns every tensor.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    offsets = [0, *itertools.accumulate(tensors[name].nbytes for name in names)]
    header: dict[str, object] = {"__metadata__": metadata}
    for name, data_offsets in zip(names, itertools.pairwise(offsets), strict=True):
        dtype, shape = str(tensors[name].dtype).removeprefix("torch."), tensors[name].shape
        spec = TensorSpec(dtype=dtype, shape=shape, data_ptr=0, data_len=0)
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": data_offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.writelines(iterate_bytes(tensors[name]))
        file.flush()
        os.fsync(file.fileno())
