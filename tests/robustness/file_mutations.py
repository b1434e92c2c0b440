"""Mutations of a checkpoint's files. Each takes a path and a `random.Random`, and returns what it changed."""

import copy
import json
import math
import re
import struct

import gguf
import safetensors.torch
import torch

from torch_qlinear_xpu.checkpoints.native_format import compute_checksum
from torch_qlinear_xpu.checkpoints.safetensors_file import read_safetensors

SIZES = [0, -1, 1, 3, 32, 48, 128, 2**16, 2**24, 2**30, 2**31, 2**40, 2**63, 2**64, -(2**40), 10**30]
OTHER_VALUES = [None, True, False, "", "32", "re:(", "nn", "int8", 4.0, 0.5, math.nan, [], [0], [[]], {}, {"(": {}}]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint32, torch.complex64]
DTYPES += [torch.float8_e4m3fn, torch.float16, torch.float32, torch.float64]
# Other entries of config.json are hyperparameters, which only transformers reads.
CONFIG_KEYS = re.compile(r".*(_size|_dim|layers|heads|experts)|dtype|architectures|model_type|tie_.*|transformers_w.*")


def mutate_json(value, random):
    """(a copy with one node replaced or deleted, a description)"""
    if value and isinstance(value, dict | list) and random.random() < 0.9:
        key, value = random.choice(list(value) if isinstance(value, dict) else range(len(value))), copy.copy(value)
        if random.random() < 0.12:
            del value[key]
            return value, f"[{key!r}] deleted"
        value[key], description = mutate_json(value[key], random)
        return value, f"[{key!r}]{description}"
    is_size = random.random() < (0.7 if type(value) is int else 0.2)
    replacement = random.choice(SIZES if is_size else OTHER_VALUES)
    return replacement, f" = {replacement!r}"


def truncate_file(path, random):
    size = path.stat().st_size
    byte_count = random.choice([0, 5, 20, size - 1, random.randrange(min(size, 1000)), random.randrange(size)])
    path.write_bytes(path.read_bytes()[:byte_count])
    return f"truncated to {byte_count} bytes"


def delete_file(path, random):
    path.unlink()
    return "deleted"


def mutate_json_file(path, random):
    values, description = mutate_json(json.loads(path.read_text()), random)
    path.write_text(json.dumps(values))
    return description


def _mutate_config_entries(path, random, is_selected):
    config = json.loads(path.read_text())
    selected, description = mutate_json({key: config.pop(key) for key in list(config) if is_selected(key)}, random)
    path.write_text(json.dumps(config | selected if isinstance(selected, dict) else selected))
    return description


def mutate_model_config(path, random):
    return _mutate_config_entries(path, random, CONFIG_KEYS.fullmatch)


def mutate_quantization_config(path, random):
    return _mutate_config_entries(path, random, "quantization_config".__eq__)


def mutate_safetensors_header(path, random):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header, description = mutate_json(json.loads(data[8 : 8 + length]), random)
    text = json.dumps(header).encode()
    claimed_length = random.choice(SIZES) % 2**64 if random.random() < 0.2 else len(text)
    path.write_bytes(struct.pack("<Q", claimed_length) + text + data[8 + length :])
    return f"header{description}, length {claimed_length}"


def _read_copies(path):
    tensors, metadata = read_safetensors(path)
    return {name: tensor.clone() for name, tensor in tensors.items()}, metadata


def _write_with_checksum(path, tensors, metadata):
    """A file of `save_model` gets a matching checksum, so that the checks after that one are reached."""
    if version := metadata.get("torch_qlinear_xpu"):
        metadata["crc32"] = compute_checksum(tensors, ("" if version == "1" else "2 ") + metadata["description"])
    safetensors.torch.save_file(tensors, path, metadata)


def mutate_description(path, random):
    tensors, metadata = _read_copies(path)
    values, description = mutate_json(json.loads(metadata["description"]), random)
    _write_with_checksum(path, tensors, metadata | {"description": json.dumps(values)})
    return f"description{description}"


def mutate_tensor(path, random):
    tensors, metadata = _read_copies(path)
    names = sorted(name for name in tensors if "inv_freq" not in name)  # load_model lets a buffer change its shape
    name, dtype, size = random.choice(names), random.choice(DTYPES), random.choice(SIZES[:11])
    tensor = tensors.pop(name)
    sibling = f"{name.rpartition('.')[0]}.{random.choice(['g_idx', 'weight', 'input_scale', 'rotated', 'other'])}"
    replacements = {
        "deleted": {},
        f"renamed to {sibling}": {sibling: tensor},
        f"copied to {sibling}": {name: tensor, sibling: tensor.clone()},
        f"cast to {dtype}": {name: tensor.float().to(dtype)},
        "as a scalar": {name: tensor.flatten()[0]},
        "with one more dimension": {name: tensor[None]},
        "without its first row": {name: torch.atleast_1d(tensor)[1:]},
        "empty, with 2**40 rows": {name: tensor.new_empty(2**40, 0)},
    }
    if "description" in metadata and tensor.is_floating_point() and dtype.is_floating_point:
        del replacements[f"cast to {dtype}"]  # valid: save_model writes any mix of float dtypes that a model has
    if not tensor.is_floating_point():  # such as g_idx, weight_shape and weight_group_size
        changed = tensor.clone()
        changed.view(-1)[-1] = torch.tensor(size).to(tensor.dtype)
        replacements[f"with the last element {size}"] = {name: changed}
    description = random.choice(list(replacements))
    _write_with_checksum(path, tensors | replacements[description], metadata)
    return f"{name} {description}"


def mutate_gguf_header(path, random):
    """Overwrites one count, length, type, value, dimension or offset."""
    reader = gguf.GGUFReader(path, "r+")
    field = random.choice(random.choice([list(reader.fields.values()), [t.field for t in reader.tensors]]))
    index = random.choice([random.randrange(len(field.parts)), random.choice(field.data)])
    part, element = field.parts[index], random.randrange(len(field.parts[index]))
    value = random.choice([*SIZES, random.randrange(42), int(part[element]) * 2]) % 256**part.itemsize
    part.view(f"u{part.itemsize}")[element] = value
    return f"{field.name}: part {index}[{element}] = {value}"


def get_mutations(path):
    """Those that apply to one file. Repeats are weights."""
    if path.name == "config.json":
        specific = [mutate_model_config, mutate_quantization_config] * 6
    elif path.name.endswith(".index.json"):
        specific = [mutate_json_file] * 4
    elif path.suffix == ".gguf":
        specific = [mutate_gguf_header] * 20
    elif path.suffix == ".safetensors":
        specific = [mutate_safetensors_header] * 2 + [mutate_tensor] * 8
        specific += [mutate_description] * 6 * ("description" in read_safetensors(path)[1])
    else:
        return []
    return [truncate_file, delete_file, *specific]
