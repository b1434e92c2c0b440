import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import xpu
from support.oracle import is_bitwise_equal
from support.tensors import make_integers

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli import check

needs_fake_device = pytest.mark.skipif(xpu.IS_REAL, reason="drives the fake device's queues and devices")
LINEAR_OF_ONES = (
    "qx.linear(torch.ones(2, 16).to({0!r}), qx.prepack(torch.ones(4, 16, dtype=torch.int8).to({0!r})), 1.0).cpu()"
)


def make_ones_layer(device="xpu"):
    x, packed = torch.ones(4, 64).to(device), qx.prepack(torch.ones(8, 64, dtype=torch.int8).to(device))
    return x, lambda: qx.linear(x, packed, 1.0)


@needs_fake_device
def test_work_is_submitted_to_the_current_queue():
    """Only the second queue records. oneDNN's CPU engine has to wait, which a recording queue rejects."""
    x, layer = make_ones_layer()
    assert (layer().cpu() == 64).all()
    xpu.fake_device.use_queue(1)
    try:
        with xpu.capture_graph():
            scales = qx.quantize_rows(x)[1]
        x.copy_(torch.full((4, 64), 254.0))
        xpu.fake_device.replay_capture()
        assert xpu.count_captured_commands() == (1, 0) and (scales.cpu() == 2).all()
        assert (layer().cpu() == 254 * 64).all()
        with pytest.raises(RuntimeError, match="recording"), xpu.capture_graph():
            layer()
    finally:
        xpu.fake_device.use_queue(0)


def test_check_replays_a_graph_on_new_input(monkeypatch):
    formats = check.FORMATS
    if not xpu.IS_REAL:  # oneDNN's CPU engine cannot be captured, and offsets use a SYCL kernel instead
        formats = [format for format in formats if format.zero_point_type == "offset"]
        monkeypatch.setattr(torch.xpu, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.xpu, "XPUGraph", lambda: SimpleNamespace(replay=xpu.fake_device.replay_capture))
        monkeypatch.setattr(torch.xpu, "graph", lambda graph: xpu.capture_graph())
        assert "recording" in check.get_graph_capture_error(torch.device("xpu"))  # its ATen operators wait
    elif reason := check.get_graph_capture_error(torch.device("xpu")):
        pytest.skip(reason)
    assert {check.find_failure(case, torch.device("xpu")) for case in check.make_graph_cases(formats)} == {None}


@needs_fake_device
def test_each_device_has_its_own_engine():
    for device in ("xpu:1", "xpu:0"):
        y = make_ones_layer(device)[1]()
        assert str(y.device) == device and (y.cpu() == 64).all()
    with pytest.raises(RuntimeError, match="packed is on device xpu:1; accepted: xpu:0"):
        qx.linear(torch.ones(2, 4).to("xpu:0"), qx.prepack(torch.ones(3, 4, dtype=torch.int8).to("xpu:1")), 1.0)


def test_a_weight_packed_for_the_cpu_is_rejected():
    packed = qx.prepack(torch.ones(3, 4, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="packed for the CPU but is on device xpu"):
        qx.linear(torch.ones(2, 4).to("xpu"), packed.to("xpu"), 1.0)
    with pytest.raises(RuntimeError, match="bias is on device xpu:0; accepted: cpu"):
        qx.linear(torch.ones(2, 4), packed, 1.0, torch.ones(3).to("xpu"))


def test_threads_share_primitives():
    packed = qx.prepack(make_integers((40, 100), torch.int8).to("xpu"))
    inputs = [torch.randn(1 + i % 3, 100) for i in range(200)]

    def run(x):
        return qx.linear(x.to("xpu"), packed, 0.1, post_op="relu").cpu()

    with ThreadPoolExecutor(8) as pool:
        assert all(map(is_bitwise_equal, pool.map(run, inputs), [*map(run, inputs)], strict=True))


def test_no_compiler_is_loaded_at_run_time():
    assert (make_ones_layer()[1]().cpu() == 64).all()
    libraries = Path("/proc/self/maps").read_text()
    assert "libqlinear_xpu" in libraries and "libsycl-jit" not in libraries


def test_scales_and_values_equal_those_of_the_cpu():
    x = torch.randn(40, 200) * torch.logspace(-40, 37, 40)[:, None]
    for rotate in (False, True):
        actual, expected = (qx.quantize_rows(x.to(device), rotate=rotate)[:2] for device in ("xpu", "cpu"))
        assert all(map(is_bitwise_equal, actual, expected, strict=True))


@pytest.mark.parametrize("in_features", [15360, 15361, 40000])
def test_rows_around_the_size_of_local_memory(in_features):
    x = torch.randn(2, in_features)
    actual, expected = (qx.quantize_rows(x.to(device), rotate=True)[:2] for device in ("xpu", "cpu"))
    assert all(map(is_bitwise_equal, actual, expected, strict=True))


@pytest.mark.parametrize("rank", [3, 4, 7])
def test_elementwise_with_dimensions_that_cannot_be_merged(rank):
    x = torch.randn([4] * rank)
    index = (slice(1, None),) * rank
    assert is_bitwise_equal(
        qx.quantize(x.to("xpu")[index], 0.1, 3, torch.int8), qx.quantize(x[index], 0.1, 3, torch.int8)
    )
    torch.testing.assert_close(qx.eltwise(x.to("xpu")[index], "tanh").cpu(), x[index].tanh())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("LIBRARY = loader.LIBRARY.with_name('absent')", "was not built"),
        ("_get_required_runtime = lambda: 'libsycl.so.8'", "needs libsycl.so.8, but torch has loaded libsycl.so.9"),
    ],
)
def test_xpu_falls_back_to_the_reference_with_one_warning(tmp_path, change, cause):
    source = f"""
import warnings
from torch_qlinear_xpu.ops import xpu as loader
loader.{change}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert ({LINEAR_OF_ONES.format("cpu")} == 16).all() and not caught
    assert ({LINEAR_OF_ONES.format("xpu")} == 16).all() and ({LINEAR_OF_ONES.format("xpu")} == 16).all()
print(len(caught), caught[0].message)
"""
    output = xpu.run_program("cpu", source, tmp_path)
    assert output.startswith("1 ") and cause in output and 'QLINEAR_XPU_SYCL=1 pip install ".[xpu]"' in output
