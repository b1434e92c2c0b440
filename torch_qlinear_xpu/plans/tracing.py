"""Runs a copy of a block on a few dummy tokens, and returns what it did as a program."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat.dispatch import disable_dispatch_modes, tree_leaves
from .._torch_compat.modules import copy_without_hooks
from ..nn.experts import QExperts
from ..nn.linear import QLinear
from ..weight import creating_persistent_tensors
from .attention import (
    AttentionRecorder,
    CacheRecorder,
    active_recorder,
    make_recording_cache_pair,
    make_recording_config,
)
from .block_arguments import Role, build_arguments
from .cross_attention import TRACED_ENCODER_LENGTH
from .instructions import (
    FIRST_ARGUMENT_SLOT,
    INPUT_SLOT,
    OUTPUT_SLOT,
    Instruction,
    Program,
    RowInstruction,
    RowOperation,
    TokenLayout,
    UnsupportedError,
)
from .kv_cache import is_encoder_decoder_cache
from .recorder import Recorder

# (batch size, token count). The second shows code that depends on the sizes, as a special case for decoding does.
_TRACED_SHAPE, _CHECKED_SHAPE = (2, 3), (5, 1)
# Each one interrupts the native call, and more would cost what planning saves.
_MAX_PYTORCH_MODULES = 2
# These spell the function out in eight operators. As one, it joins the epilogue of a linear layer.
_TANH_GELU_CLASSES = {f"transformers.activations.{name}GELUActivation" for name in ("New", "Fast", "Accurate")}


def _can_run_in_pytorch(recorder: Recorder, args: Any, kwargs: Any) -> bool:
    return all(
        recorder.is_token_major(leaf)
        if isinstance(leaf, Tensor)
        else not isinstance(leaf, CacheRecorder) and not is_encoder_decoder_cache(leaf)
        for leaf in tree_leaves((args, kwargs))
    )


def copy_for_tracing(
    module: nn.Module,
    recorder: Recorder,
    pytorch_modules: set[nn.Module],
    replaced_forwards: Mapping[nn.Module, Callable[..., Any]] = frozendict(),
) -> nn.Module:
    """Shares the weights. The original is untouched, since other threads may be running it."""
    children = {
        name: child and copy_for_tracing(child, recorder, pytorch_modules, replaced_forwards)
        for name, child in module._modules.items()
    }
    module_copy = copy_without_hooks(module, children)
    if hasattr(vars(module).get("config"), "_attn_implementation"):
        module_copy.config = make_recording_config(module.config)

    def record_experts(*args: Any) -> Tensor:
        with disable_dispatch_modes():
            return recorder.experts.record_experts(recorder, *args)

    if isinstance(module, QExperts):
        vars(module_copy)["_apply_experts"] = record_experts

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            if module in pytorch_modules or type(module) is QLinear:
                with disable_dispatch_modes():
                    if module in pytorch_modules:
                        return recorder.record_module_call(module, args, kwargs)
                    return recorder.record_linear(module, *args, *kwargs.values())  # type: ignore[arg-type]
            if f"{type(module).__module__}.{type(module).__name__}" in _TANH_GELU_CLASSES:
                return nn.functional.gelu(args[0], approximate="tanh")
            if hasattr(type(module), "adapter_layer_names"):
                raise UnsupportedError("it has adapters")
            return type(module).forward(module_copy, *args, **kwargs)
        except UnsupportedError as error:
            with disable_dispatch_modes():
                error.callable_modules += [module] * _can_run_in_pytorch(recorder, args, kwargs)
            raise

    vars(module_copy)["forward"] = replaced_forwards.get(module, forward)
    return module_copy


def _trace_once(
    block: nn.Module, signature: tuple[Any, ...], batch_shape: tuple[int, int], pytorch_modules: set[nn.Module]
) -> Program:
    width, dtype, device, *_ = signature
    recorder, slots = Recorder(block, batch_shape), itertools.count(FIRST_ARGUMENT_SLOT)
    attention = AttentionRecorder(recorder)

    def make_value(description: Any, slot: int | None = None) -> Any:
        if description is Role.CACHE:
            return CacheRecorder(attention)
        if description is Role.ENCODER_DECODER_CACHE:
            return make_recording_cache_pair(attention)
        if description is Role.ENCODER_OUTPUT:
            tensor = torch.zeros(batch_shape[0], TRACED_ENCODER_LENGTH, width, dtype=dtype, device=device)
            recorder.projections.encoder_output_slots[id(tensor)] = next(slots)
            return tensor
        if isinstance(description, TokenLayout):
            tensor = torch.zeros(*batch_shape, *description.trailing_shape, dtype=description.dtype, device=device)
            recorder.add_input(tensor, next(slots) if slot is None else slot, recorder.make_tokens(tensor.shape))
            return tensor
        tensor = torch.zeros(batch_shape[0], 1, batch_shape[1], batch_shape[1], device=device)
        if description is Role.MASK:
            attention.mask_slots[id(tensor)] = next(slots)
        return tensor

    hidden = make_value(TokenLayout(False, (width,), dtype), INPUT_SLOT)
    args, kwargs = build_arguments(signature, make_value)
    block_copy = copy_for_tracing(block, recorder, pytorch_modules)
    with active_recorder.set(attention), recorder:
        result = type(block).forward(block_copy, hidden, *args, **kwargs)
    attention.check_finished()

    output, *others = result if type(result) is tuple else (result,)
    is_like_input = isinstance(output, Tensor) and (output.shape, output.dtype) == (hidden.shape, dtype)
    slots_by_id = attention.mask_slots | {id(None): -1}
    if not is_like_input or not recorder.is_token_major(output) or any(id(t) not in slots_by_id for t in others):
        raise UnsupportedError("it returns something other than new hidden states")
    return finish_program(
        recorder, output, tuple(slots_by_id[id(t)] for t in others) if type(result) is tuple else None
    )


def finish_program(recorder: Recorder, output: Tensor, returned_slots: tuple[int, ...] | None = None) -> Program:
    source = recorder.emitter.make_contiguous(recorder.get_shadow(output))
    store = RowInstruction([source], [], RowOperation.STORE, operand=OUTPUT_SLOT)
    return Program([*recorder.emitter.instructions, store], returned_slots)


def _describe(instruction: Instruction) -> list[Any]:
    """Comparable between two traces of one block."""
    fields = vars(instruction).copy()
    columns = [each.tobytes() for each in (*fields.pop("sources"), *fields.pop("targets"))]
    layers = [(id(layer.weight), id(layer.bias)) for layer in fields.pop("layers", ())]
    return [columns, layers, *(id(value) if isinstance(value, Tensor) else value for value in fields.values())]


def trace_with_pytorch_modules[T](module: nn.Module, trace: Callable[[set[nn.Module]], T]) -> tuple[T, set[nn.Module]]:
    """A child module that cannot be expressed runs in PyTorch instead, if it takes only per-token tensors."""
    pytorch_modules: set[nn.Module] = set()
    while True:
        try:
            return trace(pytorch_modules), pytorch_modules
        except UnsupportedError as error:
            candidates = [each for each in error.callable_modules if each not in pytorch_modules]
            if not candidates or module.training:  # dropout would draw random numbers while being traced
                raise
            pytorch_modules = (pytorch_modules - set(candidates[0].modules())) | {candidates[0]}
            if len(pytorch_modules) > _MAX_PYTORCH_MODULES:
                raise


def trace_block(block: nn.Module, signature: tuple[Any, ...]) -> Program:
    with creating_persistent_tensors():
        program, pytorch_modules = trace_with_pytorch_modules(
            block, partial(_trace_once, block, signature, _TRACED_SHAPE)
        )
        other = _trace_once(block, signature, _CHECKED_SHAPE, pytorch_modules)
    if [*map(_describe, other.instructions)] != [*map(_describe, program.instructions)]:
        raise UnsupportedError("its operations depend on the batch size or the token count")
    return program
