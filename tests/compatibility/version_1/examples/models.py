import torch
import transformers
import torch_qlinear_xpu as qx

name = "sentence-transformers/all-MiniLM-L6-v2"
batch = transformers.AutoTokenizer.from_pretrained(name)(["A short sentence."], return_tensors="pt")
model = qx.quantize_model(transformers.AutoModel.from_pretrained(name), skip=["pooler"])
print(qx.report(model, batch))

qx.save_model(model, "minilm.safetensors")

with torch.device("meta"):
    empty = transformers.AutoModel.from_config(model.config)
loaded = qx.load_model(empty, "minilm.safetensors")
assert torch.equal(loaded(**batch)[0], model(**batch)[0])
