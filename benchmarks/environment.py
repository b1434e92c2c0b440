"""Environment variables for the peers, in this process and its subprocesses."""

import os

IS_CAPPED_TO_AVX2 = os.environ.get("QLINEAR_XPU_ISA") == "avx2"
AVX2_CAP_NOTE = (
    "PyTorch and OpenVINO are capped to AVX2. ONNX Runtime cannot be capped and is omitted. "
    "llama.cpp uses the instruction set of its build."
)
_TELEMETRY_OPT_OUTS = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # also covers NNCF
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_AVX2_CAPS = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # also covers OpenVINO
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def configure_environment():
    os.environ.update(_TELEMETRY_OPT_OUTS)
    if IS_CAPPED_TO_AVX2:
        os.environ.update(_AVX2_CAPS)
