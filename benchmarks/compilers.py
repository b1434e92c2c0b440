"""The library as clang builds it, beside the default compiler's build. Needs `make build-clang`."""

import torch

from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from .common import ROOT, format_number, print_summary
from .worker import Worker

LIBRARIES = [ROOT / "torch_qlinear_xpu/libqlinear_cpu.so", ROOT / "build/clang/libqlinear_cpu.so"]
SOURCE = ROOT / "benchmarks/library_calls.py"


def run():
    rows, ratios = [], []
    with Worker(SOURCE) as default_worker, Worker(SOURCE) as clang_worker:
        default_calls, clang_calls = (
            worker.create_contenders("create_calls", library, torch.get_num_threads())
            for worker, library in zip((default_worker, clang_worker), LIBRARIES, strict=True)
        )
        for name in default_calls:
            seconds = time_interleaved({"default": default_calls[name], "clang": clang_calls[name]})
            ratios.append(seconds["default"] / seconds["clang"])
            rows.append([name, *(format_number(t * 1e6) for t in seconds.values()), f"{ratios[-1]:.2f}"])
    print("### Compilers, µs\n")
    print_table(["call", *seconds, "default ÷ clang"], rows)
    print_summary("clang against the default compiler", ratios)
