"""Static PT2E graphs, beside Inductor's own oneDNN lowering with freezing."""

import copy
from functools import partial

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import model_registry
from .common import format_number


def create_cases():
    mlp = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 256))
    for rows in (1, 32, 512):
        yield f"MLP 512-1024-1024-256, {rows} rows", mlp, torch.randn(rows, 512)
    for batch, length in ((1, 32), (16, 128)):
        yield (
            f"MiniLM-L6 {batch} × {length}",
            model_registry.FirstOutput(model_registry.load_model("MiniLM-L6"), ["input_ids"]),
            model_registry.get_tokens("MiniLM-L6", batch, length),
        )


def run():
    rows = []
    for name, model, x in create_cases():
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        exported = torch.export.export(model.eval(), (x,)).module()
        exported.graph.eliminate_dead_code()  # the quantizer fails on BERT's unused pooler
        prepared = prepare_pt2e(exported, quantizer)
        prepared(x)
        module = convert_pt2e(prepared)
        torch.compiler.reset()
        ours, inductor = torch.compile(module, backend="qlinear_xpu"), torch.compile(copy.deepcopy(module))
        ours(x)
        with torch._inductor.config.patch(freezing=True):
            inductor(x)
        with torch.profiler.profile() as profile:
            inductor(x)
        assert any("onednn::qlinear" in event.name for event in profile.events()), "Inductor did not lower the graph"
        seconds = time_interleaved({"ours": partial(ours, x), "Inductor": partial(inductor, x)})
        rows.append(
            [name, *(format_number(t * 1e3) for t in seconds.values()), f"{seconds['Inductor'] / seconds['ours']:.2f}"]
        )
    print("### Static PT2E, ms\n")
    print_table(["graph", *seconds, "Inductor ÷ ours"], rows)
