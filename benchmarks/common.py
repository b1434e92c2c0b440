"""Paths, setup, hardware baselines and formatting for all benchmark sections."""

import ctypes
import functools
import logging
import os
import subprocess
import warnings
from pathlib import Path
from statistics import geometric_mean

import torch
import transformers

from torch_qlinear_xpu.cli.machine import describe_device, describe_versions

from .environment import AVX2_CAP_NOTE, IS_CAPPED_TO_AVX2

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "build/benchmarks"
ROUND_COUNT = int(os.environ.get("BENCHMARK_ROUNDS", "3"))  # of the whole-model benchmarks


def start_benchmark(thread_count):
    """Configures the process, and prints the versions and the machine."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    CACHE.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(thread_count)
    print(f"{describe_versions()}\n{describe_device(torch.device('cpu'))}\n")
    if IS_CAPPED_TO_AVX2:
        print(f"{AVX2_CAP_NOTE}\n")


@functools.cache
def load_baselines():
    """Also defines torch.ops.empty, which has every operator's schema and does nothing."""
    library, torch_dir = CACHE / "baselines.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-fopenmp", "-shared", "-fPIC", "-DTORCH_TARGET_VERSION=0x020f000000000000"]
    paths = ["-I", ROOT / "csrc", "-I", torch_dir / "include", ROOT / "benchmarks/baselines.cpp"]
    subprocess.run(["c++", *flags, *paths, torch_dir / "lib/libtorch_cpu.so", "-o", library], check=True)
    loaded = ctypes.CDLL(library)
    loaded.run_multiply_loop.restype = ctypes.c_int64
    return loaded


def create_multiply_baseline():
    """(a call that runs only the kernel's multiply instruction, its multiply-accumulate count or 0 if unknown)"""
    kernel = torch.ops.qlinear_xpu_info.cpu_kernel().encode()
    call = functools.partial(load_baselines().run_multiply_loop, kernel, torch.get_num_threads(), ctypes.c_int64(10**6))
    return call, call()


def create_read_baseline(byte_count):
    """A call that only reads `byte_count` bytes, from huge pages."""
    memory = torch.ops.qlinear_xpu.dequantize(torch.ones(byte_count // 4, dtype=torch.int8), torch.float32, 1.0, 0)
    return lambda: load_baselines().run_read_loop(
        ctypes.c_void_p(memory.data_ptr()), ctypes.c_int64(byte_count), torch.get_num_threads()
    )


def format_number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def print_summary(label, ratios):
    print(f"{label}: geometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x\n", flush=True)


def compute_relative_error(actual, exact):
    return float((torch.as_tensor(actual).double() - exact).norm() / exact.norm())
