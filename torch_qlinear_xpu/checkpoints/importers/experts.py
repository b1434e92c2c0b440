"""Checkpoints store each expert's projections separately, and models hold them as one stack."""

from collections.abc import Sequence

import torch

from ...weight import QuantizedWeight
from .base import CONVERSION_HINT


def stack_experts(experts: Sequence[Sequence[QuantizedWeight]]) -> QuantizedWeight:
    """[E, N, K] from imported weights. Those of one expert, such as its gate and up projections, are concatenated.

    Static input scales are dropped: experts quantize each row of their input with its own scale.
    """
    weights = [weight for expert in experts for weight in expert]
    first = weights[0]
    if any(weight.input_permutation is not None for weight in weights):
        raise ValueError(f"experts have an activation order (g_idx); accepted: desc_act=False. {CONVERSION_HINT}")
    encodings = {(w.format.value_type, w.format.group_size, w.format.scale_dtype, w.input_flags) for w in weights}
    if len(encodings) > 1:
        raise ValueError(f"the experts of one layer have different formats; accepted: one format. {CONVERSION_HINT}")
    # An importer drops zero points that are all in the middle of the range, which may hold for only some experts.
    format = next((weight.format for weight in weights if weight.format.zero_point_type != "none"), first.format)
    values, scales, zero_points = zip(*(weight.unpack() for weight in weights), strict=True)
    parts = [values, scales]
    if format.zero_point_type != "none":
        middle = 8 if format.bits == 4 else 0
        pairs = zip(scales, zero_points, strict=True)
        parts.append(tuple(torch.full_like(s, middle, dtype=torch.int8) if z is None else z for s, z in pairs))
    stacked = [torch.cat(part).unflatten(0, (len(experts), -1)) for part in parts]
    return QuantizedWeight.from_parts(format, first.shape[-1], *stacked, input_flags=first.input_flags)
