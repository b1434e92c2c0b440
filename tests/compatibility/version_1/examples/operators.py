import torch
import torch_qlinear_xpu as qx

weight, bias, x = torch.randn(300, 128), torch.randn(300), torch.randn(4, 7, 128)
values, scale = qx.quantize_weight(weight)
packed = qx.prepack(values)
y = qx.linear(x, packed, scale, bias, post_op="gelu_erf")
assert y.shape == (4, 7, 300)

rows, row_scales, _ = qx.quantize_rows(x)  # what the call above did first
assert torch.equal(qx.linear(rows, packed, scale, bias, x_scale=row_scales, post_op="gelu_erf", out_dtype=y.dtype), y)

ops = torch.ops.qlinear_xpu
q = qx.quantize(x, 0.03, 128, torch.uint8)
layer = (q, 0.03, 128, ops.qlinear_prepack(values, None), scale, None)  # input, weight, their scales and zero points
y = ops.qlinear_pointwise(*layer, bias, 1.0, 0, torch.float32, "gelu", [], "tanh")
total = torch.ones_like(y)
ops.qlinear_pointwise.binary(*layer, total, bias, 1.0, 0, torch.float32, 1.0, 0, "sum", 1.0, "relu", [], "")

q = qx.quantize(x, torch.full((7,), 0.05), 0, torch.int8, axis=1)
assert (qx.dequantize(q, 0.05, 0) - x).abs().max() <= 0.0251
transposed = qx.reorder(weight.T, torch.empty(128, 300, dtype=torch.bfloat16))
assert qx.mx_dequantize(*qx.mx_quantize(x, torch.float4_e2m1fn_x2)).shape == x.shape

leaf = x.clone().requires_grad_()
qx.eltwise(leaf, "elu", 0.5).sum().backward()
assert qx.eltwise(q, "tanh", x_scale=0.05, out_scale=1 / 127).dtype == torch.int8
