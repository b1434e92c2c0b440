"""From an int8 model to a 4-bit one. docs/numerics.md describes the method.

A layer is rounded when a forward pass reaches it, so that only its own float weights and input moments are in memory.
"""

import contextlib
import heapq
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
lazy from tqdm import tqdm

from ..config import QuantizationOptions, WeightFormat
from ..nn.module import QuantizedModule, iterate_quantized_parameters
from ..weight import QuantizedWeight, creating_persistent_tensors
from .equalization import compute_column_factors
from .gptq import InputMoments, quantize_with_moments
from .module_replacement import install_quantized_weights, make_parameter
from .notes import set_note
from .observation import call_with_batch, get_feature_rows, observe_weight_calls, use_eval_mode
from .registry import EMBEDDING
from .rounding import quantize_matrix
from .selection import WeightSlot
from .self_calibration import find_causal_language_model, measure_output_sensitivities, sample_token_ids

_DATA_FREE_NOTE = "rounded without calibration"
# That of llama.cpp's Q4_0. What the 4-bit format leaves of it pays for int8 layers.
_MAX_BITS_PER_WEIGHT = 4.5
# With several batches, moments wait for the last one. Each pass over the batches may hold this much, or a quarter
# of the int8 weights' bytes if that is more.
_MIN_MOMENT_BYTES = 1 << 28
_SHARED_INPUT_PATTERNS = (r"(to_|w)?[qkv](_proj|_lin)?|query|key|value", r"(gate|up)_proj|w[13]|wi_[01]")

type TiedSlots = tuple[WeightSlot, ...]  # the slots that hold one weight


def _get_weight(slots: TiedSlots) -> QuantizedWeight:
    return getattr(*slots[0]).quantized


def _set_weight(slots: TiedSlots, weight: QuantizedWeight, note: str) -> None:
    parameter = make_parameter(*slots[0], weight)
    for layer, name in slots:
        install_quantized_weights(layer, {name: parameter})
        set_note(layer, note)


def _count_saved_bytes(weight: QuantizedWeight) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in weight.get_specs().values())


@dataclass(eq=False)
class _InputGroup:
    """Weights that are applied to the same input. Only the calls of the first are observed."""

    members: list[TiedSlots]
    call_count: int = 0  # in the last batch


@dataclass(order=True)
class _Int8Candidate:
    loss_per_byte: float
    extra_bytes: int = field(compare=False)
    weights: dict[TiedSlots, QuantizedWeight] = field(compare=False)


class _Int8Selection:
    """Holds the int8 weights of the groups that have lost the most so far, within the size budget."""

    def __init__(self, weights: Iterable[QuantizedWeight], format: WeightFormat) -> None:
        self.candidates: list[_Int8Candidate] = []
        self.budget = 0.0
        for *channels, in_features in (weight.shape for weight in weights):
            scale_bytes = -(-in_features // format.group_size) * format.scale_dtype.itemsize
            row_bytes = -(-in_features // 2) + scale_bytes + 4  # with the row sum
            self.budget += math.prod(channels) * (in_features * _MAX_BITS_PER_WEIGHT / 8 - row_bytes) - 4 * in_features

    def add(self, int8_weights: dict[TiedSlots, QuantizedWeight], loss: float) -> None:
        extra_bytes = sum(_count_saved_bytes(w) - _count_saved_bytes(_get_weight(s)) for s, w in int8_weights.items())
        if 0 < extra_bytes <= self.budget and loss > 0:
            heapq.heappush(self.candidates, _Int8Candidate(loss / extra_bytes, extra_bytes, int8_weights))
        while self.candidates and sum(candidate.extra_bytes for candidate in self.candidates) > self.budget:
            heapq.heappop(self.candidates)

    def restore(self) -> None:
        for candidate in self.candidates:
            for slots, weight in candidate.weights.items():
                _set_weight(slots, weight, "kept in int8: among the most sensitive layers")


class _EndOfPass(BaseException):
    """Leaves a forward pass that has no more layers to round. Models do not catch a BaseException."""


def _trace_input_groups(model: nn.Module, weights: Sequence[TiedSlots], batches: Sequence[Any]) -> list[_InputGroup]:
    """In the order of their first calls. A weight that is never called is in none."""
    tied_slots = {slot: slots for slots in weights for slot in slots}
    groups: dict[TiedSlots, _InputGroup] = {}
    call_counts = Counter[TiedSlots]()
    previous: list[Any] = [None, None]  # the latest input, and its group

    def observe(slot: WeightSlot, x: Tensor) -> None:
        slots = tied_slots[slot]
        call_counts[slots] += 1
        if slots not in groups:
            groups[slots] = previous[1] if x is previous[0] else _InputGroup([])
            groups[slots].members.append(slots)
        previous[:] = x, groups[slots]

    with observe_weight_calls(tied_slots, observe):
        for batch in batches:
            call_counts.clear()
            call_with_batch(model, batch)
    for group in groups.values():
        group.call_count = call_counts[group.members[0]]
    return list(dict.fromkeys(groups.values()))


def _run_pass(
    model: nn.Module,
    groups: Sequence[_InputGroup],
    batches: Sequence[Any],
    round_group: Callable[[_InputGroup, InputMoments], None],
) -> None:
    """Calls `round_group` for each group as soon as it has seen its last input."""
    observed = {slot: group for group in groups for slot in group.members[0]}
    pending = {group: InputMoments() for group in groups}
    call_counts = Counter[_InputGroup]()

    def observe(slot: WeightSlot, x: Tensor) -> None:
        if (group := observed[slot]) in pending:
            pending[group].add(get_feature_rows(slot[0], x))
            call_counts[group] += is_last_batch
            if is_last_batch and call_counts[group] == group.call_count:
                round_group(group, pending.pop(group))
        if group is groups[-1] and not is_last_batch and all(other.call_count == 1 for other in groups) or not pending:
            raise _EndOfPass

    with observe_weight_calls(observed, observe):
        for batch_index, batch in enumerate(batches):
            is_last_batch = batch_index == len(batches) - 1
            with contextlib.suppress(_EndOfPass):
                call_with_batch(model, batch)
    for group, moments in pending.items():  # their calls depend on the data
        round_group(group, moments)


def _split_into_passes(groups: list[_InputGroup], batch_count: int) -> list[list[_InputGroup]]:
    if batch_count == 1:
        return [groups]
    limit = max(_MIN_MOMENT_BYTES, sum(_get_weight(slots).nbytes for group in groups for slots in group.members) // 4)
    passes, byte_count = defaultdict(list), 0
    for group in groups:
        passes[byte_count // limit].append(group)
        byte_count += 4 * _get_weight(group.members[0]).shape[-1] ** 2
    return list(passes.values())


def _round_calibrated(
    model: nn.Module,
    groups: list[_InputGroup],
    batches: Sequence[Any],
    sensitivities: Mapping[WeightSlot, Tensor],
    options: QuantizationOptions,
    note: str,
) -> set[TiedSlots]:
    """Returns the weights that had usable inputs."""
    selection = _Int8Selection((_get_weight(slots) for group in groups for slots in group.members), options.format)
    calibrated = set[TiedSlots]()

    def round_group(group: _InputGroup, moments: InputMoments) -> None:
        progress.update()
        if (matrix := moments.pop_matrix()) is None:
            return
        int8_weights, loss = {slots: _get_weight(slots) for slots in group.members}, 0.0
        with torch.autocast("cpu", enabled=False):
            results = quantize_with_moments(list(int8_weights.values()), matrix, moments.row_count, options)
        for slots, result in zip(group.members, results, strict=True):
            _set_weight(slots, result.weight, note)
            if sensitivities:
                loss += moments.unit**2 * sum(float((result.noise * sensitivities.get(s, 0)).sum()) for s in slots)
            elif result.signal:
                loss += float(result.noise.sum()) / result.signal
        selection.add(int8_weights, loss)
        calibrated.update(group.members)

    with tqdm(total=len(groups), desc="Rounding to 4 bits", unit="layer", delay=2, leave=False) as progress:
        for pass_groups in _split_into_passes(groups, len(batches)):
            _run_pass(model, pass_groups, batches, round_group)
    selection.restore()
    return calibrated


def _self_calibrate(model: Any, weights: list[TiedSlots], options: QuantizationOptions) -> set[TiedSlots]:
    try:
        token_ids = sample_token_ids(model)
        sensitivities = measure_output_sensitivities(model, [slot for slots in weights for slot in slots], token_ids)
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError) as error:
        # Some generative models need more than token ids, or have no logits over them.
        warnings.warn(
            f"{type(model).__name__} could not sample calibration text ({error!r}), so it is {_DATA_FREE_NOTE}; "
            "pass calibration= to quantize_model for better accuracy",
            stacklevel=2,
        )
        return set()
    batch = {"input_ids": token_ids[:, :-1], "use_cache": False}
    groups = _trace_input_groups(model, weights, [batch | {"input_ids": token_ids[:1, :-1]}])
    return _round_calibrated(model, groups, [batch], sensitivities, options, "calibrated on text that it sampled")


def _round_without_calibration(model: nn.Module, weights: list[TiedSlots], options: QuantizationOptions) -> None:
    """Without a forward pass, only their names tell which layers share an input, and so should share its factors."""
    names, groups = {module: name for name, module in model.named_modules()}, defaultdict(list)
    for slots in weights:
        parent_name, _, name = names[slots[0][0]].rpartition(".")
        family = next((pattern for pattern in _SHARED_INPUT_PATTERNS if re.fullmatch(pattern, name)), slots)
        groups[parent_name, family, _get_weight(slots).shape[-1]].append(slots)
    for members in tqdm(groups.values(), "Rounding to 4 bits", unit="layer", delay=2, leave=False):
        matrices = [_get_weight(slots).dequantize() for slots in members]
        factors = compute_column_factors(matrices)
        for slots, matrix in zip(members, matrices, strict=True):
            _set_weight(slots, quantize_matrix(matrix, options, factors), _DATA_FREE_NOTE)


def _find_int8_weights(model: nn.Module, layers: Iterable[nn.Module]) -> list[TiedSlots]:
    """Those of `layers`, without embedding tables and whatever is tied to one."""
    slots_by_weight = defaultdict(list)
    for module in (module for module in model.modules() if isinstance(module, QuantizedModule)):
        for name, parameter in iterate_quantized_parameters(module):
            slots_by_weight[parameter.quantized].append((module, name))
    selected = {layer for layer in layers if not EMBEDDING.matches(layer)}
    return [
        tuple(slots)
        for weight, slots in slots_by_weight.items()
        if weight.format == WeightFormat() and weight.row_sums is not None and all(m in selected for m, _ in slots)
    ]


def convert_int8_to_four_bits(
    model: nn.Module,
    options: QuantizationOptions,
    batches: Sequence[Any] | None = None,
    layers: Iterable[nn.Module] | None = None,
) -> None:
    """In place, for the int8 weights that this package has rounded in `layers` (by default, in all of `model`)."""
    weights = _find_int8_weights(model, model.modules() if layers is None else layers)
    calibrated = set[TiedSlots]()
    with creating_persistent_tensors(), use_eval_mode(model):
        if weights and batches:
            groups = _trace_input_groups(model, weights, batches)
            calibrated = _round_calibrated(model, groups, batches, {}, options, "calibrated on the given batches")
        elif weights and (language_model := find_causal_language_model(model)) is not None:
            calibrated = _self_calibrate(language_model, weights, options)
        _round_without_calibration(model, [slots for slots in weights if slots not in calibrated], options)
