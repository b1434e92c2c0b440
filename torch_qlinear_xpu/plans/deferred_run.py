"""Collects consecutive blocks as the model's own loop calls them, and runs them in one native call."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat.dispatch import tree_leaves
from .._torch_compat.tensor_subclass import disable_torch_function
from .assembly import BlockPlan
from .block_arguments import BlockArguments
from .execution import PlanCall, run_plans

_METADATA_GETTERS = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")} | {Tensor.size}


class PendingTensor(Tensor):
    """The output of a block that has not run yet. Any use of its values runs the block, and makes it a plain tensor."""

    run: DeferredRun

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_GETTERS:
            with disable_torch_function():
                return func(*args, **kwargs or {})
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is PendingTensor:
                leaf.run.execute()
        return func(*args, **kwargs or {})


class DeferredRun:
    def __init__(self, hidden: Tensor) -> None:
        self.input = hidden
        self._template = hidden.contiguous()
        self.arguments: dict[tuple[Any, ...], BlockArguments] = {}  # by `get_identities`; blocks usually share them
        self.calls: list[PlanCall] = []
        # Held weakly: only those that the model still holds when the blocks run are written.
        self._outputs: list[weakref.ref[Tensor]] = []

    def append(self, plan: BlockPlan, arguments: BlockArguments) -> Tensor:
        output: Any = torch.empty_like(self._template)
        output.__class__, output.run = PendingTensor, self
        self.calls.append((plan, arguments))
        self._outputs.append(weakref.ref(output))
        return output

    def is_last_output(self, tensor: Tensor) -> bool:
        return self._outputs[-1]() is tensor

    def execute(self, further_calls: Sequence[PlanCall] = (), final_output: Tensor | None = None) -> None:
        """`final_output` receives the result of the last of `further_calls`."""
        calls, outputs = [*self.calls, *further_calls], list[Any](reference() for reference in self._outputs)
        self.calls, self._outputs = [], []
        for output in outputs:
            if output is not None:
                del output.run
                output.__class__ = Tensor
        if further_calls:
            outputs += [*[None] * (len(further_calls) - 1), final_output]
        run_plans(self.input, calls, outputs)
