"""python new_user.py DIRECTORY: prints generated text. The first run quantizes and saves, and a later one reloads."""

import sys
from pathlib import Path

import transformers

import torch_qlinear_xpu as qx

directory = Path(sys.argv[1])
source = directory if directory.exists() else "HuggingFaceTB/SmolLM2-135M-Instruct"
load = transformers.AutoModelForCausalLM.from_pretrained if directory.exists() else qx.from_pretrained
model, tokenizer = load(source), transformers.AutoTokenizer.from_pretrained(source)
assert isinstance(model.lm_head, qx.QLinear)
if not directory.exists():
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=8)
print(f"package: {qx.__file__}\ntext: {tokenizer.decode(tokens[0])!r}")
