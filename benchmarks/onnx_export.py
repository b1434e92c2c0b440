"""Float32 ONNX graphs of a model at fixed shapes, for ONNX Runtime and OpenVINO."""

import contextlib
import copy
import tempfile
from pathlib import Path

import torch
import transformers
from onnxscript import optimizer
from onnxscript.rewriter.ort_fusions import optimize_for_ort


def _fold_constants(model):
    """Without size limits: the quantizers skip a weight that is the output of a Transpose or a Concat."""
    optimizer.optimize(model, input_size_limit=2**31, output_size_limit=2**31)


def _is_absent_or_zero(value):
    return value is None or (value.const_value is not None and not value.const_value.numpy().any())


def _make_attention_quantizable(model):
    """The quantizer skips an Attention that has qkv_hidden_sizes. QAttention needs equal sizes and takes no mask."""
    for node in model.graph:
        sizes = node.attributes.get_ints("qkv_hidden_sizes", ())
        if len(set(sizes)) == 1 and all(map(_is_absent_or_zero, node.inputs[3:])):
            del node.attributes["qkv_hidden_sizes"]


def fuse_for_onnx_runtime(model):
    """With ONNX Script, because onnxruntime.transformers.optimizer matches no attention in torch.export's graphs."""
    model, _ = optimize_for_ort(model)
    _fold_constants(model)
    _make_attention_quantizable(model)
    return model


@contextlib.contextmanager
def export_temporary_file(model, inputs, attention_implementation, transform=lambda model: model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):  # T5's stacks have configs of their own
            module.set_attn_implementation(attention_implementation)
    program = torch.onnx.export(model, inputs, opset_version=20, verbose=False)  # the fusions skip opset 23's Attention
    _fold_constants(program.model)
    program.model = transform(program.model)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "float.onnx"
        program.save(path, external_data=False)
        yield path
