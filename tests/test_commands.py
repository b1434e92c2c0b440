import dataclasses
import subprocess
import sys

import pytest
import torch
from support.oracle import compute_relative_error

from torch_qlinear_xpu.cli import bench, check


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def test_import_loads_neither_dynamo_nor_transformers():
    modules = run_python("-c", "import sys, torch_qlinear_xpu; print(*sys.modules)").split()
    assert "torch_qlinear_xpu" in modules and not {"torch._dynamo", "transformers", "sympy"} & set(modules)


def test_demo():
    output = run_python("-m", "torch_qlinear_xpu", "demo")
    assert f"kernel {torch.ops.qlinear_xpu_info.cpu_kernel()}" in output and "int8: Wrap the loaf" in output
    assert "bread" in output.partition("same question")[2] and "tokens per second" in output


def test_check_and_bench_append_to_one_report(tmp_path, monkeypatch, capsys):
    report = tmp_path / "report.txt"
    check_output = run_python("-m", "torch_qlinear_xpu", "check", "--report", report)
    assert "104 of 104 checks passed" in check_output
    monkeypatch.setattr(bench, "_SHAPES", [(3, 64, 16)])
    with torch.no_grad():
        assert bench.run(report) == 0
    bench_output = capsys.readouterr().out
    assert "TOPS" in bench_output and report.read_text() == check_output + bench_output


def test_report_in_a_missing_directory_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match="--report is .*absent.* No such file"):
        check.run(tmp_path / "absent" / "report.txt")


def test_check_passes(device):
    assert [failure for case in check.make_cases() if (failure := check.find_failure(case, torch.device(device)))] == []


def test_check_detects_a_wrong_result_in_every_case():
    for case in check.make_cases():
        reference = case.reference or case.function
        wrong = dataclasses.replace(case, function=lambda f=case.function, **k: f(**k) * 1.05, reference=reference)
        assert "differs by up to" in check.find_failure(wrong, torch.device("cpu")), case.name


@torch.no_grad()
def test_bench_contenders_compute_the_same_layer(device):
    contenders = bench.make_contenders(torch.device(device), 3, 128, 16)
    results = {name: contender.call().cpu() for name, contender in contenders.items()}
    assert len(results) >= 5 and all(result.shape == (3, 16) for result in results.values())
    for name in bench._LAYER_OPTIONS:
        assert compute_relative_error(results[name], results["float16"]) < 0.15
        assert contenders[name].input_bytes < contenders["float16"].input_bytes
