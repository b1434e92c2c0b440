"""OpenVINO models with NNCF's int8 post-training quantization. Runs in a peer worker."""

import contextlib
import sys

import nncf
import openvino


def quantize_file(float_path, quantized_path, calibration_batches):
    model, dataset = openvino.Core().read_model(float_path), nncf.Dataset(calibration_batches)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(calibration_batches)}
    with contextlib.redirect_stdout(sys.stderr):  # progress bars must not mix with the Markdown output
        model = nncf.quantize(model, dataset, **options)
    openvino.save_model(model, quantized_path, compress_to_fp16=False)


def create_session(path, inputs, thread_count):
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return {"OpenVINO": lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]}
