import torch
import torch_qlinear_xpu as qx

device = "xpu" if torch.accelerator.current_accelerator() == torch.device("xpu") else "cpu"
layer = qx.QLinear.from_float(torch.nn.Linear(256, 128).half()).to(device)
y = layer(torch.randn(16, 256).half().to(device))
