"""The fused expert weights of transformers' mixture-of-experts models."""

from typing import Any

from torch import Tensor

from ..weight_functions import apply_experts
from .module import QuantizedModule
from .parameter import QuantizedParameter

LLAMA4_WEIGHT_NAMES = ("gate_up_proj", "down_proj")


def get_expert_weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class QExperts(QuantizedModule):
    """Combined with a class that has transformers' experts interface, which supplies the gate and the activation."""

    _apply_experts = staticmethod(apply_experts)  # execution plans replace this while they trace

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up_name, down_name = get_expert_weight_names(self)
        if any(type(self._parameters.get(name)) is not QuantizedParameter for name in (up_name, down_name)):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        token_count, slot_count = top_k_index.shape
        hidden = self._project(up_name, hidden_states, top_k_index).flatten(0, 1)
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
        outputs = self._project(down_name, hidden.unflatten(0, (token_count, slot_count)), top_k_index)
        if self.has_post_expert_norm:
            outputs = self._apply_post_expert_norm(outputs.flatten(0, 1), top_k_index.flatten()).view_as(outputs)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self: Any, name: str, x: Tensor, expert_indices: Tensor) -> Tensor:
        parameters = self._parameters
        return self._apply_experts(
            parameters[name], x, expert_indices, parameters[f"{name}_bias"] if self.has_bias else None
        )


class QLlama4Experts(QExperts):
    """Llama 4 passes every token to every expert, as a row of zeros where the router did not select that expert."""

    has_bias = False

    def forward(self: Any, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        if any(type(self._parameters.get(name)) is not QuantizedParameter for name in LLAMA4_WEIGHT_NAMES):
            return self.float_class.forward(self, hidden_states)
        rows = hidden_states.reshape(-1, self.hidden_size)
        row_indices = rows.any(1).nonzero()
        expert_indices = row_indices // max(1, len(rows) // self.num_experts)
        gate, up = self._project("gate_up_proj", rows[row_indices[:, 0]], expert_indices).chunk(2, -1)
        outputs = self._project("down_proj", up * self.act_fn(gate), expert_indices)[:, 0]
        return outputs.new_zeros(rows.shape).index_copy(0, row_indices[:, 0], outputs)
