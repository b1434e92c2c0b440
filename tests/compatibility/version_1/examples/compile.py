import torch
from torch import nn
import torch_qlinear_xpu as qx


def block():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).eval()


model, x = qx.quantize_model(block()), torch.randn(8, 64)
with torch.no_grad():
    y = torch.compile(model, backend="qlinear_xpu")(x)

rows = ({0: torch.export.Dim.DYNAMIC},)
with torch.no_grad():
    lowered = qx.lower(torch.export.export(model, (x,), dynamic_shapes=rows).module())
    program = torch.export.export(lowered, (x,), dynamic_shapes=rows)
package = torch._inductor.aoti_compile_and_package(program, package_path="block.pt2")
assert torch.allclose(torch._inductor.aoti_load_package(package)(x), y)

from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
prepared = prepare_pt2e(torch.export.export(block(), (x,)).module(), quantizer)
prepared(x)
converted = qx.lower(convert_pt2e(prepared))
print(qx.report(converted))  # what was lowered, and why the rest was not
