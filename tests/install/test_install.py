"""Installs outside the checkout, as users do. Slow, and needs the package index: `make test-install`."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST_TORCH = "2.15"
TORCH_VERSION = importlib.metadata.version("torch")


def run_command(*command, cwd="/", expects_failure=False, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert bool(result.returncode) == expects_failure, result.stdout + result.stderr
    return result.stdout + result.stderr


def create_environment(directory, torch_requirement):
    """uv links the packages from its cache, so this is quick."""
    run_command("uv", "venv", "--seed", "--python", sys.executable, directory)
    run_command("uv", "pip", "install", "--python", directory, torch_requirement, "transformers")
    return directory


def get_torch_version(environment):
    (metadata_directory,) = environment.glob("lib/*/site-packages/torch-*.dist-info")
    return metadata_directory.name.removeprefix("torch-").removesuffix(".dist-info")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a separate repository."""
    directory = tmp_path_factory.mktemp("source")
    for name in run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run_command(
        "sh",
        "-c",
        "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test",
        cwd=directory,
    )
    return directory


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment with the installed version of torch."""
    yield create_environment(tmp_path / "env", f"torch=={TORCH_VERSION}")
    shutil.rmtree(tmp_path / "env")


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by pip from the sdist, against the installed torch."""
    output_directory = tmp_path_factory.mktemp("dist")
    run_command(
        "uv", "build", "--sdist", "--no-build-isolation", "--python", sys.executable, "-o", output_directory, source
    )
    (sdist,) = output_directory.glob("*.tar.gz")
    log = run_command(sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "-w", output_directory, sdist)
    assert "Collecting torch" not in log
    (path,) = output_directory.glob("*-py3-none-linux_*.whl")
    return path


def assert_demo_runs(environment, torch_version=TORCH_VERSION):
    assert "int8: Wrap the loaf" in run_command(environment / "bin/python", "-m", "torch_qlinear_xpu", "demo")
    assert get_torch_version(environment).startswith(torch_version), "torch was replaced"


def install_package(installer, environment, requirement):
    """Into the activated environment. Returns the log."""
    return run_command("sh", "-c", f". {environment}/bin/activate && {installer} install --verbose {requirement}")


def assert_new_user_succeeds(environment, directory):
    """Quantizes, saves and generates; then reloads and generates in a second process, and with the command."""
    python, script = environment / "bin/python", shutil.copy(Path(__file__).with_name("new_user.py"), directory)
    texts = []
    for _ in range(2):
        log = run_command(python, script, "saved", cwd=directory)
        assert f"package: {environment}/" in log
        texts += re.findall(r"^text: (.*)", log, re.M)
    assert "Paris" in texts[0] and texts[1] == texts[0]
    arguments = ("generate", "saved", "What is the capital of France?", "--max-new-tokens", "16")
    assert "Paris" in run_command(python, "-m", "torch_qlinear_xpu", *arguments, cwd=directory)


@pytest.mark.parametrize(
    ("installer", "torch_version"), [("pip", TORCH_VERSION), ("uv pip", TORCH_VERSION), ("uv pip", OLDEST_TORCH)]
)
def test_one_wheel_serves_every_supported_torch(wheel, tmp_path, installer, torch_version):
    environment = create_environment(tmp_path / "env", f"torch=={torch_version}.*")
    install_package(installer, environment, wheel)
    assert_new_user_succeeds(environment, tmp_path)
    assert_demo_runs(environment, torch_version)
    run_command(environment / "bin/python", "-m", "torch_qlinear_xpu", "check")
    shutil.rmtree(environment)


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_git_url_builds_against_the_installed_torch(source, environment, tmp_path, installer):
    assert f"-DQLX_TORCH_DIR={environment}" in install_package(installer, environment, f"git+file://{source}")
    assert_new_user_succeeds(environment, tmp_path)
    assert_demo_runs(environment)


def test_one_command_adds_the_xpu_backend(source, environment):
    run_command(environment / "bin/pip", "install", ".[xpu]", cwd=source, QLINEAR_XPU_SYCL="1")
    program = "from torch_qlinear_xpu.ops import xpu; print('problem:', xpu.load())"
    assert "problem: None" in run_command(environment / "bin/python", "-c", program)
    assert_demo_runs(environment)


@pytest.mark.parametrize("runtime", ["2026.0.0", "2026.1.2"])
def test_xpu_extra_accepts_the_runtimes_that_torch_pins(wheel, environment, runtime):
    pins = [f"{name}=={runtime}" for name in ("intel-sycl-rt", "dpcpp-cpp-rt", "intel-opencl-rt", "intel-cmplr-lib-rt")]
    plan = run_command("uv", "pip", "install", "--dry-run", "--python", environment, f"{wheel}[xpu]", *pins)
    assert "+ onednn==" in plan and f"+ intel-sycl-rt=={runtime}" in plan and " torch==" not in plan


def test_missing_compiler_is_reported(source, environment):
    log = run_command(environment / "bin/pip", "install", source, expects_failure=True, CXX="absent-g++")
    assert "needs a C++ compiler" in log and "absent-g++ was not found" in log


@pytest.mark.parametrize("command", ["pip install", "uv pip install", "deactivate && uv pip install"])
def test_old_torch_is_reported_and_not_replaced(source, tmp_path, command):
    """Also checks that the build finds the target environment: activated, or `.venv` in the working directory."""
    environment = tmp_path / ".venv"
    run_command("uv", "venv", "--seed", "--python", sys.executable, environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "torch").mkdir()
    (packages / "torch-2.9.1.dist-info").mkdir()
    (packages / "torch-2.9.1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.9.1\n")
    # PATH holds uv alone, since the environment that runs the tests would count as activated.
    (tmp_path / "uv").symlink_to(shutil.which("uv"))
    script = f". .venv/bin/activate && {command} {source}"
    log = run_command("sh", "-c", script, cwd=tmp_path, expects_failure=True, PATH=f"{tmp_path}:{os.defpath}")
    assert f"needs torch {OLDEST_TORCH} or later, and found 2.9.1" in " ".join(log.split())
    assert get_torch_version(environment) == "2.9.1"
