"""Execution plans for `check`, beside what they must equal. They need no model library."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..plans import describe_plans, optimize_model
from ..plans.assembly import plan_ops
from ..quantization.conversion import quantize_model

WIDTH, HEAD_COUNT, KEY_HEAD_COUNT, DEPTH = 128, 4, 2, 16


class _GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 200), nn.Linear(WIDTH, 200), nn.Linear(200, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        return x.flip(-1) + self.down(F.silu(self.gate(normalized)) * self.up(normalized))


def make_blocks() -> nn.Module:
    return quantize_model(nn.Sequential(_GatedBlock(), _GatedBlock()).eval())


@torch.no_grad()
def run_planned_blocks(blocks: nn.Module, x: Tensor) -> Tensor:
    planned = optimize_model(copy.deepcopy(blocks).to(x.device))
    result = planned(x)
    for name, is_planned, details in describe_plans(planned):
        if not is_planned:
            raise RuntimeError(f"block {name} was not planned: {details}")
    return result


def run_planned_attention(rows: Tensor, cache: Tensor) -> Tensor:
    """Each of `rows` [batch, 1, WIDTH] is a query, key and value. `cache` is [2, batch, head, position, DEPTH]."""
    rows, query_size, key_size = F.pad(rows, (0, WIDTH)), HEAD_COUNT * DEPTH, KEY_HEAD_COUNT * DEPTH
    handle = plan_ops.create(rows, 2 * WIDTH, 2)
    try:
        columns, sizes = (0, query_size, query_size + key_size, WIDTH), (HEAD_COUNT, KEY_HEAD_COUNT, DEPTH, DEPTH)
        plan_ops.add_attention(rows, handle, *columns, *sizes, DEPTH**-0.5, 0.0, True, None, -1, -1, 0)
        plan_ops.run(rows, [handle], list(cache.clone()), [0, 1], [])
    finally:
        plan_ops.destroy(rows, handle)
    return rows[..., WIDTH : WIDTH + query_size]


def compute_attention(rows: Tensor, cache: Tensor) -> Tensor:
    query, *new = rows.unflatten(2, (-1, DEPTH)).transpose(1, 2).split([HEAD_COUNT, KEY_HEAD_COUNT, KEY_HEAD_COUNT], 1)
    keys, values = torch.cat([cache[..., :-1, :], torch.stack(new).to(cache.dtype)], 3).float()
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=True).transpose(1, 2).flatten(2)
