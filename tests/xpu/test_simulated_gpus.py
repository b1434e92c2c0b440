"""Checks the logs of oneDNN and the SYCL runtime on simulated GPUs, which generate code and compute nothing."""

import re

import pytest
from support import xpu

GPUS = list(xpu.SIMULATED_GPUS)
GPUS_WITH_NATIVE_RECORDING = ("b580", "lunar_lake")  # on the others, the SYCL runtime records the graph itself
RUNTIME_TRACE = {"UR_ENABLE_LAYERS": "UR_LAYER_TRACING", "UR_LOG_TRACING": "level:info;flush:info;output:stdout"}

pytestmark = pytest.mark.skipif(xpu.IS_REAL, reason="the simulated GPUs need the fake device")


def get_logs(gpu, source, directory, **environment):
    prelude = f"import runpy\nglobals().update(runpy.run_path({str(xpu.TESTS / 'xpu/gpu_calls.py')!r}))\n"
    return xpu.run_program(gpu, prelude + source, directory, ONEDNN_VERBOSE="profile_create", **environment)


def find_matmuls(logs):
    return [line for line in logs.splitlines() if ",matmul," in line]


@pytest.mark.parametrize("gpu", GPUS)
def test_tuned_kernels_two_devices_and_graph_capture(gpu, tmp_path):
    """One process does all three, because starting the simulator takes longer than two of them."""
    source = f"run_calls({GPUS.index(gpu)}, {len(GPUS)})\nrun_on_both_devices()\ncapture_deep_layers()"
    environment = {"SYCL_GRAPH_FORCE_NATIVE_RECORDING": "1"} if gpu in GPUS_WITH_NATIVE_RECORDING else {}
    logs = get_logs(gpu, source, tmp_path, **environment)
    assert logs.count("CALL") > 50 and len(find_matmuls(logs)) > 45
    assert [line for line in find_matmuls(logs) if "jit:gemm" not in line] == []
    assert re.findall("RESULT ON (.*)", logs) == ["xpu:1", "xpu:0"]
    assert logs.count("REPLAYED") == 3


def test_a_warm_call_only_launches_kernels(tmp_path):
    logs = get_logs("b580", "run_warm_calls()", tmp_path, **RUNTIME_TRACE)
    calls = re.findall(r"BEGIN ([^\n]*): (\d)\n(.*?)END", logs, re.S)
    assert len(calls) == 14 and ",reorder,jit:" in logs
    for name, launch_count, log in calls:
        commands = re.findall(r"---> (ur\w+)", log)
        assert sum("EnqueueKernelLaunch" in command for command in commands) == int(launch_count), name
        assert [c for c in commands if re.search("Wait|Finish|Memcpy|Fill|Create|Build|DeviceAlloc", c)] == [], name
        assert "onednn_verbose" not in log, name


def test_a_planned_token_only_launches_kernels(tmp_path):
    logs = get_logs("b580", "run_decoding_step()", tmp_path, SYCL_GRAPH_FORCE_NATIVE_RECORDING="1", **RUNTIME_TRACE)
    assert "END {'planned'}" in logs and [line for line in find_matmuls(logs) if "jit:gemm" not in line] == []
    commands = re.findall(r"---> (ur\w+)", re.search("DECODE(.*)CAPTURE", logs, re.S)[1])
    # In each of 3 blocks: 4 row programs, 4 prologues, 7 matmuls, the cache append and attention.
    assert sum("EnqueueKernelLaunch" in command for command in commands) == 3 * 17
    assert [c for c in commands if re.search("Wait|Finish|Memcpy|Fill|Create|Build|DeviceAlloc", c)] == []


def test_new_row_counts_rarely_compile_a_kernel(tmp_path):
    row_counts = range(1, 2000, 10)
    matmuls = find_matmuls(get_logs("b580", f"run_row_counts({row_counts})", tmp_path))
    assert len(matmuls) == len(row_counts)  # layers of one shape share a primitive
    assert sum("cache_miss" in line for line in matmuls) <= 12
