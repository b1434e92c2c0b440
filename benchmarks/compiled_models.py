"""The `models` section with further contenders, including those that wait for torch.compile."""

import copy

import torch

from . import model_registry
from .models import compare_contenders
from .results import OURS


def create_extra_models(model):
    ours, torchao = model_registry.quantize_with_qlinear(model), model_registry.quantize_with_torchao(model)
    bfloat16 = copy.deepcopy(model).bfloat16()
    torch.compiler.reset()
    return {
        f"{OURS}, compiled": torch.compile(ours, backend="qlinear_xpu"),
        f"{OURS}, eager": ours,
        "torchao, compiled": torch.compile(torchao),
        "torchao": torchao,
        "bfloat16": lambda *inputs: bfloat16(*(x.bfloat16() if x.is_floating_point() else x for x in inputs)),
    }


def run():
    compare_contenders("One forward pass, with compiled and eager contenders", "compiled_models", create_extra_models)
