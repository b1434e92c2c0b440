"""Memory, time and forks, each in a new process."""

import subprocess
import sys

import torch
from torch import nn

from torch_qlinear_xpu import QLinear
from torch_qlinear_xpu.weight import QuantizedWeight

PEAK_MEMORY_PROGRAM = """
import re, sys, torch, safetensors, torch_qlinear_xpu as qx
from pathlib import Path

def read_status(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

x = torch.randn(2, 1024, requires_grad=True)
for row_count in (100, 100_000):  # the first pass loads code
    layer = qx.QLinear(1024, row_count)
    for action in (
        lambda: layer.weight[5] + 0,
        lambda: layer.state_dict(),
        lambda: qx.report(layer, x),
        lambda: layer(x).sum().backward(),
        lambda: qx.save_model(layer, sys.argv[1]),
    ):
        Path("/proc/self/clear_refs").write_text("5")
        before = read_status("VmRSS")
        action()
        if row_count > 100:
            print((read_status("VmHWM") - before) / layer.weight.nbytes)
"""

FORK_PROGRAM = """
import os, signal, torch, torch_qlinear_xpu as qx
torch.set_num_threads(2)
model, x = qx.quantize_model(torch.nn.Linear(1024, 1024)), torch.randn(300, 1024)
for _ in range(2):  # before and after a forward call in the parent
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(0 if model(x).isfinite().all() else 1)
    print(os.waitpid(child, 0)[1])
    model(x)
"""


def run_program(source, *arguments):
    return subprocess.check_output([sys.executable, "-c", source, *arguments], text=True).split()


def test_reading_and_saving_need_memory_for_a_block_of_rows(tmp_path):
    ratios = [float(ratio) for ratio in run_program(PEAK_MEMORY_PROGRAM, tmp_path / "model")]
    assert len(ratios) == 5 and max(ratios) < 0.5, ratios


def test_forked_child_runs_the_model():
    assert run_program(FORK_PROGRAM) == ["0", "0"]


def test_iteration_dequantizes_each_row_once(monkeypatch):
    layer, dequantize, row_counts = QLinear.from_float(nn.Linear(64, 200)), QuantizedWeight.dequantize, []

    def count_rows(*arguments):
        row_counts.append(len(result := dequantize(*arguments)))
        return result

    monkeypatch.setattr(QuantizedWeight, "dequantize", count_rows)
    by_iteration, by_index = [row.sum() for row in layer.weight], [layer.weight[i].sum() for i in range(200)]
    assert sum(row_counts) == 400 and torch.equal(torch.stack(by_iteration), torch.stack(by_index))
