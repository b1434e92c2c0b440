"""Finding, in a transformers model, the layers of a checkpoint that another library has quantized."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, dot_natural_key

from ..checkpoints.importers import Importer, stack_experts
from ..checkpoints.importers.base import CONVERSION_HINT
from ..weight import QuantizedWeight
from .streaming import get_slot
from .transformers_loading import CheckpointLoader

type LayerReader = Callable[[tuple[int, ...]], QuantizedWeight]


def _pop_quantized_layers(tensors: dict[str, Any], importer: Importer) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors of each, by the layer's name in the checkpoint."""
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name in sorted(tensors, key=dot_natural_key):
        layer_name, _, key = name.rpartition(".")
        if key in importer.tensor_keys:
            layers[layer_name][key] = tensors[name][...]
    quantized = {name: layer for name, layer in layers.items() if importer.is_quantized(layer)}
    for layer_name, layer in quantized.items():
        for key in layer:
            del tensors[f"{layer_name}.{key}"]
    return quantized


def _read_layer(read: LayerReader, shape: tuple[int, ...], device: torch.device) -> QuantizedWeight:
    weight = read(shape)
    return weight if weight.device == device else weight.to(device)


def _read_experts(name: str, projections: list[list[LayerReader]], shape: tuple[int, ...]) -> QuantizedWeight:
    """`projections` holds, for each of those that the model concatenates, the readers of all experts."""
    if (counts := [len(readers) for readers in projections]) != [shape[0]] * len(projections):
        raise ValueError(f"{name} has {counts} quantized experts in the checkpoint; accepted: {shape[0]}")
    part_shape = (shape[1] // len(projections), shape[2])
    return stack_experts([[read(part_shape) for read in expert] for expert in zip(*projections, strict=True)])


def _stacks_experts(converter: WeightConverter) -> bool:
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def add_imported_weights(loader: CheckpointLoader, importer: Importer, activations: str) -> None:
    converters = [item for item in loader.load_config.weight_mapping or [] if isinstance(item, WeightConverter)]
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    readers: dict[str, LayerReader] = {}
    stacks: dict[str, dict[str, list[LayerReader]]] = {}
    for name, tensors in _pop_quantized_layers(loader.tensors, importer).items():
        target, pattern = loader.find_target(f"{name}.weight")
        if target is None:
            loader.unexpected_names.add(f"{name}.weight")
            continue
        class_name = "Linear" if pattern else type(get_slot(loader.model, target)[0]).__name__
        read = functools.partial(importer.import_weight, name, tensors, activations=activations, class_name=class_name)
        if pattern is None:
            readers[target] = read
        elif _stacks_experts(converter := converter_by_pattern[pattern]):
            stacks.setdefault(target, {source: [] for source in converter.source_patterns})[pattern].append(read)
        else:
            raise ValueError(
                f"{name} is quantized, and transformers rearranges it into {target}; accepted: layers that it renames "
                f"or stacks as experts. {CONVERSION_HINT}"
            )
    readers |= {name: functools.partial(_read_experts, name, [*parts.values()]) for name, parts in stacks.items()}
    loader.readers |= {name: functools.partial(_read_layer, read) for name, read in readers.items()}
    if not loader.readers:
        raise ValueError("its config says that it is quantized, but its weights file has no quantized weight")
