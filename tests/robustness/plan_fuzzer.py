"""Replays the native calls that build and run real plans, with one argument mutated. Prints how many succeed.

A call must succeed or raise an error that names what it accepts. Under the sanitizers this also finds any access
outside a tensor.
"""

import random
import re
import signal
import sys

import torch
import transformers
from support.decoders import make_encoder_decoder_pair, make_model_pair, make_padding_mask, make_tokens
from support.fuzzer import PYTORCH_ERROR, TIMEOUT_SECONDS, mutate_tensor
from support.limits import limit_memory_growth
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_qlinear_xpu.plans import assembly, execution
from torch_qlinear_xpu.plans.padding import discarded_padding_mask

plan_ops = torch.ops.qlinear_xpu_plan
EXPECTED_ERROR = re.compile("; accepted| was packed for ")
INTEGERS = [0, 1, -1, -2, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**62, -(2**63)]


class CallRecorder:
    """Replaces the operators' namespace."""

    def __init__(self):
        self.builder_calls, self.runs = {}, []  # the first by handle

    def __getattr__(self, name):
        def call(*args):
            result = getattr(plan_ops, name)(*args)
            if name == "run":
                self.runs.append(args)
            elif name != "destroy":
                self.builder_calls.setdefault(result if name == "create" else args[1], []).append((name, args))
            return result

        call.default = call
        return call


def record_samples():
    """For each run: the calls that built its plans, and then the run itself."""
    recorder = assembly.plan_ops = execution.plan_ops = CallRecorder()
    options = {"bits": 4, "calibration": [make_tokens()]}
    for model_type, sizes in (
        ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2}),
        ("llama", {"options": options}),
    ):
        make_model_pair(model_type, num_hidden_layers=2, **sizes)[1].generate(make_tokens(), max_new_tokens=2)
    (_, model), inputs = make_encoder_decoder_pair("t5")
    model.generate(**inputs, max_new_tokens=2)
    model = make_model_pair("bert", options={}, model_class=transformers.AutoModel, head_dim="default")[1]
    with discarded_padding_mask.set(mask := make_padding_mask([9, 2])):
        model(make_tokens(), mask)
    return [
        [*(call for handle in run[1] for call in recorder.builder_calls[handle]), ("run", run)] for run in recorder.runs
    ]


def mutate_arguments(args, choose):
    args, position = list(args), choose(range(len(args)))
    if isinstance(args[position], list | tuple) and choose(range(8)) == 0:
        args[position] = args[position][:-1]
    elif (flattened := tree_flatten(args[position]))[0]:
        leaves, structure = flattened
        value = leaves[index := choose(range(len(leaves)))]
        if isinstance(value, torch.Tensor):
            mutated = mutate_tensor(value, choose)
            leaves[index] = value if mutated is None else mutated
        elif type(value) is int:
            leaves[index] = choose([choose(INTEGERS), value + choose([-1, 1, 16, 1000]), 2 * value])
        args[position] = tree_unflatten(leaves, structure)
    return args


def replay_calls(calls, generator):
    """Whether every call succeeded."""
    handles, mutated_index = [], generator.choice([-1, generator.randrange(len(calls))]) % len(calls)
    try:
        for index, (name, args) in enumerate(calls):
            args = args if name == "create" else (args[0], handles.copy() if name == "run" else handles[-1], *args[2:])
            result = getattr(plan_ops, name)(
                *mutate_arguments(args, generator.choice) if index == mutated_index else args
            )
            handles += [result] * (name == "create")
    except RuntimeError as error:
        if not (EXPECTED_ERROR.search(str(error)) or PYTORCH_ERROR.search(str(error))):
            raise
        return False
    finally:
        for handle in handles:
            plan_ops.destroy(torch.empty(0), handle)
    return True


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    samples, success_count = record_samples(), 0
    limit_memory_growth()
    for case_index in range(int(sys.argv[1])):
        signal.alarm(TIMEOUT_SECONDS)
        success_count += replay_calls(samples[case_index % len(samples)], random.Random(case_index))
    print(success_count)
