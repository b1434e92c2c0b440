"""Records the operators of a running block as instructions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch_compat.dispatch import TorchDispatchMode, get_operator_name, get_schema, tree_leaves, tree_map
from ..nn.linear import QLinear
from ..nn.parameter import QuantizedParameter
from ..ops.arguments import bind_arguments
from ..ops.limits import FLOAT_DTYPES
from .cross_attention import ProjectionTracker
from .expert_recording import ExpertRecorder
from .instructions import (
    Linear,
    LinearLayer,
    ModuleCall,
    RowInstruction,
    RowOperation,
    TokenLayout,
    UnsupportedError,
)
from .operator_rules import COPIES, DATA_MOVEMENTS, RULES
from .shadow_values import InstructionEmitter, Shadow, get_row_tokens, get_tokens


class Recorder(TorchDispatchMode):
    """Each traced tensor has a shadow with the same strides, so views and in-place operators alias alike."""

    def __init__(self, module: nn.Module, batch_shape: tuple[int, int]) -> None:
        super().__init__()
        self.batch_shape = batch_shape
        self.emitter = InstructionEmitter(math.prod(batch_shape))
        self._weights = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # the tensor is held so that its id stays unique
        self._read_only_addresses: set[int] = set()
        self.experts = ExpertRecorder(module)
        self.projections = ProjectionTracker()
        self.zero_tensors: dict[int, Tensor] = {}  # by id; they have no shadows, but may be an attention bias

    def is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._shadows

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in FLOAT_DTYPES

    def set_shadow(self, tensor: Tensor, shadow: Shadow, is_index: bool = False) -> None:
        if tensor.dtype not in FLOAT_DTYPES and not is_index:
            raise UnsupportedError(f"it computes a {tensor.dtype} tensor")
        strided = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.int64, device="cpu")
        self._shadows[id(tensor)] = tensor, strided.copy_(torch.from_numpy(np.array(shadow)))

    def _get_shadow_tensor(self, tensor: Tensor) -> Tensor:
        if not self.is_traced(tensor):
            if not self.is_weight(tensor):
                raise UnsupportedError("it computes with a tensor that is neither per-token nor a float weight")
            self.add_input(tensor, tensor, np.zeros(tensor.shape, np.int64))
        return self._shadows[id(tensor)][1]

    def get_shadow(self, tensor: Tensor) -> Shadow:
        return self._get_shadow_tensor(tensor).numpy().copy()

    def make_tokens(self, shape: tuple[int, ...]) -> np.ndarray:
        """Of a tensor whose leading dimensions are the batch and the tokens."""
        return (
            np.arange(1, self.emitter.token_count + 1)
            .repeat(math.prod(shape) // self.emitter.token_count)
            .reshape(shape)
        )

    def add_input(self, tensor: Tensor, operand: Tensor | int, tokens: np.ndarray) -> None:
        shadow, columns = self.emitter.allocate(tokens)
        self.emitter.instructions.append(RowInstruction([], [columns], RowOperation.LOAD, operand=operand))
        self.set_shadow(tensor, shadow)
        self._read_only_addresses.add(tensor.untyped_storage().data_ptr())

    def get_layout(self, tensor: Tensor) -> TokenLayout | None:
        """None unless the tensor's leading dimensions have the sizes of the batch and the tokens."""
        is_flat = tensor.shape[:2] != self.batch_shape
        if tensor.dtype not in FLOAT_DTYPES or (is_flat and tensor.shape[:1] != (self.emitter.token_count,)):
            return None
        return TokenLayout(is_flat, tuple(tensor.shape[1 if is_flat else 2 :]), tensor.dtype)

    def is_token_major(self, tensor: Tensor) -> bool:
        has_layout = self.is_traced(tensor) and self.get_layout(tensor) is not None
        return has_layout and np.array_equal(get_tokens(self.get_shadow(tensor)), self.make_tokens(tensor.shape))

    def get_input_shadow(self, weight: Tensor, x: Tensor) -> Shadow:
        if type(weight) is not QuantizedParameter or weight.input_scale is not None:
            raise UnsupportedError("it has a layer with a static input scale")
        shadow, permutation = self.get_shadow(x), weight.input_permutation
        return shadow if permutation is None else shadow[..., permutation.cpu().numpy()]

    def record_linear(self, layer: QLinear, x: Tensor) -> Tensor:
        if id(x) in self.projections.encoder_output_slots:
            return self.projections.project(layer, x)
        weight, shadow = layer.weight, self.get_input_shadow(layer.weight, x)
        source = self.emitter.make_contiguous(shadow)
        if len(source) != layer.in_features or x.shape[-1] != layer.in_features:
            raise UnsupportedError("it applies a linear layer to several rows per token")
        result, target = self.emitter.allocate(get_row_tokens(shadow).repeat(layer.out_features, -1))
        self.emitter.instructions.append(Linear([source], [target], [LinearLayer(weight.quantized, layer.bias)]))
        self.set_shadow(y := x.new_zeros(result.shape), result)
        return y

    def record_module_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = [self.emitter.make_contiguous(self.get_shadow(x)) for x in inputs]
        arguments = tree_map(lambda leaf: self.get_layout(leaf) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
        call = ModuleCall(sources, [], module, arguments, [])
        result = module(*args, **kwargs)
        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, Tensor) and self.get_layout(leaf) is not None:
                shadow, target = self.emitter.allocate(self.make_tokens(leaf.shape))
                self.set_shadow(leaf, shadow)
                call.targets.append(target)
                call.output_indices.append(index)
        self.emitter.instructions.append(call)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, get_operator_name(op)
        if args and self.projections.is_projection(args[0]):
            return self.projections.move_data(op, args, kwargs)
        if name == "zeros" or (name == "detach" and id(args[0]) in self.zero_tensors):
            zeros = op(*args, **kwargs)
            self.zero_tensors[id(zeros)] = zeros
            return zeros
        if name == "t" and self.is_weight(args[0]):
            return self.experts.transpose_router_weight(args[0])
        if name in ("mm", "addmm"):
            return self.experts.record_router(self, op, args, kwargs)
        if op.is_view or name in DATA_MOVEMENTS:
            return self._move_data(op, args, kwargs)
        is_in_place = get_schema(op).is_mutable
        rule = RULES.get(name.removesuffix("_"))
        if op.namespace != "aten" or "out" in kwargs or not (rule or name in COPIES):
            raise UnsupportedError(f"it calls {op.namespace}.{name}")
        if is_in_place and args[0].untyped_storage().data_ptr() in self._read_only_addresses:
            raise UnsupportedError("it writes to one of its arguments or weights")
        arguments = {
            key: self.get_shadow(value) if isinstance(value, Tensor) else value
            for key, value in bind_arguments(op, args, kwargs).items()
        }
        shadow = rule(self.emitter, arguments) if rule else arguments["self"]
        result = op(*args, **kwargs)
        if is_in_place:
            self._get_shadow_tensor(args[0]).copy_(torch.from_numpy(shadow))
        elif isinstance(shadow, list):
            self.set_shadow(result[0], shadow[0])
            self.set_shadow(result[1], shadow[1], is_index=True)
        else:
            self.set_shadow(result[0] if isinstance(result, tuple) else result, shadow)
        return result

    def _move_data(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(leaf, torch.dtype) for leaf in tree_leaves((args, kwargs))):
            raise UnsupportedError("it reinterprets a tensor's bytes")
        shadow_args = tree_map(lambda leaf: self._get_shadow_tensor(leaf) if isinstance(leaf, Tensor) else leaf, args)
        result, shadows = op(*args, **kwargs), op(*shadow_args, **kwargs)
        for tensor, shadow in zip(tree_leaves(result), tree_leaves(shadows), strict=True):
            if op.is_view:
                self._shadows[id(tensor)] = tensor, shadow
            else:
                self.set_shadow(tensor, shadow.numpy())
        return result
