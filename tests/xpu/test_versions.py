"""Resolves the `xpu` extra against empty wheels that have the requirements of the real ones."""

import subprocess
import sys
import tomllib
import zipfile

import pytest
from support import xpu

# oneDNN version: the oldest SYCL runtime that it accepts
ONEDNN_RELEASES = {"2026.0.0": "2026.0", "2026.0.2": "2026.1", "2026.1.0": "2026.2"}
# torch version: the SYCL runtime that it pins
TORCH_RELEASES = {"2.15.0": "2026.0.0", "2.15.1": "2026.1.2", "2.99.0": "2026.2.1"}
INSTALLERS = {
    "pip": lambda python: [sys.executable, "-m", "pip", "--python", python, "install"],
    "uv": lambda python: [sys.executable, "-m", "uv", "pip", "install", "--no-cache", "--python", python],
}


def write_wheel(directory, name, version, *requirements):
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")


@pytest.mark.parametrize("installer", INSTALLERS)
@pytest.mark.parametrize(("torch_version", "onednn_version"), [("2.15.0", "2026.0.0"), ("2.15.1", "2026.0.2")])
def test_extra_keeps_torch_and_selects_the_newest_compatible_onednn(installer, torch_version, onednn_version, tmp_path):
    project = tomllib.loads((xpu.TESTS.parent / "pyproject.toml").read_text())["project"]
    torch_requirements = [requirement for requirement in project["dependencies"] if requirement.startswith("torch")]
    write_wheel(tmp_path, "project", "1", *torch_requirements, *project["optional-dependencies"]["xpu"])
    for version, runtime in ONEDNN_RELEASES.items():
        write_wheel(tmp_path, "onednn", version, f"dpcpp_cpp_rt>={runtime}")
    for version, runtime in TORCH_RELEASES.items():
        write_wheel(tmp_path, "torch", version, f"dpcpp_cpp_rt=={runtime}")
        write_wheel(tmp_path, "dpcpp_cpp_rt", runtime)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    for name, requirement in [("uv", f"torch=={torch_version}"), (installer, "project")]:
        command = INSTALLERS[name](tmp_path / "venv/bin/python")
        subprocess.run([*command, "--quiet", "--no-index", "--find-links", tmp_path, requirement], check=True)
    installed = {path.stem for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")}
    assert {f"torch-{torch_version}", f"onednn-{onednn_version}"} <= installed
