"""Writing small checkpoints in the formats of other libraries."""

import json
import re

import safetensors.torch
import torch


def _quantize_groups(weight, bits, group_size):
    """(unsigned codes [N, K], scales [N, G], the weight that they decode to)"""
    midpoint = 2 ** (bits - 1)
    scales = torch.stack([group.abs().amax(1) for group in weight.split(group_size, 1)], 1) / (midpoint - 1)
    steps = scales.repeat_interleave(group_size, 1)[:, : weight.shape[1]]
    values = (weight / steps).round()
    return (values + midpoint).to(torch.uint8), scales, values * steps


def _pack_words(codes, bits):
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return codes.contiguous().view(torch.int32)


def _encode_int8(weight):
    codes, scales, decoded = _quantize_groups(weight, 8, weight.shape[1])
    return {"weight": (codes - 128).view(torch.int8), "weight_scale": scales}, decoded


def _encode_packed(weight):
    codes, scales, decoded = _quantize_groups(weight, 4, 32)
    tensors = {"weight_packed": _pack_words(codes, 4), "weight_scale": scales}
    tensors["weight_zero_point"] = torch.zeros(scales.shape, dtype=torch.int8)
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, decoded


def _encode_gptq(weight):
    codes, scales, decoded = _quantize_groups(weight, 8, 32)
    zero_points = _pack_words(torch.full(scales.T.shape, 127, dtype=torch.uint8), 8)
    tensors = {"qweight": _pack_words(codes, 8).T, "qzeros": zero_points, "scales": scales.T}
    return tensors | {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // 32}, decoded


def _encode_awq(weight):
    codes, scales, decoded = _quantize_groups(weight, 4, 32)
    interleaved = codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1)
    zero_points = _pack_words(torch.full(scales.T.shape, 8, dtype=torch.uint8), 4)
    return {"qweight": _pack_words(interleaved, 4), "qzeros": zero_points, "scales": scales.T}, decoded


def _encode_fp8(weight):
    values = (weight * 256).to(torch.float8_e4m3fn)
    scales = torch.full([-(-size // 32) for size in weight.shape], 1 / 256)
    return {"weight": values, "weight_scale_inv": scales}, values.float() / 256


def _describe_compressed_tensors(layout, weights, inputs=None, target="Linear"):
    group = {"targets": [target], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


_GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
_GPTQ = {"bits": 8, "group_size": 32, "sym": True, "desc_act": True, "dynamic": {"+:.*up_proj": {"bits": 8}}}
# name: (encoder, quantization_config)
SCHEMES = {
    "compressed-tensors": (
        _encode_int8,
        _describe_compressed_tensors("int-quantized", {"strategy": "channel"}, {"dynamic": True}),
    ),
    "compressed-tensors-packed": (
        _encode_packed,
        _describe_compressed_tensors("pack-quantized", _GROUPS, None, "re:.*"),
    ),
    "gptq": (_encode_gptq, {"quant_method": "gptq", "checkpoint_format": "gptq", **_GPTQ}),
    "awq": (_encode_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "fp8": (_encode_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}),
}


def write_imported_checkpoint(directory, model, scheme_name):
    """Quantizes the linear layers under their names in the checkpoint. Returns the float model that they decode to."""
    encode, quantization_config = SCHEMES[scheme_name]
    model.save_pretrained(directory)
    path = directory / "model.safetensors"
    decoded = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    tensors = dict(decoded)
    for name in [n for n, t in decoded.items() if t.dim() == 2 and not re.search(r"embed|lm_head|\.gate\.", n)]:
        entries, decoded[name] = encode(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: tensor.contiguous() for key, tensor in entries.items()}
    safetensors.torch.save_file(decoded, path, {"format": "pt"})
    expected = type(model).from_pretrained(directory, disable_mmap=True)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    config = json.loads((directory / "config.json").read_text()) | {"quantization_config": quantization_config}
    (directory / "config.json").write_text(json.dumps(config))
    return expected
