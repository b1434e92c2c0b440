from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.oracle import compute_relative_error

from torch_qlinear_xpu.checkpoints.importers import get_importer, stack_experts
from torch_qlinear_xpu.weight_functions import apply_experts, apply_linear

SHAPE = (32, 128)
PRODUCER_TENSORS = safetensors.torch.load_file(Path(__file__).with_name("producer_layers.safetensors"))
LAYER_NAMES = sorted({name.partition(".")[0] for name in PRODUCER_TENSORS})


def read_layer(name):
    """(quantization_config, tensors, the weight as the producer decodes it)"""
    layout, bits, group_size = name.split()
    config = {"quant_method": layout.removesuffix("_v2"), "bits": int(bits), "group_size": int(group_size)}
    config |= {"version": "GEMM"} if layout == "awq" else {"checkpoint_format": layout, "sym": group_size == "-1"}
    tensors = {key.partition(".")[2]: t for key, t in PRODUCER_TENSORS.items() if key.startswith(f"{name}.")}
    return config, tensors, tensors.pop("expected")


def import_layer(config, tensors, name="layer"):
    return get_importer(config).import_weight(name, tensors, SHAPE)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_weights_equal_the_producers_decoding(name, device):
    config, tensors, expected = read_layer(name)
    weight = import_layer(config, tensors).to(torch.device(device))
    assert torch.equal(weight.dequantize().cpu().half(), expected)
    x = torch.randn(5, SHAPE[1])
    assert compute_relative_error(apply_linear(weight, x.to(device), None).cpu(), x @ expected.float().T) < 0.01


def test_activation_order(device):
    config, tensors, expected = read_layer("gptq 8 64")
    order = torch.randperm(SHAPE[1])
    tensors["qweight"] = tensors["qweight"].T.contiguous().view(torch.uint8)[:, order].contiguous().view(torch.int32).T
    weight = import_layer(config | {"desc_act": True}, tensors | {"g_idx": (order // 64).int()}).to(
        torch.device(device)
    )
    assert torch.equal(weight.dequantize().cpu().half(), expected[:, order])
    x = torch.randn(5, SHAPE[1])
    actual = apply_linear(weight, x.to(device), None).cpu()
    assert compute_relative_error(actual, x @ expected[:, order].float().T) < 0.01
    with pytest.raises(ValueError, match="activation order"):
        stack_experts([[weight], [weight]])


def test_zero_point_of_zero_borrows_from_the_next_field():
    config, tensors, _ = read_layer("gptq_v2 4 32")
    tensors["qzeros"] = tensors["qzeros"] & ~0x00F000F
    decremented = tensors | {"qzeros": tensors["qzeros"] - 0x11111111}
    actual = import_layer(config | {"checkpoint_format": "gptq"}, decremented)
    assert torch.equal(actual.dequantize(), import_layer(config, tensors).dequantize())


def test_settings_for_matching_layers():
    config, tensors, expected = read_layer("gptq 8 64")
    config |= {"bits": 4, "dynamic": {r"+:.*\.up": {"bits": 8}, "-:.*gate": {}}}
    assert torch.equal(import_layer(config, tensors, "mlp.up").dequantize().half(), expected)
    with pytest.raises(ValueError, match="'mlp.down': qweight"):
        import_layer(config, tensors, "mlp.down")


def test_stacked_experts_with_and_without_zero_points(device):
    config, tensors, _ = read_layer("gptq_v2 4 32")
    first = import_layer(config, tensors)
    second = import_layer(config, tensors | {"qzeros": torch.full_like(tensors["qzeros"], 0x88888888 - 2**32)})
    assert second.format.zero_point_type == "none"
    stack = stack_experts([[second, first], [first, first]]).to(torch.device(device))
    expected = torch.cat([weight.dequantize() for weight in (second, first, first, first)]).view(2, 64, 128)
    assert torch.equal(stack.dequantize().cpu(), expected)
    x = torch.randn(1, 128)
    actual = apply_experts(stack, x.to(device), torch.tensor([[0, 1]], device=device), None)
    assert compute_relative_error(actual[0].cpu(), expected @ x[0]) < 0.01


@pytest.mark.parametrize(
    ("name", "config_changes", "tensor_changes", "message"),
    [
        ("gptq 4 32", {"quant_method": "bitsandbytes"}, {}, "'bitsandbytes'.*float checkpoint"),
        ("gptq 4 32", {"bits": 3}, {}, "bits is 3.*float checkpoint"),
        ("gptq 4 32", {"group_size": 16}, {}, "group_size is 16"),
        ("gptq 4 32", {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ("gptq 4 32", {"group_size": 64}, {}, "qzeros is"),
        ("gptq 4 32", {"desc_act": True}, {}, "g_idx is missing"),
        ("gptq 4 32", {}, {"g_idx": torch.zeros(128, dtype=torch.int32)}, "g_idx does not form groups"),
        ("gptq 4 32", {}, {"scales": torch.full((4, 32), torch.nan)}, "scales has NaN"),
        ("gptq 4 -1", {"checkpoint_format": "gptq_v2"}, {}, "set it to 'gptq'"),
        ("gptq_v2 4 -1", {"checkpoint_format": "gptq"}, {}, "set it to 'gptq_v2'"),
        ("awq 4 64", {"version": "gemv"}, {}, "'gemv'"),
        ("awq 4 64", {"quant_method": "gptq"}, {}, "qweight is"),
    ],
)
def test_unsupported_or_inconsistent_checkpoint_is_refused(name, config_changes, tensor_changes, message):
    config, tensors, _ = read_layer(name)
    with pytest.raises(ValueError, match=message):
        import_layer(config | config_changes, tensors | tensor_changes)
