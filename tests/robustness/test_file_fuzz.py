import json
import os
import subprocess
import sys
from pathlib import Path

# For each sample. Loading a checkpoint takes about as long as 200 operator calls.
CASE_COUNT = max(8, int(os.environ.get("FUZZ_CALLS", 0)) // 200)


def test_mutated_checkpoints_load_or_are_refused():
    command = [sys.executable, "-m", "robustness.file_fuzzer", str(CASE_COUNT)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    faults = [f"{case['case']}\n{case['fault']}" for case in cases if "fault" in case]
    assert not faults, "\n".join(faults)
    assert len(cases) / 2 < sum(case["refusal"] is not None for case in cases) < len(cases)
