import contextlib
import os
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from support import xpu

from torch_qlinear_xpu.cli.hub_timeout import limit_hub_timeout
from torch_qlinear_xpu.ops.native import info
from torch_qlinear_xpu.reference import ReferenceMode

limit_hub_timeout()
# Inductor's pool of compile workers takes longer to start than the tests' small graphs take to compile.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@dataclass
class Backend:
    name: str
    device: str

    def __call__(self, value):
        """Moves a tensor to the device with its strides and offset; passes anything else through."""
        if not isinstance(value, torch.Tensor) or self.device == "cpu":
            return value
        storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(self.device)
        return storage.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


def pytest_addoption(parser):
    parser.addoption("--xpu", action="store_true", help="run on device='xpu' instead of the CPU kernels")


def pytest_configure(config):
    if config.getoption("--xpu"):
        xpu.set_up("cpu")


def pytest_ignore_collect(collection_path, config):
    """These directories have their own make targets."""
    excluded = ["install"] if config.getoption("--xpu") else ["install", "xpu"]
    return True if collection_path.name in excluded else None


def pytest_terminal_summary(terminalreporter, config):
    description = xpu.describe() if config.getoption("--xpu") else f"the reference and CPU kernels {info.cpu_kernels()}"
    terminalreporter.write_line(f"ran on {description}")


def pytest_generate_tests(metafunc):
    on_xpu = metafunc.config.getoption("--xpu")
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", ["xpu"] if on_xpu else [*info.cpu_kernels(), "reference"], indirect=True)
    if "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", info.cpu_kernels(), indirect=True)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["xpu" if on_xpu else "cpu"])


def pytest_collection_modifyitems(config, items):
    if config.getoption("--xpu"):
        items[:] = [
            item for item in items if {"backend", "device"} & {*item.fixturenames} or item.path.parent.name == "xpu"
        ]


@contextlib.contextmanager
def use_kernel(name):
    previous = info.cpu_kernel()
    info.cap_cpu_kernel(name)
    yield name
    info.cap_cpu_kernel(previous)


@pytest.fixture
def kernel(request):
    with use_kernel(request.param) as name:
        yield name


@pytest.fixture
def backend(request):
    """Each implementation of the operators in turn."""
    if request.param == "xpu":
        yield Backend("xpu", "xpu")
        return
    with ReferenceMode() if request.param == "reference" else use_kernel(request.param):
        yield Backend(request.param, "cpu")


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs pieces of example code in order, in one namespace and a temporary working directory."""

    def run(sources, filename):
        assert sources, f"{filename} has no examples"
        namespace = {}
        for source in sources:
            exec(compile(source, filename, "exec"), namespace)

    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    return run


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
