import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.oracle import is_bitwise_equal
from support.tensors import make_integers
from torch import nn

import torch_qlinear_xpu as qx


def make_mlp(width=200):
    return qx.quantize_model(nn.Sequential(nn.Linear(128, width), nn.GELU(), nn.Linear(width, 96)))


@pytest.mark.parametrize("model_count", [1, 8])
def test_concurrent_calls_match_sequential_calls(model_count):
    layers = [make_mlp(200 + 50 * i) for i in range(model_count)]
    jobs = [(layers[i % model_count], torch.randn(1 + 37 * i % 150, 128)) for i in range(160)]

    def run(job):
        with torch.inference_mode():
            return job[0](job[1])

    with ThreadPoolExecutor(8) as pool:
        assert all(map(is_bitwise_equal, pool.map(run, jobs), [*map(run, jobs)], strict=True))


def test_the_gil_is_released_during_a_kernel():
    """With a very long switch interval, only a call that releases the GIL lets the other thread run."""
    x, packed, events = torch.randn(2000, 1024), qx.prepack(make_integers((2048, 1024), torch.int8)), []
    start_event, interval = threading.Event(), sys.getswitchinterval()
    thread = threading.Thread(target=lambda: start_event.wait() and events.append("ran"))
    thread.start()
    sys.setswitchinterval(1000)
    try:
        start_event.set()
        deadline = time.monotonic() + 20
        while not events and time.monotonic() < deadline:
            qx.linear(x, packed, 1.0)
        assert events
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")  # the case under test
def test_forked_workers():
    """As in a DataLoader, which gives each worker one thread: GNU OpenMP's pool does not survive a fork."""
    model, x = make_mlp(), torch.randn(300, 128)
    expected = model(x)

    def run_worker():
        torch.set_num_threads(1)
        os._exit(0 if is_bitwise_equal(model(x), expected) else 1)

    process = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_thread_count_may_change_between_calls(set_threads):
    layer, x = make_mlp(700)[0], torch.randn(333, 128)
    expected = layer(x)
    for count in (1, 5, 2, 16, 3):
        set_threads(count)
        assert is_bitwise_equal(layer(x), expected)


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_million_calls_leak_no_memory(set_threads):
    set_threads(1)
    ops, scale, calls = torch.ops.qlinear_xpu, torch.ones(9), []
    for row_count, in_features in (
        (row_count, in_features) for row_count in range(1, 6) for in_features in range(3, 200, 20)
    ):
        x, q, packed = (
            torch.randn(row_count, in_features),
            make_integers((row_count, in_features), torch.int8),
            qx.prepack(make_integers((9, in_features), torch.int8)),
        )
        layer, output = (q, 1.0, 0, packed, scale, None), (None, 1.0, 0, None)
        calls += [
            (ops.linear.default, (x, packed, scale, scale, True, None, "gelu_erf")),
            (ops.fused_linear.default, (x, [packed], [scale], [None], True, "swish", None, None, False, "rms")),
            (ops.qlinear_pointwise.default, (*layer, *output, "leaky_relu", [0.1], "")),
            (ops.qlinear_pointwise.binary, (*layer, scale, *output, 1.0, 0, "add", 1.0, "relu", [], "")),
        ]

    def run(call_count):
        for _ in range(call_count // len(calls)):
            for op, arguments in calls:
                op(*arguments)
        return get_resident_bytes()

    initial_bytes = run(10_000)
    assert run(1_000_000) - initial_bytes < 2 << 20


def test_an_output_of_more_than_2_to_the_31_elements():
    row_count, out_features = 2**19 + 3, 4096
    x, w = make_integers((row_count, 1), torch.int8), make_integers((out_features, 1), torch.int8)
    y = qx.linear(x, qx.prepack(w), 1 / 128, x_scale=1.0)
    for part in (slice(5), slice(-5, None)):
        assert torch.equal(y[part], (x[part].double() @ w.double().T / 128).round().clamp(-128, 127).char())
    tail = y[-3:].float()
    qx.reorder(x.expand(row_count, out_features), y, sum_scale=1.0)
    assert torch.equal(y[-3:], (tail + x[-3:]).clamp(-128, 127).char())


def test_a_call_allocates_only_its_output():
    layer, x = qx.QLinear.from_float(nn.Linear(768, 768)), torch.randn(5, 768)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = layer(x)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == y.nbytes


def test_conversion_peaks_at_twice_the_largest_layer_and_keeps_one_copy():
    program = """
import re, torch, tqdm, torch_qlinear_xpu as qx
def get_status(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
qx.quantize_model(torch.nn.Linear(64, 64))
model = torch.nn.Sequential(*[torch.nn.Linear(3072, 3072) for _ in range(4)])
before, layer = get_status("VmRSS"), model[0].weight.nbytes
qx.quantize_model(model)
retained = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
print((get_status("VmHWM") - before) / layer, retained / (4 * layer), (before - get_status("VmRSS")) / layer)
"""
    peak, retained, freed = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert peak < 2 and 0.25 <= retained < 0.27 and freed > 2
