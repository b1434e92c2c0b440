"""One call of each hot loop. Runs in a worker, and loads only the shared library, not the Python package."""

from functools import partial

import torch


def create_calls(library_path, thread_count):
    torch.ops.load_library(library_path)
    torch.ops.qlinear_xpu_info.cap_cpu_kernel("")
    torch.set_num_threads(thread_count)
    torch.manual_seed(0)
    ops, x, scale = torch.ops.qlinear_xpu, torch.randn(256, 768), torch.rand(3072) / 100
    packed = ops.qlinear_prepack((torch.randn(3072, 768) * 30).clamp(-127, 127).char(), None)
    q, qkv = ops.quantize(x, torch.int8, 0.03, 0), torch.randn(3, 1, 12, 128, 64)
    calls = {
        f"linear {row_count} × 768 × 3072": partial(ops.linear, x[:row_count], packed, scale, scale, True)
        for row_count in (1, 8, 128)
    }
    calls |= {
        "linear 128 × 768 × 3072, GELU": partial(ops.linear, x[:128], packed, scale, scale, True, None, "gelu_erf"),
        "quantize_rows": partial(ops.quantize_rows, x),
        "quantize_rows, rotated": partial(ops.quantize_rows, x, True),
        "attention, 128 queries": partial(ops._attention, *qkv, None, False, None),
        "attention, 1 query": partial(ops._attention, qkv[0, :, :, :1], *qkv[1:], None, False, None),
        "quantize": partial(ops.quantize, x, torch.int8, 0.03, 3),
        "dequantize": partial(ops.dequantize, q, torch.float32, 0.03, 3),
        "reorder to bfloat16": partial(ops.reorder, x, x.bfloat16()),
        "reorder, transposing": partial(ops.reorder, x.T, torch.empty(768, 256)),
        "mx_quantize": partial(ops.mx_quantize, x, torch.float8_e4m3fn),
    }
    return calls | {name: partial(ops.eltwise_no_grad, x, name) for name in ("gelu_erf", "swish", "tanh", "exp")}
