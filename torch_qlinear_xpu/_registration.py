"""Adds the Python kernels to the operators that C++ defines."""

import torch

from .ops import attention, conversions, elementwise, float_products, linear, undefined_derivatives, weights
from .ops.registry import register_operator

_library = torch.library.Library("qlinear_xpu", "FRAGMENT")
for _module in (attention, conversions, elementwise, float_products, linear, undefined_derivatives, weights):
    for _operator in _module.OPERATORS:
        register_operator(_library, _operator)
linear.register_onednn_operators(_library)
