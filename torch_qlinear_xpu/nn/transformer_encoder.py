"""`nn.TransformerEncoder` over quantized layers, which cannot take the nested tensors of its fast path."""

import torch
from torch import Tensor, nn

from .class_replacement import ReplacementModule


class PaddedTransformerEncoder(ReplacementModule, nn.TransformerEncoder):
    """Runs on padded tensors, and gives padded positions the values that the fast path gives them."""

    float_class = nn.TransformerEncoder

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        output = super().forward(src, mask, src_key_padding_mask, is_causal)
        if src_key_padding_mask is None or mask is not None or not self._would_take_fast_path(src):
            return output
        is_padding = src_key_padding_mask != 0
        if self.mask_check:  # the fast path needs all padding at the ends of the sequences
            is_padding = is_padding & (is_padding[:, 1:] >= is_padding[:, :-1]).all()
        zeros = output.new_zeros(output.shape[-1])
        return torch.where(is_padding[..., None], zeros if self.norm is None else self.norm(zeros), output)

    def _would_take_fast_path(self, src: Tensor) -> bool:
        first_layer = self.layers[0]
        needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first_layer.parameters()))
        return (
            torch.backends.mha.get_fastpath_enabled()
            and not (first_layer.training or needs_gradient or torch.is_autocast_enabled())
            and not (self.mask_check and torch.compiler.is_compiling())
            and src.dim() == 3
        )
