"""PT2E weights in a Dynamo graph. They are its inputs, so they are packed outside it, and again when they change."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakTensorKeyDictionary

from .._torch_compat.compiler import copy_dynamo_source, try_lazy_clone
from ..functional import prepack
from ..ops.arguments import Arguments
from .nodes import get_fake_value, is_tensor
from .passes.pt2e import Quantization, QuantizedLinear


def _cache_until_written[Result](function: Callable[[Tensor], Result]) -> Callable[[Tensor], Result]:
    """A version counter misses writes through `.data` and to inference tensors. A copy-on-write clone does not."""
    cache = WeakTensorKeyDictionary()

    def call_cached(tensor: Tensor) -> Result:
        snapshot, result = cache.get(tensor, (None, None))
        if snapshot is None or _get_memory_key(snapshot) != _get_memory_key(tensor):
            result = function(tensor)
            snapshot = try_lazy_clone(tensor)
            cache[tensor] = snapshot, None if snapshot is None else result
        return result

    return call_cached


def _get_memory_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.const_data_ptr(), tensor.shape, tensor.stride()


_get_packed_weight = _cache_until_written(prepack)
_is_all_zero = _cache_until_written(lambda tensor: not tensor.any())


class InputWeights:
    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        storages = {node: get_fake_value(node).untyped_storage() for node in placeholders if is_tensor(node)}
        alias_counts = Counter(map(id, storages.values()))
        # The graph could write to an input through another one that aliases it.
        self._indices = {
            node: index
            for index, node in enumerate(placeholders)
            if node in storages and alias_counts[id(storages[node])] == 1
        }
        self._example_inputs = inputs
        self._packed_nodes: dict[Node, Node] = {}
        self.weight_indices: list[int] = []
        self.zero_indices: set[int] = set()  # of the zero points that the graph assumes to be all zero

    def is_symmetric(self, weight: Quantization) -> bool:
        if not isinstance(weight.zero_point, Node):
            return not weight.zero_point
        index = self._indices.get(weight.zero_point)
        is_only_dequantized = all(user.target == weight.node.target for user in weight.zero_point.users)
        if index is None or not is_only_dequantized or self._example_inputs[index].any():
            return False
        self.zero_indices.add(index)
        return True

    def get_weight_arguments(self, layer: QuantizedLinear) -> Arguments | None:
        weight, plain = layer.weight, layer.weight.source
        if plain not in self._indices:
            return None
        if plain not in self._packed_nodes:
            with plain.graph.inserting_after(plain):
                packed = self._packed_nodes[plain] = plain.graph.placeholder(f"{plain.name}_packed")
            packed.meta = {**plain.meta, "example_value": prepack(get_fake_value(plain))}
            copy_dynamo_source(plain, packed)
            self.weight_indices.append(self._indices[plain])
        zero_point = None if self.is_symmetric(weight) else weight.zero_point
        return {"packed": self._packed_nodes[plain], "w_scale": weight.scale, "w_zero_point": zero_point}

    def replace_placeholders(self, module: GraphModule) -> list[Any]:
        """Leaves each packed weight at its plain one's position, and returns the new example inputs.

        They are fake, because Inductor would give a real tensor that Dynamo has not seen symbolic sizes.
        """
        inputs = list(self._example_inputs)
        for plain, packed in self._packed_nodes.items():
            inputs[self._indices[plain]] = get_fake_value(packed)
            module.graph.erase_node(plain)
        module.recompile()
        return inputs


def substitute_packed_weights(
    inputs: Sequence[Any], weight_indices: list[int], zero_indices: set[int]
) -> list[Any] | None:
    """The inputs of the rewritten graph, or None if a zero point is no longer zero."""
    if not all(_is_all_zero(inputs[index]) for index in zero_indices):
        return None
    inputs = list(inputs)
    for index in weight_indices:
        inputs[index] = _get_packed_weight(inputs[index])
    return inputs
