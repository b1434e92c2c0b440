"""Giving an existing module another class."""

import functools
from typing import Any

from torch import nn


class ReplacementModule(nn.Module):
    """A class that instances of `float_class` take on during conversion."""

    float_class: type[nn.Module] = nn.Module
    base_class: type[ReplacementModule] | None = None  # set on the classes that `combine_classes` creates

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.base_class is None:
            return super().__reduce_ex__(protocol)
        return create_combined_module, (self.base_class, self.float_class), self.__getstate__()


def set_module_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    module.__class__ = new_class
    if "_old_forward" in vars(module):  # accelerate's hooks call the method that they found when they were attached
        vars(module)["_old_forward"] = new_class.forward.__get__(module)


@functools.cache
def combine_classes[T: ReplacementModule](base_class: type[T], float_class: type[nn.Module]) -> type[T]:
    """A class with the methods of both. A model's own subclass of a torch module comes first, so that its `forward`
    still runs, and reaches that of `base_class` through `super()`.
    """
    if float_class is base_class.float_class:
        return base_class
    is_model_subclass = base_class.float_class is not nn.Module
    bases = (float_class, base_class) if is_model_subclass else (base_class, float_class)
    return type(f"Q{float_class.__name__}", bases, {"base_class": base_class, "float_class": float_class})


def create_combined_module(base_class: type[ReplacementModule], float_class: type[nn.Module]) -> nn.Module:
    """Pickles name this function, so its module, name and arguments are part of the saved format."""
    return object.__new__(combine_classes(base_class, float_class))  # type: ignore[arg-type]
