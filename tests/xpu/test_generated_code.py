"""Compiles the shipped SPIR-V with Intel's GPU compiler, and checks the code in place of timing it."""

import re
import subprocess

import pytest
from support import xpu

SPIRV_DIRECTORY = xpu.TESTS.parent / "build/host/csrc/sycl"
# name: the width, in 32-bit words per work-item, of a load that it must have. Only high_rank_elementwise is omitted.
KERNELS = {
    "prologue": 4,
    "long_row_prologue": 4,
    "matmul": 4,
    "embedding": 2,
    "copy": 4,
    "convert": 4,
    "apply_function": 4,
    "apply_derivative": 4,
    "gather": 0,
    "permutation": 4,
    "microscale": 4,
    "row_program": 4,
    "cache_append": 4,
    "attention": 4,
}


@pytest.mark.parametrize("gpu", ["a770", "b580"])
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_uses_vector_loads_and_no_private_memory(gpu, name, tmp_path):
    (compiler,) = (xpu.SIMULATOR / "root/usr/bin").glob("ocloc*")
    arguments = ["-spirv_input", "-file", SPIRV_DIRECTORY / f"{name}.spv", "-device", xpu.SIMULATED_GPUS[gpu][0]]
    subprocess.run(
        [*xpu.get_driver_launcher(), compiler, "-q", *arguments, "-options", "-cl-fp32-correctly-rounded-divide-sqrt"],
        cwd=tmp_path,
        env={"IGC_ShaderDumpEnable": "1", "IGC_DumpToCurrentDir": "1"},
        check=True,
    )
    (metadata,) = (path.read_text() for path in tmp_path.glob("*.zeinfo"))
    assert f"__sycl_kernel_{name}" in metadata
    assert re.findall("spill_size.*|private_size.*|per_thread_memory_buffers|has_stack_calls", metadata) == []
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.asm"))
    load_widths = [int(width) for width in re.findall(r"load\.ugm\.d32x(\d)\.a64", assembly)]
    assert max(load_widths, default=0) >= KERNELS[name]
