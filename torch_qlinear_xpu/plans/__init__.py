"""Execution plans: many blocks of a model in one native call. docs/architecture.md describes how they are built."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..nn.linear import QLinear
from .instance_forward import InstanceForward
from .model_forward import ModelForward
from .planned_forward import PlannedForward


def _find_quantized_items(module: nn.Module) -> list[nn.Module]:
    """If `module` is a list, those of its items that contain quantized linear layers."""
    return [
        item
        for item in (module if isinstance(module, nn.ModuleList | nn.Sequential) else ())
        if any(isinstance(inner, QLinear) for child in item.children() for inner in child.modules())
    ]


def _is_repeated(items: list[nn.Module]) -> bool:
    return len({*map(type, items)}) < len(items)


def _is_whole_model(item: nn.Module) -> bool:
    """As the stages of a pipeline are, such as a `SentenceTransformer`."""
    return any(hasattr(type(m), "base_model_prefix") or _is_repeated(_find_quantized_items(m)) for m in item.modules())


def _iterate_block_lists(module: nn.Module) -> Iterator[Any]:
    """The outermost lists of blocks."""
    items = _find_quantized_items(module)
    if _is_repeated(items) or (items and not any(map(_is_whole_model, items))):
        yield module
    else:
        for child in module.children():
            yield from _iterate_block_lists(child)


def optimize_model[Model: nn.Module](model: Model) -> Model:
    """Makes the repeated blocks of a quantized model run as execution plans, in place, and returns the model.

    Each block is traced in its first call. Whatever a plan cannot do runs eagerly, and `report` says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted: an nn.Module")
    block_lists = [*_iterate_block_lists(model)]
    for blocks in block_lists:
        for index, block in enumerate(blocks):
            # A block whose forward is wrapped already, by accelerate for example, keeps that wrapper.
            vars(block).setdefault("forward", PlannedForward(block, index == len(blocks) - 1))
    for module in list[Any](model.modules()) if block_lists else ():
        # Remote code may vary its blocks' arguments in ways that its configuration does not show.
        if hasattr(type(module), "can_generate") and module.can_generate() and not module.is_remote_code():
            vars(module).setdefault("forward", ModelForward(module))
    return model


def remove_plans(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), InstanceForward):
            del module.forward


def describe_plans(model: nn.Module) -> Iterator[tuple[str, bool, str]]:
    """For each block that `optimize_model` has changed: its name, whether its last call was planned, and details."""
    for name, module in model.named_modules():
        if isinstance(forward := vars(module).get("forward"), PlannedForward):
            yield name, *forward.describe()
