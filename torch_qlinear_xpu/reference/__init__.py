"""The operators in plain PyTorch: their specification, and what runs on a device without native kernels."""

from typing import Any

from .._torch_compat.dispatch import TorchDispatchMode, get_operator_name
from ..ops.registry import REGISTRY


class ReferenceMode(TorchDispatchMode):
    """Inside it, the operators run as the reference on every device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "qlinear_xpu":
            return func(*args, **kwargs)
        operator = REGISTRY.get(get_operator_name(func))
        if operator is not None and operator.check is not None:
            return operator.run_reference(*args, **kwargs)
        with self:  # the rest call other operators
            return (func.decompose if operator is None else operator.run_reference)(*args, **kwargs)
