"""Builds the shared libraries with CMake, against the torch that the user already has."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
ONEAPI = ["onednn-devel==2026.0.0", "onednn==2026.0.0", "intel-sycl-rt==2026.0.0", "intel-opencl-rt==2026.0.0"]
FIND_TORCH = """
import importlib.metadata, importlib.util
print(importlib.metadata.version("torch"), importlib.util.find_spec("torch").submodule_search_locations[0])
"""


def find_target_python() -> Path:
    """The interpreter of the environment that the package is being installed into."""
    if "UV" not in os.environ:  # pip builds with that interpreter
        return Path(sys.executable)
    # uv builds in a temporary environment and overwrites VIRTUAL_ENV, but an activated environment is still on PATH.
    on_path = [Path(entry).parent for entry in os.get_exec_path()]
    prefixes = [prefix for prefix in on_path if (prefix / "pyvenv.cfg").exists() and prefix != Path(sys.prefix)]
    prefixes += [
        Path(os.environ[name], end) for name, end in [("CONDA_PREFIX", ""), ("PWD", ".venv")] if name in os.environ
    ]
    candidates = (prefix / "bin/python3" for prefix in prefixes)
    return next(filter(Path.exists, candidates), Path(sys.base_prefix, "bin/python3"))


def find_torch() -> tuple[str, Path] | None:
    """(version, directory) of the torch whose headers the build uses.

    Build isolation hides installed packages. Querying the target environment saves a download of several gigabytes.
    """
    unisolated = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for python, environment in [
        (sys.executable, None),
        (shutil.which(find_target_python()) or sys.executable, unisolated),
    ]:
        result = subprocess.run([python, "-c", FIND_TORCH], env=environment, capture_output=True, text=True)
        if result.returncode == 0:
            version, directory = result.stdout.strip().split(" ", 1)
            return version, Path(directory)
    return None


TORCH = find_torch()
if sys.platform != "linux":
    sys.exit(f"torch-qlinear-xpu supports Linux only, and this is {sys.platform}")
if TORCH and tuple(int(part) for part in TORCH[0].split(".")[:2]) < (2, 15):
    sys.exit(f"torch-qlinear-xpu needs torch 2.15 or later, and found {TORCH[0]} in {TORCH[1]}. Upgrade torch first.")
TORCH_HAS_XPU = TORCH is not None and (TORCH[1] / "lib/libtorch_xpu.so").exists()
WITH_SYCL = os.environ.get("QLINEAR_XPU_SYCL", "1" if TORCH_HAS_XPU else "0") not in ("", "0")


def get_oneapi_prefixes() -> list[str]:
    """These packages install into a prefix's include and lib directories, three levels above site-packages."""
    names = [requirement.split("==")[0] for requirement in ONEAPI]
    return [str(Path(importlib.metadata.distribution(name).locate_file("../../..")).resolve()) for name in names]


class CMakeBuild(build_ext):
    def get_ext_filename(self, name: str) -> str:
        return name.replace(".", "/") + ".so"

    def run(self) -> None:
        # The Makefile builds the libraries itself, incrementally.
        if not os.environ.get("QLINEAR_XPU_SKIP_BUILD"):
            super().run()

    def build_extensions(self) -> None:
        compiler = os.environ.get("CXX", "c++")
        if not shutil.which(compiler.split()[0]):
            sys.exit(
                f"torch-qlinear-xpu needs a C++ compiler (g++ 12 or clang 19 or later), but {compiler} was not found."
            )
        output_directory = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = {
            "QLX_TORCH_DIR": TORCH[1],
            "QLX_OUTPUT_DIR": output_directory,
            "QLX_ONEAPI_DIRS": ";".join(get_oneapi_prefixes()) if WITH_SYCL else "",
        }
        if not WITH_SYCL:
            (output_directory / "libqlinear_xpu.so").unlink(missing_ok=True)
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        configure = ["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", self.build_temp, *definitions]
        print(*configure, flush=True)
        subprocess.run(configure, check=True, env={**os.environ, "CXX": compiler})
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


class AnyPythonWheel(bdist_wheel):
    """The libraries use neither Python's ABI nor torch's unstable one."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    setup_requires=([] if TORCH else ["torch>=2.15"]) + (ONEAPI if WITH_SYCL else []),
    ext_modules=[Extension(f"torch_qlinear_xpu.libqlinear_{name}", []) for name in ["cpu", "xpu"][: 1 + WITH_SYCL]],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": AnyPythonWheel},
)
