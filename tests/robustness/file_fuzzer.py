"""python -m robustness.file_fuzzer CASE_COUNT [SAMPLE...]: loads mutated checkpoints under memory and CPU-time limits.

Prints one line of JSON for each case. A case is seeded by its sample's name and its index.
"""

import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from support.limits import limit_memory_growth

from .file_mutations import get_mutations
from .file_samples import SAMPLES, prepare_load

CASE_CPU_SECONDS = 5


class CpuTimeExceeded(BaseException):
    """Not an Exception, so that no loader can catch it."""


def _raise_cpu_time_exceeded(*_):
    raise CpuTimeExceeded


def _describe_state(model):
    return [
        (name, type(module), module.training, [(key, id(t), float(t.sum())) for key, t in module.named_parameters()])
        for name, module in model.named_modules()
    ]


def _check_error(error, loader_name):
    """A refusal comes from a `raise` statement, not from an operation that failed on an unchecked value."""
    text = "".join(traceback.format_exception(error))
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    assert not any(isinstance(c, MemoryError) or "allocate" in str(c) for c in causes), "allocated by a claimed size"
    if loader_name == "transformers" and "torch_qlinear_xpu/" not in text:
        return  # that library failed before it called this package
    assert isinstance(error, ValueError | OSError), "raised an unexpected type"
    origin = traceback.extract_tb(error.__traceback__)[-1]
    assert isinstance(error, OSError) or origin.line.startswith("raise"), "failed on an unchecked value"


def run_case(loader_name, make_model, directory):
    """Returns the message of the refusal, or None if a usable model was loaded."""
    target, load = prepare_load(loader_name, make_model, directory)
    before = target and _describe_state(target)
    try:
        model = load()
    except Exception as error:
        _check_error(error, loader_name)
        assert before == (target and _describe_state(target)), "changed the target model"
        return str(error)
    output = model(torch.tensor([[1, 5, 7]]))[0]
    assert output.shape[:2] == (1, 3) and output.isfinite().all(), "loaded an unusable model"
    return None


def fuzz_sample(name, case_count, root):
    write, make_model, loader_names = SAMPLES[name]
    (original := root / name).mkdir()
    torch.manual_seed(0)
    write(original)
    for loader_name in loader_names:  # this also keeps imports out of the limits
        assert (message := run_case(loader_name, make_model, original)) is None, message
    mutations = [(path.name, mutate) for path in sorted(original.iterdir()) for mutate in get_mutations(path)]
    limit_memory_growth()
    for index in range(case_count):
        generator, directory = random.Random(f"{name} {index}"), shutil.copytree(original, root / "case")
        (file_name, mutate), loader_name = generator.choice(mutations), generator.choice(loader_names)
        case = {"case": f"{name} {index}, {loader_name}: {file_name} {mutate(directory / file_name, generator)}"}
        # The timer ends a loop in Python, and the resource limit one in native code.
        cpu_seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds + 12 * CASE_CPU_SECONDS, resource.RLIM_INFINITY))
        print(case["case"], file=sys.stderr, flush=True)  # identifies the case after a crash
        signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
        try:
            case["refusal"] = run_case(loader_name, make_model, directory)
        except Exception, CpuTimeExceeded:
            case["fault"] = traceback.format_exc()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(case), flush=True)
        shutil.rmtree(directory)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGPROF, _raise_cpu_time_exceeded)
    with tempfile.TemporaryDirectory() as temporary_directory, torch.no_grad():
        for sample_name in sys.argv[2:] or SAMPLES:
            fuzz_sample(sample_name, int(sys.argv[1]), Path(temporary_directory))
