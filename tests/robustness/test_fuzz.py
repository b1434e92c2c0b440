import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.calls import make_sample_calls

CALL_COUNT = int(os.environ.get("FUZZ_CALLS", 400))


@pytest.mark.parametrize("shard", [0, 1])
def test_mutated_calls_match_the_reference(shard):
    """In a subprocess, with a memory limit and a timeout for each call."""
    names = list(make_sample_calls())[shard::2]
    command = [sys.executable, "-m", "support.fuzzer", str(CALL_COUNT), *names]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    success_counts = {name: int(count) for name, count in map(str.split, result.stdout.splitlines())}
    assert list(success_counts) == names
    # A quarter of the calls are valid by construction. Of the others, some must succeed and some must be rejected.
    assert all(CALL_COUNT / 4 < count < CALL_COUNT for count in success_counts.values()), success_counts


def test_mutated_plans_run_or_are_refused():
    case_count = max(400, CALL_COUNT // 5)
    command = [sys.executable, "-m", "robustness.plan_fuzzer", str(case_count)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert case_count / 10 < int(result.stdout) < case_count * 3 / 4
