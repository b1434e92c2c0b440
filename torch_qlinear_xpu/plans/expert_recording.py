"""Records a mixture of experts: its router's float product, and its stacked quantized weights."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from ..nn.parameter import QuantizedParameter
from .instructions import Experts, LinearLayer, RowInstruction, RowOperation, ScratchTensor, UnsupportedError
from .shadow_values import get_tokens

if TYPE_CHECKING:
    from .recorder import Recorder


class ExpertRecorder:
    def __init__(self, module: nn.Module) -> None:
        stacks = (p for p in module.parameters() if type(p) is QuantizedParameter and p.dim() == 3)
        self._expert_count = max(map(len, stacks), default=0)
        self._router_weights: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the transpose, which comes first
        self._scratch_count = 0

    def transpose_router_weight(self, weight: Tensor) -> Tensor:
        """A float product runs one token at a time, which suits only a matrix as small as a router's."""
        if len(weight) > self._expert_count:
            raise UnsupportedError("it has a float linear layer")
        transposed = weight.t()
        self._router_weights[id(transposed)] = transposed, weight
        return transposed

    def record_experts(
        self, recorder: Recorder, weight: QuantizedParameter, x: Tensor, indices: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Takes the arguments of `apply_experts`."""
        shadows = recorder.get_input_shadow(weight, x), recorder.get_shadow(indices)
        if any(not np.array_equal(get_tokens(shadow), recorder.make_tokens(shadow.shape)) for shadow in shadows):
            raise UnsupportedError("its experts take something other than the tokens")
        y = x.new_zeros(*indices.shape, weight.quantized.shape[-2])
        result, target = recorder.emitter.allocate(recorder.make_tokens(y.shape))
        sources, index = [*map(recorder.emitter.make_contiguous, shadows)], self._scratch_count
        scratch = [ScratchTensor(index + i, len(columns)) for i, columns in enumerate([*sources, target])]
        self._scratch_count += len(scratch)
        recorder.emitter.instructions += [
            *(RowInstruction([sources[i]], [], RowOperation.STORE, operand=scratch[i]) for i in range(2)),
            Experts([], [], [LinearLayer(weight.quantized, bias)], index),
            RowInstruction([], [target], RowOperation.LOAD, operand=scratch[2]),
        ]
        recorder.set_shadow(y, result)
        return y

    def record_router(self, recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """`mm` or `addmm`, with a transposed weight."""
        *biases, x, transposed = args
        if id(transposed) not in self._router_weights or any(factor != 1 for factor in kwargs.values()):
            raise UnsupportedError("it multiplies by a float matrix that is not a router's")
        weight = self._router_weights[id(transposed)][1]
        shadow = recorder.emitter.emit_row_operation(RowOperation.PRODUCT, recorder.get_shadow(x), len(weight), weight)
        for bias in biases:
            shadow = recorder.emitter.emit_binary(RowOperation.ADD, shadow, recorder.get_shadow(bias))
        recorder.set_shadow(result := op(*args, **kwargs), shadow)
        return result
