"""Views of a quantized weight in traced code, where they hold dequantized values that no write could update."""

from typing import Any

from torch import Tensor

from .._torch_compat.dispatch import tree_leaves
from .._torch_compat.tensor_subclass import DISABLED_TORCH_FUNCTION, get_written_arguments, make_wrapper, tree_map_only


class TracedView(Tensor):
    """Reads as `values_`, and raises on a write."""

    __torch_function__ = DISABLED_TORCH_FUNCTION  # type: ignore[assignment]

    values_: Tensor

    @staticmethod
    def __new__(cls, values: Tensor) -> TracedView:
        view = make_wrapper(cls, values.shape, values.dtype, values.device, values.stride())
        view.values_ = values
        return view

    # A compiled function may return the view, and these methods call no operator.
    def numpy(self, *, force: bool = False) -> Any:
        return self.values_.numpy(force=force)

    def tolist(self) -> Any:
        return self.values_.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedView({self.values_!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return TracedView(tensors["values_"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_on_traced_values(op, args, kwargs or {}, TracedView, lambda view: view.values_)


def run_on_traced_values(op: Any, args: Any, kwargs: dict[str, Any], wrapper_class: type, read: Any) -> Any:
    """Runs `op` with `read(tensor)` in place of each instance of `wrapper_class`."""
    if any(isinstance(each, wrapper_class) for each in tree_leaves(get_written_arguments(op, args, kwargs))):
        raise RuntimeError(f"{op} writes to a quantized weight in traced code; accepted: a write outside it")
    plain_args, plain_kwargs = tree_map_only(wrapper_class, read, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    return tree_map_only(Tensor, TracedView, result) if op.is_view else result
