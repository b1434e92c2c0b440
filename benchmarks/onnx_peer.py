"""ONNX Runtime as a contender."""

import onnx
import torch
from onnx import helper, numpy_helper

from .environment import IS_CAPPED_TO_AVX2
from .onnx_export import export_temporary_file, fuse_for_onnx_runtime
from .peer_workers import call_peer_function, create_peer_contenders

_TYPES = {torch.uint8: onnx.TensorProto.UINT8, torch.float32: onnx.TensorProto.FLOAT}


def _create_contender(model, inputs):
    return {} if IS_CAPPED_TO_AVX2 else create_peer_contenders("onnx_sessions", "create_session", model, inputs)


def create_operator_contender(name, x, constants):
    """{label: call} for one of its fused int8 operators. A constant of None is an omitted input."""
    tensors = [numpy_helper.from_array(t.numpy(), f"c{i}") for i, t in enumerate(constants) if t is not None]
    input_names = ["x", *("" if t is None else f"c{i}" for i, t in enumerate(constants))]
    node = helper.make_node(name, input_names, ["y"], domain="com.microsoft")
    input_info = helper.make_tensor_value_info("x", _TYPES[x.dtype], x.shape)
    output_info = helper.make_tensor_value_info("y", _TYPES[torch.float32], None)
    graph = helper.make_graph([node], name, [input_info], [output_info], tensors)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return _create_contender(model.SerializeToString(), [x])


def create_model_contender(directory, model, inputs):
    """{label: call} for a fused and dynamically quantized model, which is cached in `directory`."""
    path = directory / "onnxruntime.onnx"
    if not path.exists():
        with export_temporary_file(model, inputs, "sdpa", fuse_for_onnx_runtime) as float_path:
            call_peer_function("onnx_sessions", "quantize_file", float_path, path)
    return _create_contender(path, inputs)
