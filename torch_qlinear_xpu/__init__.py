"""An exact, fast quantized linear layer for PyTorch, on CPUs and Intel GPUs."""

from . import _registration  # noqa: F401
from ._fork import register_fork_handler
from .checkpoints import load_model, save_model
from .compile import lower
from .conversions import (
    batch_permutation,
    dequantize,
    eltwise,
    mx_dequantize,
    mx_quantize,
    quantize,
    reorder,
    stochastic_round,
)
from .functional import linear, prepack, quantize_rows, quantize_weight, unpack
from .integrations import register_import_hooks
from .integrations.config import QLinearConfig
from .integrations.pretrained import from_pretrained
from .nn.linear import QLinear
from .plans import optimize_model
from .quantization.conversion import dequantize_model, quantize_model
from .reporting import report

register_fork_handler()
register_import_hooks()

__all__ = [
    "QLinear",
    "QLinearConfig",
    "batch_permutation",
    "dequantize",
    "dequantize_model",
    "eltwise",
    "from_pretrained",
    "linear",
    "load_model",
    "lower",
    "mx_dequantize",
    "mx_quantize",
    "optimize_model",
    "prepack",
    "quantize",
    "quantize_model",
    "quantize_rows",
    "quantize_weight",
    "reorder",
    "report",
    "save_model",
    "stochastic_round",
    "unpack",
]
