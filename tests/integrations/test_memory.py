"""Peak anonymous memory while loading and saving, in a new process."""

import json
import subprocess
import sys

import torch
import transformers
from support.pretrained import make_mixtral

PROGRAM = """
import ctypes, json, re, sys, threading, time, torch, torch_qlinear_xpu as qx
from pathlib import Path

def read_anonymous_bytes():
    return int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

def measure_peak(action):
    ctypes.CDLL(None).malloc_trim(0)
    samples, is_done = [read_anonymous_bytes()], threading.Event()

    def sample():
        while not is_done.wait(0.003):
            samples.append(read_anonymous_bytes())

    (thread := threading.Thread(target=sample, daemon=True)).start()
    result = action()
    is_done.set()
    thread.join()
    return result, max(samples) - samples[0]

for directory in sys.argv[1:]:
    model, load_peak = measure_peak(lambda: qx.from_pretrained(directory, dtype=torch.float32, optimize=False))
    _, save_peak = measure_peak(lambda: model.save_pretrained(directory))
    size, largest = qx.report(model).total_bytes, 4 * max(p.numel() for p in model.parameters())
    del model
    reload_peak = measure_peak(lambda: qx.from_pretrained(directory, optimize=False))[1]
    print(json.dumps([size, largest, load_peak, save_peak, reload_peak]))
"""


def test_loading_and_saving_hold_one_copy(tmp_path):
    """The checkpoints are bfloat16 and load as float32, so no float tensor can stay mapped."""
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 1024}
    configs = [
        transformers.LlamaConfig(**sizes, num_hidden_layers=16, vocab_size=16384, tie_word_embeddings=True),
        transformers.MixtralConfig(**sizes, num_hidden_layers=12, vocab_size=2048, num_local_experts=4),
    ]
    directories = [tmp_path / name for name in ("warm-up", "dense", "experts")]
    make_mixtral().save_pretrained(directories[0])
    for config, directory in zip(configs, directories[1:], strict=True):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
            parameter.copy_(torch.randn(parameter.shape[-1]).sign())
        model.tie_weights()
        model.save_pretrained(directory)
    output = subprocess.run([sys.executable, "-c", PROGRAM, *directories], check=True, stdout=subprocess.PIPE).stdout
    results = [json.loads(line) for line in output.splitlines()[1:]]
    print(results)
    assert len(results) == 2
    for size, largest, load_peak, save_peak, reload_peak in results:
        assert load_peak < 1.25 * size + largest, results
        assert reload_peak < 1.25 * size and save_peak < size / 4, results
