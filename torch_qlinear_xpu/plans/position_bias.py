"""T5's first block computes the position bias that all blocks use. Computed beforehand, it is a plain argument."""

from typing import Any

from torch import Tensor, nn

_ATTENTION_CLASS_NAMES = ("T5Attention", "MT5Attention")


def find_bias_module(block: nn.Module) -> nn.Module | None:
    attentions = (module for module in block.modules() if type(module).__name__ in _ATTENTION_CLASS_NAMES)
    return next((module for module in attentions if module.has_relative_attention_bias), None)


def add_position_bias(module: Any, hidden: Tensor, names: tuple[str, ...], args: Any, cache: Any) -> tuple[Any, ...]:
    """`args` are the block's positional arguments after `hidden`, and `names` their parameters."""
    token_count, past_count = hidden.shape[1], 0 if cache is None else cache.get_seq_length(module.layer_idx)
    return tuple(
        module.compute_bias(token_count, past_count + token_count, hidden.device, past_count).contiguous()
        if name == "position_bias" and value is None
        else value
        for name, value in zip(names, args, strict=False)
    )
