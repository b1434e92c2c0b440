"""OpenVINO as a contender."""

import subprocess

from .onnx_export import export_temporary_file
from .peer_workers import call_peer_function, create_peer_contenders


def create_model_contender(directory, model, inputs, calibration_batches):
    """{label: call} for a statically quantized model, which is cached in `directory`."""
    path = directory / "openvino.xml"
    if not path.exists():
        with export_temporary_file(model, inputs, "eager") as float_path:
            call_peer_function("openvino_sessions", "quantize_file", float_path, path, calibration_batches)
    return create_peer_contenders("openvino_sessions", "create_session", path, inputs)


def export_language_model(optimum_cli, repository, directory):
    partial_directory = directory.with_suffix(".partial")  # so that a failed export is not cached
    command = [optimum_cli, "export", "openvino", "--model", repository, "--weight-format", "int8", partial_directory]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    partial_directory.rename(directory)


def create_generation_contender(directory, context_length, token_count):
    """{label: call that returns (prefill, decode) in tokens per second}"""
    return create_peer_contenders("openvino_generation", "create_pipeline", directory, context_length, token_count)
