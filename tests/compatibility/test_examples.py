"""The examples in the documentation of the released version, which must keep running unchanged."""

from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent / "version_1/examples"


@pytest.mark.parametrize("name", ["readme", "compile", "migration", "models", "operators"])
def test_released_examples(run_examples, name):
    path = DIRECTORY / f"{name}.py"
    run_examples([path.read_text()], path)


def test_released_intel_gpu_example(run_examples, device):
    path = DIRECTORY / "intel_gpus.py"
    run_examples([path.read_text()], path)
