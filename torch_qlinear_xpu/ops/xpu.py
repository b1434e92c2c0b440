"""Loads the Intel GPU back end, or reports why it cannot be loaded."""

import ctypes
import functools
import os
import re
from pathlib import Path

import torch

from .native import PACKAGE

LIBRARY = PACKAGE / "libqlinear_xpu.so"
_REINSTALL_HINT = 'reinstall from the source directory with: QLINEAR_XPU_SYCL=1 pip install ".[xpu]"'
_SYCL_LIBRARY_NAME = re.compile(r"libsycl\.so\.\d+")


def _get_required_runtime() -> str:
    return _SYCL_LIBRARY_NAME.findall(LIBRARY.read_bytes().decode("latin-1"))[0]


def _get_loaded_runtimes() -> set[str]:
    return set(_SYCL_LIBRARY_NAME.findall(Path("/proc/self/maps").read_text()))


def get_runtime_directory() -> Path:
    """pip puts oneDNN and its dependencies in the environment's lib directory, which the loader does not search."""
    from importlib.metadata import distribution

    return Path(str(distribution("onednn").locate_file("../.."))).resolve()


def load_onednn() -> None:
    directory = get_runtime_directory()
    for name in ("libintlc.so.5", "libimf.so", "libsvml.so", "libtbb.so.12", "libsycl.so.9", "libdnnl.so.3"):
        try:
            ctypes.CDLL(name, os.RTLD_NOLOAD)  # the copy that torch has loaded has priority
        except OSError:
            ctypes.CDLL(str(directory / name))


@functools.cache
def load() -> str | None:
    """Returns None once the back end is loaded, or else the cause of the failure and how to fix it."""
    if not LIBRARY.exists():
        return f"the XPU back end was not built; {_REINSTALL_HINT}"
    required, loaded = _get_required_runtime(), _get_loaded_runtimes()
    if loaded - {required}:
        return f"the XPU back end needs {required}, but torch has loaded {', '.join(sorted(loaded))}; {_REINSTALL_HINT}"
    try:
        load_onednn()
        ctypes.CDLL(str(LIBRARY))
    except (ImportError, OSError) as error:
        return f"the XPU back end could not be loaded ({error}); {_REINSTALL_HINT}"
    return None


def get_backend_name(device: torch.device) -> str:
    """Which implementation serves a device: "cpu", "xpu" or "reference"."""
    native = device.type == "cpu" or (device.type == "xpu" and load() is None)
    return device.type if native else "reference"
