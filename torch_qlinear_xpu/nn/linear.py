"""The quantized linear layer."""

from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import QuantizationOptions
from ..quantization.equalization import has_offset_cancelling_bias
from ..quantization.rounding import make_zero_weight, quantize_matrix
from ..weight import State, creating_persistent_tensors
from ..weight_functions import apply_linear
from .module import QuantizedModule
from .parameter import QuantizedParameter


class QLinear(QuantizedModule, nn.Linear):
    """`nn.Linear` with a quantized, frozen weight. It quantizes each row of its input as it runs.

    The constructor gives a layer of zeros for `load_state_dict` to fill; `from_float` converts a layer.
    """

    float_class: type[nn.Module] = nn.Linear
    weight: QuantizedParameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        with creating_persistent_tensors():
            zeros = torch.zeros(out_features, device=device, dtype=dtype)
        like = zeros[:, None].expand(out_features, in_features)
        self.weight = QuantizedParameter(make_zero_weight(like.shape, QuantizationOptions(), like.device), like)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(
        cls,
        layer: nn.Module,
        *,
        bits: int = 8,
        group_size: int | None = None,
        activations: str = "int8",
        rotate: bool = True,
    ) -> Self:
        """A new layer from an `nn.Linear` or GPT-2's `Conv1D`. The options are those of `quantize_model`."""
        from ..quantization.registry import LINEAR

        options = QuantizationOptions(bits, group_size, activations, rotate)
        if not LINEAR.matches(layer):
            raise TypeError(f"layer is a {type(layer).__name__}; accepted: nn.Linear and Conv1D")
        weight, bias, is_transposed = (
            cast(Tensor, layer.weight),
            cast(Tensor | None, layer.bias),
            LINEAR.is_transposed(layer),
        )
        quantized = quantize_matrix(weight.detach().T if is_transposed else weight.detach(), options)
        result = cls(0, 0, False, weight.device)
        with creating_persistent_tensors():
            result._parameters["weight"] = QuantizedParameter(quantized, weight, is_transposed)
            if bias is not None:
                result.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        if is_transposed:
            result.float_class = getattr(layer, "float_class", type(layer))
            result.nf, result.nx = layer.nf, layer.nx
        result.on_weight_change()
        return result.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        # From the dictionary: each of nn.Module's attribute lookups takes a tenth of a small call.
        parameters = self._parameters
        weight = parameters["weight"]
        if type(weight) is QuantizedParameter:
            return apply_linear(weight, input, parameters["bias"])
        return self._forward_with_float_weight(input)

    def _forward_with_float_weight(self, input: Tensor) -> Tensor:
        """`torch.func.functional_call` substitutes any tensor for a parameter."""
        is_transposed = not issubclass(self.float_class, nn.Linear)
        return F.linear(input, self.weight.T if is_transposed else self.weight, self.bias)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float [N, K] weight that this layer stands for."""
        return self.weight.quantized.dequantize(dtype or self.weight.dtype)

    def on_weight_change(self) -> None:
        self.out_features, self.in_features = self.weight.quantized.shape

    def should_load_as_float(self, state_dict: State, prefix: str) -> bool:
        weight, bias = state_dict[f"{prefix}weight"], state_dict.get(f"{prefix}bias")
        fits = weight.shape == self.weight.shape and bias is not None and bias.shape == (self.out_features,)
        return fits and has_offset_cancelling_bias(self.weight.view_as_matrix(weight), bias)
