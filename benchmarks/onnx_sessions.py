"""ONNX Runtime sessions. Runs in a peer worker."""

import logging

import onnx
import onnxruntime
from onnxruntime import quantization

logging.disable(logging.WARNING)


def create_session(model, inputs, thread_count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    session = onnxruntime.InferenceSession(model, options)
    feed = {spec.name: array for spec, array in zip(session.get_inputs(), inputs, strict=True)}
    return {"ONNX Runtime": lambda: session.run(None, feed)[0]}


def quantize_file(float_path, quantized_path):
    model = onnx.load(float_path)
    del model.graph.value_info[:]  # stale once the quantizer transposes a Gemm's weight
    quantization.quantize_dynamic(
        model,
        quantized_path,
        op_types_to_quantize=["MatMul", "Gemm", "Attention"],
        per_channel=True,
        reduce_range=True,  # avoids saturation without VNNI, at the same speed
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # shape inference skips contrib operators
    )
