"""Loads the library that defines the operators and holds the CPU kernels."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._torch_compat.dispatch import disable_dispatch_modes

PACKAGE = Path(__file__).parent.parent
OLDEST_TORCH = (2, 15)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
    raise ImportError(f"torch-qlinear-xpu needs torch 2.15 or later, and found {torch.__version__}")

LIBRARY_PATH = PACKAGE / "libqlinear_cpu.so"
if not LIBRARY_PATH.exists():
    raise ImportError(
        f"{PACKAGE} is a source directory that has not been built: run `make build` in the checkout, "
        "or start Python elsewhere to use an installed copy"
    )
torch.ops.load_library(str(LIBRARY_PATH))

ops = torch.ops.qlinear_xpu
checks = torch.ops.qlinear_xpu_check
info = torch.ops.qlinear_xpu_info

info.cap_cpu_kernel(os.environ.get("QLINEAR_XPU_ISA", ""))


def call_with_concrete_sizes(query: Callable[..., Any], *args: Any) -> Any:
    """Calls an `info` operator during tracing, which specializes the graph on the symbolic numbers in `args`."""
    convert: dict[type, Callable[[Any], Any]] = {torch.SymInt: int, torch.SymFloat: float}
    concrete_args = [convert[type(arg)](arg) if type(arg) in convert else arg for arg in args]
    with disable_dispatch_modes():
        return query(*concrete_args)
