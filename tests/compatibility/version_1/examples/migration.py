import torch
import torch_qlinear_xpu as qx

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
# was: model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
qx.quantize_model(model)

ops = torch.ops.qlinear_xpu  # was: torch.ops.onednn
x, w = torch.full((4, 64), 255, dtype=torch.uint8), torch.full((16, 64), 127, dtype=torch.int8)
packed = ops.qlinear_prepack(w, None)
y = ops.qlinear_pointwise(x, 1.0, 0, packed, torch.ones(16), None, None, 1.0, 0, torch.float32, "none", [], "")
assert (y == 255 * 127 * 64).all()  # on every CPU
