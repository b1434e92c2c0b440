"""Descriptions of the devices and package versions that the commands use."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from ..ops import xpu
from ..ops.kernels import get_kernel_name


def list_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(str(accelerator), index) for index in range(count))]


def _get_cpu_name() -> str:
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    if len(fields) < 3:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        name = f"{_get_cpu_name()}, {torch.get_num_threads()} threads"
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    if device.type == "xpu":
        name += f", driver {torch.xpu.get_device_properties(device).driver_version}"
    load_error = f" ({xpu.load()})" if device.type == "xpu" and xpu.load() else ""
    return f"{device}: {name}, kernel {get_kernel_name(device)}{load_error}"


def describe_versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in ("torch-qlinear-xpu", "torch", "onednn", "intel-sycl-rt"):
        versions += [f"{name} {distribution.version}" for distribution in metadata.distributions(name=name)][:1]
    return ", ".join(versions)
