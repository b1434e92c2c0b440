"""Random tensors, and the same values in non-contiguous layouts."""

import random

import torch
from hypothesis import strategies as st


def make_integers(shape, dtype, limit=None):
    low, high = (-limit - 1, limit) if limit else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(low, high + 1, shape, dtype=torch.int64).to(dtype)


def make_values(shape, dtype):
    return (torch.randn(shape) * 3).to(dtype) if dtype.is_floating_point else make_integers(shape, dtype)


def copy_with_layout(tensor, layout):
    if layout == "contiguous" or tensor.dim() == 0:
        return tensor
    if layout == "transposed":
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "expanded":
        return tensor[:1].expand(tensor.shape)
    step = 2 if layout == "strided" else 1
    storage = torch.zeros(*tensor.shape[:-1], step * tensor.shape[-1] + 3, dtype=tensor.dtype)
    return storage[..., 3::step].copy_(tensor)


layouts = st.sampled_from(["contiguous", "transposed", "strided", "offset", "expanded"])
shapes = st.lists(st.sampled_from([1, 2, 3, 7, 17, 70, 0]), max_size=3).map(tuple) | st.just((2500,))


@st.composite
def seeded_draws(draw):
    """Seeds torch from the example, and returns a function that draws from a strategy or a list."""
    seed, data = draw(st.integers(0, 2**32)), draw(st.data())
    torch.manual_seed(seed)
    # Lists are sampled evenly: in a short run Hypothesis would rarely draw their later entries.
    choose = random.Random(seed).choice
    return lambda source: choose(source) if isinstance(source, list) else data.draw(source)
