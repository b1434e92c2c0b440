"""A block's `forward` after `optimize_model`: its plan where that gives the same result, and its own code otherwise."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat.modules import GLOBAL_HOOK_DICTIONARIES, is_operator_interception_active
from ..nn.linear import QLinear
from ..ops.limits import FLOAT_DTYPES
from .assembly import BlockPlan, assemble_plan
from .block_arguments import BlockArguments, get_identities
from .change_detection import change_count, is_same_snapshot, watch_modules
from .decoding_step import active_step
from .deferred_run import DeferredRun, PendingTensor
from .instance_forward import MAX_SIGNATURES, InstanceForward, get_captured_output_names, has_hook
from .instructions import FIRST_ARGUMENT_SLOT, ModuleCall, UnsupportedError
from .position_bias import add_position_bias, find_bias_module
from .tracing import trace_block

PLANNED_DEVICE_TYPES = ("cpu", "xpu")


@functools.cache
def _get_parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Those after `self` and the hidden states."""
    return tuple(inspect.signature(forward).parameters)[2:]


def _get_block_reason(block: nn.Module) -> str | None:
    """Why no call of the block can be planned. Hooks on the block itself run around its plan."""
    if any(GLOBAL_HOOK_DICTIONARIES):
        return "a global forward hook is registered"
    for name, module in block.named_modules():
        if name and (has_hook(module) or "forward" in vars(module)):
            return f"{name} has a hook"
    return None if any(isinstance(module, QLinear) for module in block.modules()) else "it has no quantized layer"


def _check_input(hidden: Any) -> None:
    if type(hidden) is not Tensor or hidden.dim() != 3 or hidden.dtype not in FLOAT_DTYPES or hidden.numel() == 0:
        raise UnsupportedError("its first argument is not a float tensor [batch, token, feature]")
    if hidden.device.type not in PLANNED_DEVICE_TYPES:
        raise UnsupportedError(f"plans do not run on {hidden.device.type}")
    if is_operator_interception_active():
        raise UnsupportedError("autocast, a dispatch mode or a torch.func transform is active")
    if any("hidden_states" not in name for name in get_captured_output_names()):
        raise UnsupportedError("the call asks for attention weights or other inner outputs")


class PlannedForward(InstanceForward):
    def __init__(self, block: nn.Module, is_last: bool) -> None:
        super().__init__(block)
        self._is_last = is_last
        self._plans: dict[Any, BlockPlan | str] = {}  # by signature: a plan, or why there is none
        self.returned_slots: tuple[int, ...] | None = None  # of the newest plan
        self._bias_module: nn.Module | None = None
        self._block_reason: str | None = None
        self._last_result: BlockPlan | str = "it has not run yet; its first call plans it"

    def __reduce__(self) -> Any:
        return PlannedForward, (self._module(), self._is_last)

    def describe(self) -> tuple[bool, str]:
        """Whether the last call was planned, and what ran in PyTorch or why it was not."""
        if isinstance(result := self._last_result, str):
            return False, result
        names = {module: name for name, module in self._module().named_modules()}
        in_pytorch = [names.get(part.module, "?") for part in result.parts if isinstance(part, ModuleCall)]
        return True, f"planned, with {' and '.join(in_pytorch)} in PyTorch" if in_pytorch else "planned"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._module()
        if not torch.compiler.is_compiling() and (result := self._run_plan(block, args, kwargs)) is not None:
            return result
        return type(block).forward(block, *args, **kwargs)

    def _run_plan(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the block has to run eagerly."""
        hidden = args[0] if args else None
        run = hidden.run if type(hidden) is PendingTensor else None
        if run is not None and not run.is_last_output(args[0]):
            run.execute()
            run = None
        try:
            identities, arguments = self._check_call(block, run, args, kwargs)
            plan = self._last_result = self._plans.get(arguments.signature) or self._create_plan(block, arguments)
            if isinstance(plan, str):
                raise UnsupportedError(plan)
        except UnsupportedError as error:
            self._last_result = str(error)
            if run is not None:
                run.execute()
            return None
        run = run or DeferredRun(args[0])
        run.arguments[identities] = arguments
        output = run.append(plan, arguments)
        if (step := active_step.get()) is not None:
            step.finish_if_known(block, run)
        if self._is_last:
            run.execute()
        if plan.returned_slots is None:
            return output
        tensors = arguments.tensors
        return output, *(None if slot < 0 else tensors[slot - FIRST_ARGUMENT_SLOT] for slot in plan.returned_slots)

    def _check_call(
        self, block: nn.Module, run: DeferredRun | None, args: Any, kwargs: Any
    ) -> tuple[tuple[Any, ...], BlockArguments]:
        if self._checked_count != change_count.value:
            self._check_for_changes(block)
        if self._block_reason:
            raise UnsupportedError(self._block_reason)
        hidden: Any = run.input if run else args[0] if args else None
        if run is None:
            _check_input(hidden)
        if torch.is_grad_enabled() and (hidden.requires_grad or any(p.requires_grad for p in block.parameters())):
            raise UnsupportedError("gradients are enabled; call the model under torch.no_grad()")
        names, args = _get_parameter_names(type(block).forward), args[1:]
        if self._bias_module is not None:
            args = add_position_bias(self._bias_module, hidden, names, args, kwargs.get("cache"))
        identities = get_identities(names, args, kwargs)
        arguments = (run and run.arguments.get(identities)) or BlockArguments(names, args, kwargs, hidden)
        if arguments.unsupported_reason:
            raise UnsupportedError(arguments.unsupported_reason)
        return identities, arguments

    def _check_for_changes(self, block: nn.Module) -> None:
        with self._lock:
            count, snapshot = change_count.value, watch_modules(block.modules(), self)
            if not is_same_snapshot(snapshot, self._snapshot):
                self._plans, self._snapshot, self._block_reason = {}, snapshot, _get_block_reason(block)
                self._bias_module = find_bias_module(block)
            self._checked_count = count

    def _create_plan(self, block: nn.Module, arguments: BlockArguments) -> BlockPlan | str:
        with self._lock:
            if arguments.signature in self._plans or len(self._plans) == MAX_SIGNATURES:
                return self._plans.get(arguments.signature, "its arguments change in kind between calls")
            plan: BlockPlan | str
            try:
                program = trace_block(block, arguments.signature)
                plan = assemble_plan(program, FIRST_ARGUMENT_SLOT + len(arguments.tensors), arguments.device)
                self.returned_slots = plan.returned_slots
            except UnsupportedError as error:
                plan = str(error)
            except Exception as error:  # the model's own code may fail in any way on dummy arguments
                plan = f"tracing it raised {error!r}"
            self._plans[arguments.signature] = plan
            return plan
