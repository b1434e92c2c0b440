"""Running a model on example inputs while observing the inputs of its layers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.convolution import QPointwiseConvolution
from ..nn.experts import QExperts
from .selection import WeightSlot

type Observer = Callable[[WeightSlot, Tensor], None]


def call_with_batch(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


@contextlib.contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """So that no running statistic changes, and dropout draws no random numbers."""
    with contextlib.ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def get_feature_rows(layer: nn.Module, tensor: Tensor) -> Tensor:
    """An input or output of `layer` as [row count, feature count]."""
    if isinstance(layer, QPointwiseConvolution):
        tensor = tensor.movedim(-len(layer.stride) - 1, -1)
    return tensor.reshape(-1, tensor.shape[-1])


@contextlib.contextmanager
def observe_weight_calls(
    slots: Iterable[WeightSlot], observe_input: Observer | None = None, observe_output: Observer | None = None
) -> Iterator[None]:
    """Calls the observers before and after each use of these weights on a tensor that is not empty."""
    observed = set(slots)

    def notify(observer: Observer | None, slot: WeightSlot, tensor: Tensor) -> None:
        if observer and slot in observed and tensor.numel() > 0:
            observer(slot, tensor)

    def before_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        notify(observe_input, (layer, "weight"), next(iter([*args, *kwargs.values()])))

    def after_layer(layer: nn.Module, _: Any, output: Tensor) -> None:
        notify(observe_output, (layer, "weight"), output)

    def project(experts: QExperts, name: str, x: Tensor, expert_indices: Tensor) -> Tensor:
        notify(observe_input, (experts, name), x)
        output = QExperts._project(experts, name, x, expert_indices)
        notify(observe_output, (experts, name), output)
        return output

    with contextlib.ExitStack() as cleanup:
        for layer in {layer for layer, _ in observed}:
            if isinstance(layer, QExperts):  # their two projections are not modules
                vars(layer)["_project"] = functools.partial(project, layer)
                cleanup.callback(vars(layer).pop, "_project")
            else:
                cleanup.enter_context(layer.register_forward_pre_hook(before_layer, with_kwargs=True))
                cleanup.enter_context(layer.register_forward_hook(after_layer))
        yield


def observe_layer_inputs(
    model: nn.Module, layers: Iterable[nn.Module], batches: Iterable[Any], observe: Callable[[Any, Tensor, int], None]
) -> None:
    """Runs `model` on `batches`, and calls observe(layer, input, batch index)."""
    slots = [(layer, "weight") for layer in layers]
    with use_eval_mode(model), torch.no_grad(), observe_weight_calls(slots, lambda s, x: observe(s[0], x, batch_index)):
        for batch_index, batch in enumerate(batches):  # noqa: B007
            call_with_batch(model, batch)
