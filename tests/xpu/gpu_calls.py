"""Runs in a process on one GPU, and prints the markers by which test_simulated_gpus.py splits the logs."""

import contextlib
import functools
import itertools

import torch
from support import xpu
from support.weight_oracle import ENCODINGS, FLOAT_ACTIVATIONS, ROTATE, info, ops
lazy import transformers
lazy from support.decoders import get_plan_details, make_model_pair

import torch_qlinear_xpu as qx

F32, BF16, F16, I8, U8 = torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8
FLOATS = (F32, BF16, F16)
K, N = 384, 256
POST_OPS = "relu elu swish linear hardsigmoid hardswish tanh square abs sqrt logistic gelu_erf gelu_tanh round mish"


def make_empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="xpu")


def make_linear(row_count, x=F32, bias=F32, **options):
    """An option given as (dtype, name of a shape) becomes a tensor."""
    shapes = {"rows": (row_count,), "channels": (N,), "one": (), "all": (row_count, N), "column": (row_count, 1)}
    options = {k: make_empty(*shapes[v[1]], dtype=v[0]) if isinstance(v, tuple) else v for k, v in options.items()}
    weight = qx.prepack(make_empty(N, K, dtype=I8)), options.pop("w_scale", make_empty(N))
    return functools.partial(
        qx.linear, make_empty(row_count, K, dtype=x), *weight, bias and make_empty(N, dtype=bias), **options
    )


def make_weight(value_type, group_size, zero_point_type, scale_dtype=F32, shape=(N, K)):
    """The arguments (packed, format, out_features, in_features)."""
    code = info.weight_format("xpu", value_type, group_size, zero_point_type, scale_dtype if group_size else F32)
    return make_empty(*shape[:-2], info.packed_weight_bytes(code, *shape[-2:]), dtype=U8), code, *shape[-2:]


def make_weight_linear(row_count, dtype, weight, flags=0, is_fused=False):
    out_features, in_features = weight[2:]
    fusions = {
        "bias": make_empty(out_features, dtype=dtype),
        "row_sums": make_empty(out_features),
        "input_factors": make_empty(in_features),
        "other": make_empty(row_count, out_features, dtype=dtype),
        "post_op": "gelu_erf",
    }
    x = make_empty(row_count, in_features, dtype=dtype)
    return functools.partial(ops.weight_linear, x, *weight, flags, **(fusions if is_fused else {}))


def make_gated(row_count, dtype, weight):
    packed, code, out_features, in_features = weight
    arguments = [packed] * 2, [code] * 2, [out_features] * 2, in_features, ROTATE, *[[None, None]] * 3, "swish"
    x = make_empty(row_count, in_features, dtype=dtype)
    return functools.partial(ops.fused_weight_linear, x, *arguments, gated=True, norm="rms")


def make_pointwise(weight):
    x = make_empty(2, 3, 4, K, dtype=U8), make_empty(), make_empty(dtype=torch.int32)
    layer = weight, make_empty(N), None, make_empty(N)
    return functools.partial(ops.qlinear_pointwise.tensor, *x, *layer, 1.0, 0, F32, "relu", [], "")


def generate_format_calls():
    """Each encoding in each activation mode. Sizes and dtypes cycle with periods that have no common factor."""
    cases = itertools.product(ENCODINGS, (0, FLOAT_ACTIVATIONS), (False, True))
    for index, ((value_type, is_grouped, zero_point_type), flags, is_fused) in enumerate(cases):
        group_size, row_count = (32, 64, 128, 32, 128)[index % 5] * is_grouped, (1, 70, 8, 1, 512, 1, 200)[index % 7]
        weight = make_weight(value_type, group_size, zero_point_type, FLOATS[index // 4 % 3])
        yield make_weight_linear(row_count, FLOATS[index % 3], weight, flags | ROTATE * is_fused, is_fused)
    yield make_gated(1, F16, make_weight("int8", 0, "none"))
    yield make_gated(70, BF16, make_weight("int4", 64, "integer", F16))
    yield make_weight_linear(5, F32, make_weight("int8", 0, "none", shape=(3, 77)), ROTATE, True)
    yield make_weight_linear(5, F16, make_weight("int4", 32, "integer", shape=(3, 77)), ROTATE, True)


def generate_operand_calls():
    """Each kind of scale, zero point and output, then each post-op and layout."""
    x_scales = [0.1, (F32, "one"), (F32, "rows")]
    zero_points = [(None, None), (3, None), ((torch.int64, "one"), (I8, "channels")), ((torch.int32, "rows"), 2)]
    cases = itertools.product(x_scales, zero_points, (*FLOATS, I8, U8))
    for index, (x_scale, (x_zero_point, w_zero_point), dtype) in enumerate(cases):
        options = {"x_scale": x_scale, "x_zero_point": x_zero_point, "w_zero_point": w_zero_point, "out_dtype": dtype}
        options |= {} if dtype.is_floating_point else {"out_scale": 0.1, "out_zero_point": 3}
        yield make_linear((1, 70, 70)[index % 3], (I8, U8)[index % 2], **options)
    for (row_count, dtype), name in zip(itertools.cycle(zip((1, 70, 2048), FLOATS, strict=True)), POST_OPS.split()):
        yield make_linear(row_count, dtype, dtype, post_op=name, other=(dtype, "all"))
    yield make_linear(70, F16, None, post_op="clip", alpha=0.0, beta=6.0, w_scale=0.1)
    yield make_linear(70, BF16, x_scale=0.1, x_zero_point=200, w_scale=(F32, "one"))
    for shape in ("channels", "one", "column"):
        yield make_linear(70, other=(F32, shape))
    yield make_pointwise(make_empty(K, N, dtype=I8))
    yield make_pointwise(make_empty(N, K, dtype=I8).T)


def run_calls(part, part_count):
    """Every format, and one part of the operand combinations."""
    for call in itertools.chain(generate_format_calls(), list(generate_operand_calls())[part::part_count]):
        print("CALL")
        call()


def run_on_both_devices():
    assert xpu.fake_device.has_distinct_devices()
    for device in ("xpu:1", "xpu:0"):
        weight = qx.prepack(torch.empty(N, K, dtype=I8, device=device))
        print("RESULT ON", qx.linear(torch.empty(4, K, device=device), weight, 1.0).device)


def capture_deep_layers():
    """At these depths oneDNN would split the sum among work-groups."""
    for row_count, shape, group_size in [(1, (4096, 14336), 0), (16, (4096, 11008), 0), (1, (4096, 14336), 128)]:
        weight = make_weight("int4" if group_size else "int8", group_size, "none", F16, shape)
        call = make_weight_linear(row_count, F16, weight, ROTATE)
        call()
        with xpu.capture_graph():
            call()
        xpu.fake_device.replay_capture()
        print("REPLAYED")


def run_row_counts(row_counts, layer_count=3):
    weights = [make_weight("int8", 0, "none", shape=(1024, 1024)) for _ in range(layer_count)]
    for row_count in row_counts:
        for weight in weights:
            make_weight_linear(row_count, F16, weight, ROTATE)()


def make_warm_calls():
    """{name: (call, expected launch count)}"""
    x, transposed = make_empty(70, 64), make_empty(64, 70).T
    int4, experts = make_weight("int4", 64, "integer", F16), make_weight("int4", 32, "none", F16, (4, N, K))
    indices = make_empty(5, 2, dtype=torch.int64)
    return {
        "dynamic": (make_linear(70, F16, F16, other=(F16, "all"), post_op="gelu_erf", rotate=True), 2),
        "static": (make_linear(70, U8, x_scale=0.1, x_zero_point=3, out_scale=0.2, out_zero_point=5), 1),
        "tensor scales": (make_pointwise(qx.prepack(make_empty(N, K, dtype=I8))), 1),
        "plain weight": (make_pointwise(make_empty(K, N, dtype=I8)), 1),
        "scales to convert": (make_linear(70, U8, x_scale=(torch.float64, "one"), x_zero_point=(I8, "one")), 2),
        "int8 with zero points": (make_weight_linear(70, F16, make_weight("int8", 0, "integer"), ROTATE, True), 2),
        "int4": (make_weight_linear(1, F16, int4, ROTATE, True), 2),
        "float activations": (make_weight_linear(1, F16, int4, FLOAT_ACTIVATIONS), 1),
        "offsets": (make_weight_linear(1, F16, make_weight("int4", 32, "offset"), 0, True), 2),
        "gated": (make_gated(70, F16, int4), 3),
        "experts": (functools.partial(ops.expert_linear, make_empty(5, K), indices, *experts, ROTATE), 2),
        "embedding": (functools.partial(ops.embedding, indices, *int4, ROTATE, F16), 1),
        "quantize": (lambda: qx.quantize(x, 0.1, 0, I8), 1),
        "transpose": (lambda: qx.reorder(x, transposed), 1),
    }


@torch.no_grad()
def run_decoding_step():
    """Only the blocks, since PyTorch's own operators do not run on a simulated GPU."""
    _, model = make_model_pair("llama", F16, {}, hidden_size=256, intermediate_size=512, head_dim=64)
    blocks, cache = model.model.layers.to("xpu"), transformers.DynamicCache()
    for marker, token_count in (("PREFILL", 70), ("WARM-UP", 1), ("DECODE", 1), ("CAPTURE", 1)):
        hidden, angles = make_empty(1, token_count, 256, dtype=F16), make_empty(1, token_count, 64, dtype=F16)
        arguments = {"position_embeddings": (angles, angles), "cache": cache}
        print(marker)
        with xpu.capture_graph() if marker == "CAPTURE" else contextlib.nullcontext():
            for block in blocks:
                hidden = block(hidden, **arguments)
    xpu.fake_device.replay_capture()
    print("END", get_plan_details(model))


def run_warm_calls():
    for name, (call, launch_count) in make_warm_calls().items():
        call()
        print(f"BEGIN {name}: {launch_count}")
        call()
        print("END")
