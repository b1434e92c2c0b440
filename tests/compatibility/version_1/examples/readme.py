import torch, transformers, torch_qlinear_xpu as qx

model = qx.quantize_model(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
print(qx.report(model))
model = torch.compile(model, backend="qlinear_xpu")  # optional; call it under torch.no_grad()
