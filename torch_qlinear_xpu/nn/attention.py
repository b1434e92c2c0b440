"""`nn.MultiheadAttention` over four QLinear layers. PyTorch's own passes its weights to fused float kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _make_additive_mask(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"a mask is {mask.dtype}; accepted: bool and float")
    return mask.to(like.dtype)


class SplitAttention(nn.Module):
    """The same attention, with the query, key and value projections as layers of their own."""

    # Where nn.TransformerEncoderLayer looks to see if its float fast path applies.
    in_proj_weight = in_proj_bias = None
    _qkv_same_embed_dim = False

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        """Shares the weights of `attention`, and leaves it unchanged."""
        super().__init__()
        self.embed_dim, self.kdim, self.vdim = attention.embed_dim, attention.kdim, attention.vdim
        self.num_heads, self.head_dim = attention.num_heads, attention.head_dim
        self.dropout, self.batch_first = attention.dropout, attention.batch_first
        packed = attention.in_proj_weight
        weights = (
            [getattr(attention, f"{name}_weight") for name in INPUT_PROJECTIONS] if packed is None else packed.chunk(3)
        )
        for index, (name, weight) in enumerate(zip(INPUT_PROJECTIONS, weights, strict=True)):
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = nn.Parameter(weight.detach())
            if attention.in_proj_bias is not None:
                layer.bias = nn.Parameter(attention.in_proj_bias.detach().chunk(3)[index])
            self.add_module(name, layer)
        self.out_proj = attention.out_proj
        self.train(attention.training)

    def _split_heads(self, x: Tensor) -> Tensor:
        """To [batch, head, position, head_dim]."""
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask, which is missing")
        q, k, v = (
            self._split_heads(self.q_proj(query)),
            self._split_heads(self.k_proj(key)),
            self._split_heads(self.v_proj(value)),
        )
        mask, weights = None, None
        if attn_mask is not None:
            mask = _make_additive_mask(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, q.shape[:2]), q)
        if key_padding_mask is not None:
            padding = _make_additive_mask(key_padding_mask, q).reshape(q.shape[0], 1, 1, k.shape[2])
            mask = padding if mask is None else mask + padding

        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), self.dropout, self.training)
            attended = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)

        if query.dim() == 2:
            return self.out_proj(attended[0].transpose(0, 1).flatten(1)), None if weights is None else weights[0]
        return self.out_proj(
            (attended.transpose(1, 2) if self.batch_first else attended.permute(2, 0, 1, 3)).flatten(2)
        ), weights
