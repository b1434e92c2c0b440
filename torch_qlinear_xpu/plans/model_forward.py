"""A language model's `forward` after `optimize_model`: it recognizes decoding steps, and runs each as a whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat.modules import is_operator_interception_active
from .block_arguments import CONSTANT_TYPES
from .change_detection import change_count, is_same_snapshot, watch_modules
from .decoding_step import DecodingStep, StepFinished, active_step, trace_step
from .instance_forward import MAX_SIGNATURES, InstanceForward, get_captured_output_names, has_hook
from .planned_forward import PlannedForward

# Beyond this, Python's share of a step is small, and tracing the logits would be slow.
_MAX_BATCH_SIZE = 16


def _is_block(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), PlannedForward)


def _iterate_outer_modules(module: nn.Module) -> Iterator[nn.Module]:
    """All but those inside blocks, which watch their own."""
    yield module
    for child in () if _is_block(module) else module.children():
        yield from _iterate_outer_modules(child)


class ModelForward(InstanceForward):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._steps: dict[Any, DecodingStep | None] = {}  # by signature
        self._blocks: list[nn.Module] = []  # empty if steps cannot be planned

    def __reduce__(self) -> Any:
        return ModelForward, (self._module(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._module()
        if torch.compiler.is_compiling() or (step := self._find_step(model, args, kwargs)) is None:
            return type(model).forward(model, *args, **kwargs)
        try:
            with active_step.set(step):
                return type(model).forward(model, *args, **kwargs)
        except StepFinished as finished:
            return step.make_output(finished.logits, kwargs)

    def _find_step(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DecodingStep | None:
        # A model that changes in every call must not be traced in every call, so a change skips one.
        if (self._checked_count != change_count.value and self._check_for_changes(model)) or not self._blocks:
            return None
        tokens = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
        if type(tokens) is not Tensor or tokens.shape[1:] != (1,) or len(tokens) > _MAX_BATCH_SIZE:
            return None
        if torch.is_grad_enabled() or is_operator_interception_active() or get_captured_output_names():
            return None
        values = (value if type(value) in CONSTANT_TYPES else type(value) for value in (*args, *kwargs.values()))
        signature = (len(tokens) == 1, *kwargs, *values)
        if signature not in self._steps and len(self._steps) < MAX_SIGNATURES:
            try:
                self._steps[signature] = trace_step(model, self._blocks, len(tokens), args, kwargs)
            except Exception:  # the ordinary path raises what is the caller's to see
                self._steps[signature] = None
        return self._steps.get(signature)

    def _check_for_changes(self, model: nn.Module) -> bool:
        """Whether a module outside the blocks has changed."""
        with self._lock:
            count, modules = change_count.value, [*_iterate_outer_modules(model)]
            snapshot = watch_modules(modules, self)
            if has_changed := not is_same_snapshot(snapshot, self._snapshot):
                is_plannable = not model.training and not any(map(has_hook, modules[1:]))
                self._steps, self._snapshot = {}, snapshot
                self._blocks = [*filter(_is_block, modules)] if is_plannable else []
            for step in filter(None, [*self._steps.values()]):
                step.recorded_calls = None  # the next step goes through every block, which checks itself
            self._checked_count = count
        return has_changed
