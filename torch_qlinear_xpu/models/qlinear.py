"""Migrates a `QLinear` that was pickled in format version 1."""

from typing import Any

import torch

from ..nn import linear
from ..nn.parameter import QuantizedParameter
from ..weight import QuantizedWeight


class QLinear(linear.QLinear):
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = {key: tensor for key, tensor in attributes["_buffers"].items() if tensor is not None}
        state |= {"weight_int8": state.pop("packed"), "rotated": torch.tensor(attributes.pop("rotated"), device="cpu")}
        quantized = QuantizedWeight.from_state(state, state["weight_int8"].shape)
        is_transposed = attributes.pop("transposed")
        like = torch.empty(quantized.shape[:: -1 if is_transposed else 1], dtype=attributes.pop("dtype"), device="meta")
        attributes["_parameters"] = {"weight": QuantizedParameter(quantized, like, is_transposed)} | attributes[
            "_parameters"
        ]
        attributes |= {"_buffers": {}, "_non_persistent_buffers_set": set()}
        del attributes["_is_plain"]
        if is_transposed:
            from transformers.pytorch_utils import Conv1D

            attributes["float_class"] = Conv1D
        self.__class__ = linear.QLinear  # type: ignore[assignment]
        self.__setstate__(attributes)
