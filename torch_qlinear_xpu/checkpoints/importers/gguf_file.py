"""Reading a GGUF file. The gguf package's reader trusts the header, and loops or allocates by the sizes it claims."""

import itertools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import gguf

_VERSIONS = (2, 3)
_SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING_TYPE, _ARRAY_TYPE = 8, 9
_MAX_NAME_BYTES, _MAX_RANK = 65535, 4
_MIN_STRING_BYTES, _MIN_METADATA_ENTRY_BYTES, _MIN_TENSOR_ENTRY_BYTES = 8, 13, 32


@dataclass
class GgufTensor:
    name: str
    tensor_type: Any  # a gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: np.ndarray  # mapped bytes; the last dimension is one row


@dataclass
class GgufFile:
    metadata: dict[str, Any]  # an array of strings is its length, as only the tokenizer needs the strings
    tensors: list[GgufTensor]


class _HeaderReader:
    """`subject` names the value in errors."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 0

    def read_scalar(self, format: str, subject: str) -> Any:
        start, self.offset = self.offset, self.offset + struct.calcsize(f"<{format}")
        if self.offset > len(self.data):
            raise ValueError(f"it is truncated: it ends within {subject}")
        return struct.unpack_from(f"<{format}", self.data, start)[0]

    def read_count(self, subject: str, item_bytes: int) -> int:
        count = self.read_scalar("Q", subject)
        if count > (limit := (len(self.data) - self.offset) // item_bytes):
            raise ValueError(f"it is truncated or damaged: {subject} is {count}, and the file can hold {limit}")
        return count

    def skip_items(self, subject: str, item_bytes: int = 1) -> slice:
        """Returns the byte range of a sequence that starts with its length."""
        byte_count = item_bytes * self.read_count(f"the length of {subject}", item_bytes)
        self.offset += byte_count
        return slice(self.offset - byte_count, self.offset)

    def read_name(self, subject: str) -> str:
        span = self.skip_items(subject)
        if (length := span.stop - span.start) > _MAX_NAME_BYTES:
            raise ValueError(f"the length of {subject} is {length}; accepted: at most {_MAX_NAME_BYTES}")
        return self._decode_text(span, subject)

    def _decode_text(self, span: slice, subject: str) -> str:
        try:
            return self.data[span].decode()
        except UnicodeDecodeError:
            raise ValueError(f"it is damaged: {subject} is not UTF-8") from None

    def read_value(self, key: str) -> Any:
        value_type = self.read_scalar("I", key)
        if is_array := value_type == _ARRAY_TYPE:
            value_type = self.read_scalar("I", key)
        if value_type == _STRING_TYPE and not is_array:
            return self._decode_text(self.skip_items(key), key)
        if value_type == _STRING_TYPE:
            for _ in range(count := self.read_count(f"the length of {key}", _MIN_STRING_BYTES)):
                self.skip_items(f"a string of {key}")
            return count
        if (format := _SCALAR_FORMATS.get(value_type)) is None:
            raise ValueError(f"{key!r} has the value type {value_type}; accepted: a scalar, a string or a flat array")
        if not is_array:
            return self.read_scalar(format, key)
        dtype = np.dtype(f"<{format}")
        return np.frombuffer(memoryview(self.data)[self.skip_items(key, dtype.itemsize)], dtype)

    def read_tensor_entry(self, index: int) -> tuple[int, str, Any, tuple[int, ...]]:
        """(offset, name, type, shape)"""
        name = self.read_name(f"the name of tensor {index}")
        if not 1 <= (rank := self.read_scalar("I", name)) <= _MAX_RANK:
            raise ValueError(f"tensor {name[:80]!r} has {rank} dimensions; accepted: 1 to {_MAX_RANK}")
        shape = tuple(reversed([self.read_scalar("Q", name) for _ in range(rank)]))
        if (type_code := self.read_scalar("I", name)) not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the type {type_code}; accepted: one that the gguf package knows")
        return self.read_scalar("Q", name), name, gguf.GGMLQuantizationType(type_code), shape


def _map_tensor(data: np.ndarray, offset: int, name: str, tensor_type: Any, shape: tuple[int, ...]) -> GgufTensor:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    if 0 in shape or shape[-1] % block_size:
        raise ValueError(
            f"{name} is {tensor_type.name} {list(shape)}; accepted: positive sizes, the last a multiple of {block_size}"
        )
    byte_shape = (*shape[:-1], shape[-1] // block_size * block_bytes)
    if (end := offset + math.prod(byte_shape)) > len(data):
        raise ValueError(
            f"it is truncated or damaged: {name}, {tensor_type.name} {list(shape)} at offset {offset}, "
            f"ends at byte {end} of {len(data)}"
        )
    return GgufTensor(name, tensor_type, shape, data[offset:end].reshape(byte_shape))


def _check_layout(offsets: list[int], tensors: list[GgufTensor], alignment: int) -> None:
    """As llama.cpp requires, only padding lies between tensors. A damaged type, shape or offset violates that."""
    expected = 0
    for offset, tensor in sorted(zip(offsets, tensors, strict=True), key=lambda pair: pair[0]):
        if offset != expected:
            raise ValueError(f"it is damaged: {tensor.name} has offset {offset}; the preceding data ends at {expected}")
        expected += tensor.data.nbytes + -tensor.data.nbytes % alignment


def read_gguf_file(path: Path) -> GgufFile:
    """Every size is compared with the file's before it is used."""
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"it starts with {magic!r}; accepted: a GGUF file, which starts with b'GGUF'")
        header = _HeaderReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    header.offset = len(magic)
    if (version := header.read_scalar("I", "the version")) not in _VERSIONS:
        raise ValueError(f"its GGUF version is {version}; accepted: 2 or 3, in a little-endian file")
    tensor_count = header.read_count("the tensor count", _MIN_TENSOR_ENTRY_BYTES)
    metadata = {}
    for index in range(header.read_count("the metadata count", _MIN_METADATA_ENTRY_BYTES)):
        if (key := header.read_name(f"metadata key {index}")) in metadata:
            raise ValueError(f"it is damaged: it has the metadata key {key!r} twice")
        metadata[key] = header.read_value(key)
    entries = [header.read_tensor_entry(index) for index in range(tensor_count)]
    for name, next_name in itertools.pairwise(sorted(entry[1] for entry in entries)):
        if name == next_name:
            raise ValueError(f"it is damaged: it has the tensor {name!r} twice")
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment!r}; accepted: a power of two")
    data = np.frombuffer(header.data, np.uint8)[header.offset + -header.offset % alignment :]
    tensors = [_map_tensor(data, *entry) for entry in entries]
    _check_layout([entry[0] for entry in entries], tensors, alignment)
    return GgufFile(metadata, tensors)
