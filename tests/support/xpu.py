"""Gives the tests an `xpu` device: the real one if torch has one, else the fake device."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import wrapt

from torch_qlinear_xpu.ops.xpu import get_runtime_directory, load_onednn

TESTS = Path(__file__).parents[1]
IS_REAL = torch.xpu.is_available()
SIMULATOR = TESTS.parent / "build/simulator"
_DRIVER_LIBRARIES = SIMULATOR / "root/usr/lib/x86_64-linux-gnu"
# Intel's driver generates code for these and accepts their work, but computes nothing.
# name: (product, slices x subslices x execution units, PCI device ID)
SIMULATED_GPUS = {
    "b580": ("bmg-g21", "5x4x8", "e20b"),
    "a770": ("acm-g10", "8x4x16", "56a0"),
    "lunar_lake": ("lnl-m", "2x4x8", None),
    "meteor_lake": ("mtl-h", "2x4x16", None),
    "max": ("pvc", "4x16x8", None),
}
fake_device = None


def _compute_histogram(x, *arguments):
    """Unlike the CPU, accelerators accept integers."""
    return torch.histc(x.cpu().double(), *arguments).to(x.device, x.dtype)


def _enable_in_accelerate(module):
    module.is_xpu_available = lambda *arguments, **options: True


def _reject_memory_query(device=None):
    raise RuntimeError("the fake device has no memory statistics")


def set_up(target):
    """`target` is "cpu" for the SYCL CPU device, or the simulated GPU that `run_program` started this process for."""
    global fake_device
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download kernels for a model on xpu
    if IS_REAL:
        return
    if target == "cpu":
        os.environ["OCL_ICD_FILENAMES"] = f"{get_runtime_directory()}/libintelocl.so"
        os.environ["CL_CONFIG_CPU_O0_VECTORIZATION"] = "1"  # else unoptimized kernels get wrong sub-group shuffles
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that oneDNN supports the same dtypes on every machine
    load_onednn()
    fake_device = ctypes.CDLL(str(TESTS / "xpu/libfake_device.so"))
    fake_device.get_device_name.restype = ctypes.c_char_p
    fake_device.time_direct_matmul.restype = ctypes.c_double
    fake_device.has_distinct_devices.restype = ctypes.c_bool
    properties = SimpleNamespace(
        name=fake_device.get_device_name().decode().strip(), driver_version="none", has_fp64=True
    )
    torch.library.impl("aten::histc", "xpu", _compute_histogram)
    wrapt.register_post_import_hook(_enable_in_accelerate, "accelerate.utils.modeling")
    torch.xpu._lazy_init = lambda: None
    torch.xpu.mem_get_info = _reject_memory_query
    torch.xpu.current_device = torch.accelerator.current_device_index
    torch.xpu.get_device_properties = lambda device=None: properties
    torch.xpu.synchronize = lambda device=None: fake_device.synchronize_queues()


def describe():
    name = torch.xpu.get_device_name()
    return name if IS_REAL else f"a fake xpu device: the SYCL CPU device {name!r}"


@contextlib.contextmanager
def capture_graph():
    """Records the fake device's current queue into a SYCL graph, for `fake_device.replay_capture()`."""
    fake_device.begin_capture()
    try:
        yield
    finally:
        fake_device.end_capture()


def count_captured_commands():
    """(kernels, other commands)"""
    counts = ctypes.c_int(), ctypes.c_int()
    fake_device.count_captured_commands(*map(ctypes.byref, counts))
    return tuple(count.value for count in counts)


def get_driver_launcher():
    """The command prefix that runs a program with the simulator's C library, which the driver needs."""
    assert _DRIVER_LIBRARIES.is_dir(), f"{SIMULATOR} holds no simulator: run `make test-xpu`"
    loader, library_path = _DRIVER_LIBRARIES / "ld-linux-x86-64.so.2", f"{get_runtime_directory()}:{_DRIVER_LIBRARIES}"
    return [loader, "--preload", SIMULATOR / "libresidency.so", "--library-path", library_path]


def _get_simulator_environment(gpu):
    product, configuration, device_id = SIMULATED_GPUS[gpu]
    return {
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "5",  # discards every command
        "CreateMultipleRootDevices": "2",
        "UseAubStream": "0",
        "UseExternalAllocatorForSshAndDsh": "0",
        "ProductFamilyOverride": product,
        "HardwareInfoOverride": configuration,
        **({"ForceDeviceId": device_id} if device_id else {}),
        "NEO_CACHE_PERSISTENT": "1",
        "NEO_CACHE_DIR": str(SIMULATOR),
        "ONEAPI_DEVICE_SELECTOR": "level_zero:gpu",
        "ZE_ENABLE_ALT_DRIVERS": str(_DRIVER_LIBRARIES / "libze_intel_gpu.so.1"),
        "OCL_ICD_FILENAMES": str(_DRIVER_LIBRARIES / "intel-opencl/libigdrcl.so"),
        "UMF_ZE_LOADER_LIB_NAME": str(SIMULATOR / "libresidency.so"),
    }


def run_program(target, source, directory, **environment):
    """Runs Python source in a new process, since a process has one SYCL platform. Returns its standard output."""
    prelude = f"import torch\nfrom support import xpu\nxpu.set_up({target!r})\nimport torch_qlinear_xpu as qx\n"
    command = [sys.executable, "-u", "-c", prelude + source]
    if target in SIMULATED_GPUS:
        command, environment = get_driver_launcher() + command, _get_simulator_environment(target) | environment
    python_path = os.pathsep.join([str(TESTS), str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": python_path, **environment}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, f"exit {process.returncode}\n{process.stdout[-2000:]}{process.stderr[-4000:]}"
    return process.stdout
