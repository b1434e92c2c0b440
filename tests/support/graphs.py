"""PT2E models, and a backend that rewrites a graph and keeps it for inspection."""

from collections import Counter

import torch

from torch_qlinear_xpu.compile.backend import rewrite_and_compile


def make_quantizer(name):
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.quantization.pt2e.quantizer import xpu_inductor_quantizer as xpu

    if name == "xpu":
        return xpu.XPUInductorQuantizer().set_global(xpu.get_default_xpu_inductor_quantization_config())
    config = x86.get_default_x86_inductor_quantization_config(
        is_dynamic=name == "dynamic", reduce_range=name == "narrowed"
    )
    return x86.X86InductorQuantizer().set_global(config)


def convert_with_pt2e(model, inputs, quantizer, **export_options):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, inputs, **export_options).module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


def count_calls(module):
    """How often the graph calls each function, by its unqualified name. This package's operators start with `qx.`"""
    counts = Counter()
    for node in module.graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
        if node.op.startswith("call") and name not in ("getattr", "access_subclass_inner_tensor"):
            counts["qx." * ("qlinear_xpu" in str(node.target)) + name] += 1
    return counts


class FunctionModule(torch.nn.Module):
    """Calls `function(*modules, *inputs)`, since torch.export needs a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class GraphRecorder:
    """Runs the rewritten graph directly, without Inductor."""

    def __init__(self, function, **options):
        torch.compiler.reset()
        self.graphs = []
        self.run = torch.compile(function, backend=self._compile_graph, fullgraph=True, **options)

    def _compile_graph(self, module, inputs):
        self.graphs.append(module)
        return rewrite_and_compile(module, inputs, lambda graph, _: graph.forward)

    @property
    def call_counts(self):
        return count_calls(self.graphs[-1])
