"""A decoding step as one native call: the blocks, the final norm and the head.

The model's own code still computes the embeddings, positions and masks. Once it has called a block with each distinct
set of arguments, the rest of the step is known, so that runs at once and the model's `forward` is unwound.
"""

import contextlib
import functools
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..weight import creating_persistent_tensors
from .assembly import BlockPlan, assemble_plan
from .block_arguments import CONSTANT_TYPES
from .deferred_run import DeferredRun
from .instructions import FIRST_ARGUMENT_SLOT, INPUT_SLOT, UnsupportedError
from .kv_cache import copy_cache, is_supported_cache
from .recorder import Recorder
from .tracing import copy_for_tracing, finish_program, trace_with_pytorch_modules


class StepFinished(BaseException):
    """Unwinds the model's `forward`. It is not an `Exception`, so the model's own handlers do not catch it."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


@dataclass(eq=False)
class DecodingStep:
    blocks: list[nn.Module]  # in the order of their calls
    min_prefix_length: int  # includes a block of each layer type, whose masks may differ only in later steps
    head: BlockPlan  # from the last block's output to the logits
    logits_template: Tensor
    output_class: type
    output_sources: dict[str, tuple[str, ...]]  # for each field beside the logits, its path in the keyword arguments
    # Each call's plan and the index of its arguments: up to the last call that has new arguments, and after it.
    recorded_calls: tuple[list[tuple[BlockPlan, int]], list[tuple[BlockPlan, int]]] | None = None

    def finish_if_known(self, block: nn.Module, run: DeferredRun) -> None:
        """Called after each block has joined `run`. Raises `StepFinished` if it has run the step."""
        call_count, recorded = len(run.calls), self.recorded_calls
        is_complete = call_count == len(self.blocks)
        if (
            not (is_complete or (recorded and call_count == len(recorded[0])))
            or self.blocks[call_count - 1] is not block
        ):
            return
        arguments: list[Any] = [*run.arguments.values()]
        calls = [(plan, arguments.index(each)) for plan, each in run.calls]
        if is_complete:
            indices = [index for _, index in calls]
            prefix_length = max(self.min_prefix_length, indices.index(max(indices)) + 1)
            self.recorded_calls, remaining = (calls[:prefix_length], calls[prefix_length:]), []
        elif recorded and calls == recorded[0]:
            remaining = [(plan, arguments[index]) for plan, index in recorded[1]]
        else:
            return
        logits = self.logits_template.new_empty(len(run.input), *self.logits_template.shape[1:])
        run.execute([*remaining, (self.head, None)], logits)
        raise StepFinished(logits)

    def make_output(self, logits: Tensor, kwargs: dict[str, Any]) -> Any:
        fields = {name: functools.reduce(operator.getitem, path, kwargs) for name, path in self.output_sources.items()}
        return self.output_class(logits=logits, **fields)


active_step: ContextVar[DecodingStep | None] = ContextVar("active_step", default=None)


def _find_output_sources(output: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    paths: dict[int, tuple[str, ...]] = {id(value): (name,) for name, value in kwargs.items()}
    for name, value in kwargs.items():
        if isinstance(value, dict):
            paths |= {id(item): (name, key) for key, item in value.items()}
    if any(name != "logits" and id(value) not in paths for name, value in output.items()):
        raise UnsupportedError("it computes more than logits")
    return {name: paths[id(value)] for name, value in output.items() if name != "logits"}


def _isolate_argument(value: Any) -> Any:
    """Code outside the blocks runs during the trace too, and must not change the caller's state."""
    if is_supported_cache(value):
        return copy_cache(value)
    if not isinstance(value, (*CONSTANT_TYPES, Tensor, dict)):
        raise UnsupportedError(f"it takes a {type(value).__name__}")
    return value


def _trace_once(
    model: Any, blocks: Sequence[nn.Module], batch_size: int, args: Any, kwargs: Any, pytorch_modules: set[nn.Module]
) -> DecodingStep:
    """Runs a copy of the model whose blocks do nothing. Operators are recorded from the first block on."""
    recorder, called_blocks, states = Recorder(model, (batch_size, 1)), list[nn.Module](), list[Tensor]()

    def skip_block(block: Any, hidden: Tensor, *_: Any, **__: Any) -> Any:
        if hidden.shape[:2] != (batch_size, 1):
            raise UnsupportedError("it runs an encoder too")
        if not states:
            states.append(hidden)
            recorder.add_input(hidden, INPUT_SLOT, recorder.make_tokens(hidden.shape))
            stack.enter_context(recorder)
        if hidden is not states[0] or len(recorder.emitter.instructions) > 1:
            raise UnsupportedError("it computes between its blocks")
        called_blocks.append(block)
        slots = block.forward.returned_slots
        return hidden if slots is None else (hidden, *[None] * len(slots))

    args, kwargs = map(_isolate_argument, args), {name: _isolate_argument(value) for name, value in kwargs.items()}
    forwards = {block: functools.partial(skip_block, block) for block in blocks}
    with contextlib.ExitStack() as stack:
        output = type(model).forward(copy_for_tracing(model, recorder, pytorch_modules, forwards), *args, **kwargs)
    logits = output.get("logits") if isinstance(output, dict) else None
    if not isinstance(logits, Tensor) or logits.shape[:2] != (batch_size, 1) or not recorder.is_token_major(logits):
        raise UnsupportedError("it returns no logits")
    output_sources = _find_output_sources(output, kwargs)
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or [None]
    head = assemble_plan(finish_program(recorder, logits), FIRST_ARGUMENT_SLOT, logits.device)
    template = logits.new_empty(0, *logits.shape[1:])
    return DecodingStep(
        called_blocks, max(map(layer_types.index, layer_types)) + 1, head, template, type(output), output_sources
    )


def trace_step(model: nn.Module, blocks: Sequence[nn.Module], batch_size: int, args: Any, kwargs: Any) -> DecodingStep:
    with creating_persistent_tensors():
        return trace_with_pytorch_modules(
            model, functools.partial(_trace_once, model, blocks, batch_size, args, kwargs)
        )[0]
