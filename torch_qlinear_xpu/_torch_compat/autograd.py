"""Python Autograd kernels that compose with torch.func, and that calls without a derivative do not pay for.

Entering a Python kernel doubles the time of a small call, and the stable ABI offers no way to write one in C++. So the
CPU and XPU autograd keys fall through, and the operator's Python entry point enables the kernel when a derivative may
be needed. It does that by including AutogradOther, which the `Autograd` alias covers, in the thread's dispatch keys.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import _C, Tensor, compiler
from torch._C._functorch import get_single_level_autograd_function_allowed, set_single_level_autograd_function_allowed
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction

from .dispatch import OpOverload, OpOverloadPacket

__all__ = [
    "SingleLevelFunction",
    "apply_at_current_level",
    "enable_forward_mode",
    "enable_kernels_on_demand",
    "increment_version_on_call",
    "is_derivative_required",
    "may_need_derivative",
    "redispatch_below_autograd",
    "skip_autograd_by_default",
    "suspend_saved_tensor_hooks",
]

# A compiled graph enters its dual levels without setting `_current_level`, so once there is one any call may be in it.
_has_traced_dual_level = False


def skip_autograd_by_default(library: torch.library.Library, op: OpOverload) -> None:
    for key in ("AutogradCPU", "AutogradXPU"):
        library.impl(op, torch.library.fallthrough_kernel, key)


def _hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo records an operator itself, and must not compile its entry point when it runs the operator eagerly."""
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _wrap_entry_point(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    is_grad_enabled, any_requires_grad = _C.is_grad_enabled, _C._any_requires_grad
    is_transform_active, autograd_key = _C._are_functorch_transforms_active, _C.DispatchKey.AutogradOther

    def call_operator(*args: Any, **kwargs: Any) -> Any:
        global _has_traced_dual_level
        if (
            (is_grad_enabled() and any_requires_grad(*args, **kwargs))
            or is_transform_active()
            or forward_ad._current_level >= 0
            or _has_traced_dual_level
        ):
            if forward_ad._current_level >= 0 and compiler.is_compiling() and not is_transform_active():
                _has_traced_dual_level = True
            with _C._IncludeDispatchKeyGuard(autograd_key):
                return dispatch(*args, **kwargs)
        return dispatch(*args, **kwargs) if kwargs else dispatch(*args)

    return _hide_from_dynamo(call_operator)


def enable_kernels_on_demand(packet: OpOverloadPacket) -> None:
    overloads = [getattr(packet, name) for name in packet.overloads()]
    for op in overloads:
        op._op = _wrap_entry_point(op._op)
    packet._op = overloads[0]._op if len(overloads) == 1 else _wrap_entry_point(packet._op)


def increment_version_on_call(op: OpOverload) -> None:
    """Lets autograd detect the operator's write to a saved tensor. A Python ADInplaceOrView kernel would be slow."""
    dispatch = op._op
    ((index, name),) = [(index, each.name) for index, each in enumerate(op._schema.arguments) if each.is_write]

    def call_operator(*args: Any, **kwargs: Any) -> Any:
        result = dispatch(*args, **kwargs)
        written = args[index] if index < len(args) else kwargs[name]
        if isinstance(written, Tensor) and not compiler.is_compiling():
            _C._increment_version((written,))
        return result

    op._op = _hide_from_dynamo(call_operator)


def redispatch_below_autograd(op: OpOverload, keys: Any, args: Sequence[Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args)


def apply_at_current_level(function: type[SingleLevelFunction], *args: Any) -> Any:
    """torch.func runs an Autograd kernel once for each transform, so the kernel records only the innermost one."""
    was_allowed = get_single_level_autograd_function_allowed()
    set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)  # type: ignore[attr-defined]
    finally:
        set_single_level_autograd_function_allowed(was_allowed)


def enable_forward_mode() -> AbstractContextManager[Any]:
    """torch disables forward mode inside `jvp` methods, which would drop the tangents of outer transforms."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextmanager
def suspend_saved_tensor_hooks() -> Iterator[None]:
    """torch.func.vjp raises while any are active, as in a backward pass inside `save_on_cpu`."""
    stack = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def may_need_derivative(tensors: Sequence[Tensor]) -> bool:
    """A quick and conservative test, which Dynamo can trace."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_derivative_required(tensor: Tensor) -> bool:
    has_tangent = forward_ad.unpack_dual(tensor, level=0).tangent is not None
    return has_tangent or (tensor.requires_grad and torch.is_grad_enabled())
