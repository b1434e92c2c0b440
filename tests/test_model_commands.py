"""`generate` and `bench --model`, on a small random model with a real tokenizer."""

import io
import re

import pytest
import torch
import transformers

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli import bench, generate

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("model"), transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=96, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def test_generate_continues_one_chat(directory, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello {name}\n\nWhy?\n"))
    assert generate.run(directory, None, None, "cpu", 4) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"\[4 tokens, [\d.]+ tokens per second\]", output)) == 2

    model, tokenizer = qx.from_pretrained(directory), transformers.AutoTokenizer.from_pretrained(directory)
    messages = []
    for prompt in ("Hello {name}", "Why?"):
        messages.append({"role": "user", "content": prompt})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0, -4:], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        assert reply in output
    assert qx.report(model).blocks and all(block.details == "planned" for block in qx.report(model).blocks)


@pytest.mark.parametrize(
    ("prompt", "device_name", "max_new_tokens", "message"),
    [("a " * 100, "cpu", 1, "the prompt has 1.. tokens"), ("a", "gpu", 1, "gpu"), ("a", "cpu", 0, "tokens is 0")],
)
def test_generate_rejects_invalid_arguments(directory, prompt, device_name, max_new_tokens, message):
    with pytest.raises(SystemExit, match=message):
        generate.run(directory, prompt, None, device_name, max_new_tokens)


@torch.no_grad()
def test_bench_times_decoders_and_encoders(directory, tmp_path, capsys):
    transformers.BertModel(transformers.BertConfig(vocab_size=100, **SIZES)).save_pretrained(tmp_path / "float")
    qx.from_pretrained(tmp_path / "float").save_pretrained(tmp_path / "int8")
    for name, row in ((directory, "decode"), (tmp_path / "float", "forward"), (tmp_path / "int8", "forward")):
        assert bench.run(model=str(name)) == 0
        output = capsys.readouterr().out
        assert f"| {row} tokens/s" in output and re.search(r"weights, MB .* 0\.\d+x", output)
