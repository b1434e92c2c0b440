"""Convolutions with a kernel size of 1, which are linear layers over the channels."""

from torch import Tensor

from ..weight_functions import apply_linear
from .module import QuantizedModule
from .parameter import QuantizedParameter


class QPointwiseConvolution(QuantizedModule):
    """Combined with `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d`."""

    stride: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        if type(weight) is not QuantizedParameter:
            return super().forward(input)
        channel_dim = -len(self.stride) - 1
        x = input[..., *(slice(None, None, step) for step in self.stride)] if max(self.stride) > 1 else input
        y = apply_linear(weight, x.movedim(channel_dim, -1), bias).movedim(-1, channel_dim)
        # Callers may `view` the result, so it is channels-last only if the input was, as in PyTorch.
        return y if input.stride(channel_dim) == 1 and not input.is_contiguous() else y.contiguous()
