"""One valid call of every operator."""

import math

import torch

import torch_qlinear_xpu as qx

from .tensors import make_integers

ops = torch.ops.qlinear_xpu
F32, I8, E5M2 = torch.float32, torch.int8, torch.float8_e5m2
EXPERT_COUNT, ROTATE = 3, 1
# (value type, group size, zero point type)
FORMATS = [
    ("int8", 0, "none"),
    ("int4", 32, "none"),
    ("int4", 64, "integer"),
    ("fp8_e4m3", 0, "none"),
    ("int4", 32, "offset"),
    ("int8", 32, "none"),
    ("int8", 0, "integer"),
]


def _make_weight_calls(x, out_features, backend):
    """The calls that take a weight format, which varies with the shape."""
    in_features = x.shape[-1]
    value_type, group_size, zero_point_type = FORMATS[(out_features + x.shape[1]) % len(FORMATS)]
    weight_format = torch.ops.qlinear_xpu_info.weight_format(backend, value_type, group_size, zero_point_type, F32)
    shape = (EXPERT_COUNT, out_features)
    if value_type == "int4":
        values = make_integers((*shape, math.ceil(in_features / 2)), torch.uint8)
    else:
        values = make_integers((*shape, in_features), I8).to(I8 if value_type == "int8" else torch.float8_e4m3fn)
    scales = torch.rand((*shape, math.ceil(in_features / group_size)) if group_size else shape) / 100 + 0.001
    zero_points = {"none": None, "integer": torch.randint(16, scales.shape, dtype=I8), "offset": -8 * scales}
    portable = (values, scales, zero_points[zero_point_type])
    experts = ops.pack_weight(*portable, weight_format, in_features)
    packed, description = experts[0].clone(), (weight_format, out_features, in_features)
    bias, row_sums, factors = torch.randn(shape), torch.randn(shape), torch.rand(in_features) + 0.5
    transform = (ROTATE, bias[0], row_sums[0], factors)
    fused_weights = ([packed] * 2, [weight_format] * 2, [out_features] * 2, in_features)
    expert_indices = torch.randint(EXPERT_COUNT, (x.shape[1], 2))
    return {
        "pack_weight": (*portable, weight_format, in_features),
        "unpack_weight": (experts, *description, out_features // 3, out_features // 2),
        "weight_linear": (x, packed, *description, *transform, None, torch.randn(out_features), "gelu_erf"),
        "fused_weight_linear": (
            x, *fused_weights, ROTATE, [None, bias[1]], [row_sums[1], None], [factors, None],
            "swish", None, None, True, "rms", factors, None, 0.1, True,
        ),
        "expert_linear": (x[0], expert_indices, experts, *description, ROTATE, bias, row_sums, factors),
        "embedding": (torch.randint(out_features, (2, 3)), packed, *description, ROTATE, F32, row_sums[0], factors),
    }  # fmt: skip


def make_sample_calls(row_count=3, in_features=96, out_features=20, backend="cpu"):
    """{name: (operator, arguments)}, with weights packed for `backend`."""
    x, q, w = (
        torch.randn(2, row_count, in_features),
        make_integers((2, row_count, in_features), I8),
        make_integers((out_features, in_features), I8),
    )
    packed, scale, other = qx.prepack(w), torch.rand(out_features) / 100, torch.randn(2, row_count, out_features)
    x_scale, x_zero_point, factors = torch.tensor(0.1), torch.tensor(2), torch.rand(in_features) + 0.1
    layer, output, relu = (packed, scale, None), (scale, 1.0, 0, F32), ("relu", [], "")
    calls = {
        "qlinear_prepack": (w, None),
        "unpack": (packed,),
        "_unpack_rows": (packed, 0, (out_features + 1) // 2),
        "quantize_rows": (x, True),
        "linear": (x, packed, scale, scale, True, other, "gelu_erf"),
        "fused_linear": (
            x,
            [packed] * 2,
            [scale] * 2,
            [None, scale],
            True,
            "swish",
            None,
            None,
            True,
            "rms",
            factors,
            None,
            0.1,
            True,
        ),
        "_pointwise": (q, *layer, scale, None, 0.1, None, 2, 0.5, 1, None, 1, 0.0, 0.0, other, 1.0, 0, 1.0, False),
        "qlinear_pointwise": (q, 0.1, 2, *layer, *output, *relu),
        "qlinear_pointwise.tensor": (q, x_scale, x_zero_point, *layer, *output, *relu),
        "qlinear_pointwise.binary": (q, 0.1, 2, *layer, other[:1], *output, 1.0, 0, "add", 1.0, *relu),
        "qlinear_pointwise.binary_tensor": (
            q,
            x_scale,
            x_zero_point,
            *layer,
            other.clone(),
            *output,
            1.0,
            0,
            "sum",
            1.0,
            *relu,
        ),
        "_attention": (x[None], x[None, :1], x[None, 1:], torch.randn(row_count, row_count), False, None),
        "quantize": (x.transpose(0, 2), I8, None, 3, factors, None, 0),
        "dequantize": (q[..., ::2], F32, 0.1, 3),
        "reorder": (x, q.clone(), None, None, 0.1, 2, 0.5, factors),
        "eltwise": (x.transpose(0, 1), "mish"),
        "eltwise_no_grad": (x, "elu", 0.5),
        "eltwise_backward": (x, x + 1, "tanh", None, None, 2.0),
        "quantized_eltwise": (q, "tanh", None, None, 1.0, 0.1, 2, 0.01, 0),
        "stochastic_round": (x.transpose(0, 1), torch.bfloat16, 4),
        "batch_permutation": (x, torch.tensor([1, 0])),
        "mx_quantize": (x[..., : in_features // 32 * 32], E5M2),
        "mx_dequantize": (*qx.mx_quantize(x[..., : in_features // 32 * 32], torch.float8_e4m3fn), F32),
    }
    calls |= _make_weight_calls(x, out_features, backend)
    return {name: (get_overload(name), arguments) for name, arguments in calls.items()}


def get_overload(name):
    operator_name, _, overload_name = name.partition(".")
    return getattr(getattr(ops, operator_name), overload_name or "default")
