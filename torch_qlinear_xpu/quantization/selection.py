"""Which of a model's layers to convert."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from .equalization import has_offset_cancelling_bias
from .external_weights import is_torchao_int8
from .registry import EMBEDDING, LINEAR, ModuleKind, find_module_kind, get_unsupported_reason, is_float_layer

type Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
type SkipReasons = dict[nn.Module, str]
type WeightSlot = tuple[nn.Module, str]  # a layer, and the name of one of its weights

# Smaller tables, such as those of positions and token types, save little and feed every token.
_MIN_EMBEDDING_ROWS, _MIN_EMBEDDING_ELEMENTS = 2048, 1 << 20


def _matches_pattern(name: str, pattern: str) -> bool:
    return any(fnmatchcase(name[start.end() :], pattern) for start in re.finditer(r"^|\.", name))


def find_skipped_modules(model: nn.Module, skip: Skip) -> set[nn.Module]:
    """Those that `skip` selects under any of their names, and all that they contain.

    A predicate is asked about linear layers and attention modules only, since it may read `in_features`.
    """
    named = list(model.named_modules(remove_duplicate=False))
    if callable(skip):
        linear_layers = [(n, m) for n, m in named if LINEAR.matches(m) or isinstance(m, nn.MultiheadAttention)]
        selected = [module for name, module in linear_layers if is_float_layer(module) and skip(name, module)]
    else:
        selected = []
        for pattern in [skip] if isinstance(skip, str) else skip or ():
            if not (matches := [module for name, module in named if _matches_pattern(name, pattern)]):
                raise ValueError(
                    f"skip has {pattern!r}; accepted: a module's name, the end of one, or a pattern with *"
                )
            selected += matches
    return {inner for module in selected for inner in module.modules()}


def _find_adapter_modules(model: nn.Module) -> set[nn.Module]:
    """PEFT's layers name the children that hold trainable weights."""
    names = ((module, name) for module in model.modules() for name in getattr(type(module), "adapter_layer_names", ()))
    holders = (getattr(module, name, None) for module, name in names)
    return {inner for holder in holders if isinstance(holder, nn.Module) for inner in holder.modules()}


def get_skip_reasons(model: nn.Module, skip: Skip, embeddings: bool) -> SkipReasons:
    """Why layers stay in float, as far as the options and each layer's own structure decide it."""
    skipped, adapters = find_skipped_modules(model, skip), _find_adapter_modules(model)
    linear_weights = {id(module._parameters.get("weight")) for module in model.modules() if LINEAR.matches(module)}
    reasons: SkipReasons = {}
    for module in filter(is_float_layer, model.modules()):
        reason = "it was skipped" if module in skipped else "it is an adapter" if module in adapters else None
        reason = reason or reasons.get(module) or get_unsupported_reason(module)
        if not reason and isinstance(module, nn.Embedding):
            is_large = len(module.weight) >= _MIN_EMBEDDING_ROWS or module.weight.numel() >= _MIN_EMBEDDING_ELEMENTS
            should_quantize = id(module.weight) in linear_weights or (is_large and module.embedding_dim >= 32)
            reason = "embeddings is False" if not embeddings else None if should_quantize else "it is a small table"
        if reason:
            reasons[module] = reason
        if reason and isinstance(module, nn.MultiheadAttention):
            reasons[module.out_proj] = "its attention module stays in float"
    return reasons


def get_module_kind(layer: nn.Module) -> ModuleKind:
    if (kind := find_module_kind(layer)) is None:
        raise ValueError(f"{type(layer).__name__} has no quantized form")
    return kind


def group_tied_weights(layers: Iterable[nn.Module]) -> list[list[WeightSlot]]:
    """The slots of each group hold one float weight, and will hold one quantized weight."""
    groups = defaultdict(list)
    for layer in layers:
        kind = get_module_kind(layer)
        for name in kind.get_weight_names(layer):
            groups[id(getattr(layer, name)), kind.is_transposed(layer)].append((layer, name))
    return list(groups.values())


def find_inaccurate_layers(layers: list[nn.Module]) -> SkipReasons:
    kinds = {layer: get_module_kind(layer) for layer in layers if getattr(layer, "bias", None) is not None}
    return {
        layer: "its bias cancels a large input offset, which would multiply the rounding error"
        for layer, kind in kinds.items()
        if kind.matrix_rank == 2
        and not is_torchao_int8(layer.weight)  # type: ignore[arg-type]
        and has_offset_cancelling_bias(kind.get_matrix(layer, "weight"), layer.bias)  # type: ignore[arg-type]
    }


def _find_size_increasing_tied_weights(model: nn.Module, layers: list[nn.Module]) -> SkipReasons:
    """A linear layer whose weight another module keeps in float gets a quantized copy only if the model still shrinks.

    An embedding gains no speed from one, so it stays in float.
    """
    selected = set(layers)
    kept = {id(p) for module in model.modules() if module not in selected for p in module.parameters(recurse=False)}
    reasons: SkipReasons = {}
    savings = []
    for group in group_tied_weights(layers):
        weight, users = getattr(*group[0]), [layer for layer, _ in group]
        if id(weight) in kept:
            reasons |= {layer: "it is tied to a float weight" for layer in users if EMBEDDING.matches(layer)}
        if not is_torchao_int8(weight) and not all(layer in reasons for layer in users):
            savings.append((weight.numel() * (weight.element_size() * (id(weight) not in kept) - 1), users))
    total_saving = 0
    for saving, users in sorted(savings, key=lambda pair: -pair[0]):
        if saving >= 0 or total_saving + saving > 0:
            total_saving += saving
        else:
            reasons |= dict.fromkeys(users, "its weight is tied, and a quantized copy would grow the model")
    return reasons


def select_layers(model: nn.Module, reasons: SkipReasons) -> list[nn.Module]:
    """The layers to convert, once attention modules are split. Adds to `reasons` those that their weights exclude."""
    layers = [module for module in model.modules() if is_float_layer(module) and module not in reasons]
    reasons |= find_inaccurate_layers(layers)
    reasons |= _find_size_increasing_tied_weights(model, [layer for layer in layers if layer not in reasons])
    return [layer for layer in layers if layer not in reasons]
