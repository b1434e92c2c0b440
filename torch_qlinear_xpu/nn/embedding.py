"""The quantized embedding table."""

from torch import Tensor, nn

from ..weight_functions import gather_rows
from .module import QuantizedModule
from .parameter import QuantizedParameter


class QEmbedding(QuantizedModule, nn.Embedding):
    """`nn.Embedding` that decodes the selected rows of a quantized weight, which a tied head can share."""

    float_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        weight = self._parameters["weight"]
        if type(weight) is QuantizedParameter:
            return gather_rows(weight, input, weight.dtype)
        return super().forward(input)
