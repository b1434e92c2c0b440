"""A checkpoint in memory, whatever its format."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

_COMPILE_WRAPPER_NAME = "_orig_mod"


@dataclass
class Checkpoint:
    tensors: dict[str, Tensor]  # quantized weights as their state entries; tied ones as the same objects
    layer_dtypes: dict[str, str]  # the float dtype of each quantized layer, by its name
    training_modules: Collection[str] = ()
    buffers: Mapping[str, bool] = field(default_factory=dict)  # whether each is persistent
    graph_constants: Mapping[str, list[float]] = field(default_factory=dict)


def join_names(module_name: str, name: str) -> str:
    return f"{module_name}.{name}" if module_name else name


def strip_compile_wrappers(name: str) -> str:
    """`torch.compile` adds a level to the names, which a plain model does not have."""
    return ".".join(part for part in name.split(".") if part != _COMPILE_WRAPPER_NAME)


def iterate_named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its names, without `torch.compile`'s wrappers."""
    for name, module in model.named_modules(remove_duplicate=False):
        if _COMPILE_WRAPPER_NAME not in module._modules:
            yield strip_compile_wrappers(name), module
