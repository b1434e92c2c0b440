"""The name of the kernel that serves a device."""

import torch

from .native import info
from .xpu import get_backend_name


def get_kernel_name(device: torch.device) -> str:
    return {"cpu": info.cpu_kernel(), "xpu": "onednn+sycl", "reference": "reference"}[get_backend_name(device)]
