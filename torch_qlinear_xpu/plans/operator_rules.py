"""The instructions that each supported ATen operator becomes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .instructions import RowOperation, ScalarFunction, UnsupportedError
from .shadow_values import InstructionEmitter, Shadow

# Takes the emitter and the operator's arguments by name, with shadows in place of tensors.
type Rule = Callable[[InstructionEmitter, dict[str, Any]], Shadow | list[Shadow]]

# These limits admit routers. Each summed row takes an instruction, and ranking takes quadratic time.
_MAX_SUMMED_ROWS, _MAX_RANKED_VALUES = 32, 512

_FUNCTIONS: dict[str, Callable[[dict[str, Any]], ScalarFunction]] = {
    "neg": lambda _: ("linear", -1, 0),
    "relu": lambda _: ("relu", 0, 0),
    "silu": lambda _: ("swish", 1, 0),
    "sigmoid": lambda _: ("logistic", 0, 0),
    "tanh": lambda _: ("tanh", 0, 0),
    "exp": lambda _: ("exp", 0, 0),
    "sqrt": lambda _: ("sqrt", 0, 0),
    "rsqrt": lambda _: ("pow", 1, -0.5),
    "reciprocal": lambda _: ("pow", 1, -1),
    "gelu": lambda a: ("gelu_tanh" if a["approximate"] == "tanh" else "gelu_erf", 0, 0),
    "leaky_relu": lambda a: ("relu", a["negative_slope"], 0),
    "pow": lambda a: ("pow", 1, a["exponent"]),
    "rsub": lambda a: ("linear", -a["alpha"], a["other"]),
    "clamp": lambda a: (
        "clip",
        -math.inf if a["min"] is None else a["min"],
        math.inf if a["max"] is None else a["max"],
    ),
}
# name: (the operation on two tensors, (alpha, beta) of the linear function that a number makes of it)
_BINARY_OPERATIONS: dict[str, tuple[RowOperation, Callable[[float], tuple[float, float]]]] = {
    "add": (RowOperation.ADD, lambda number: (1, number)),
    "sub": (RowOperation.SUBTRACT, lambda number: (1, -number)),
    "mul": (RowOperation.MULTIPLY, lambda number: (number, 0)),
    "div": (RowOperation.DIVIDE, lambda number: (1 / number, 0)),
}


def _emit_function(emitter: InstructionEmitter, function: ScalarFunction, x: Any) -> Shadow:
    name, *parameters = function
    if not isinstance(x, np.ndarray) or not all(isinstance(value, int | float) for value in parameters):
        raise UnsupportedError(f"it passes a tensor as a parameter of {name}")
    return emitter.emit_function((name, float(function[1]), float(function[2])), x)


def _emit_binary(name: str, emitter: InstructionEmitter, arguments: dict[str, Any]) -> Shadow:
    (operation, get_coefficients), left, right = _BINARY_OPERATIONS[name], arguments["self"], arguments["other"]
    if arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode") or not isinstance(left, np.ndarray):
        raise UnsupportedError(f"it calls {name} with alpha, rounding_mode or a number first")
    if isinstance(right, np.ndarray):
        return emitter.emit_binary(operation, left, right)
    return _emit_function(emitter, ("linear", *get_coefficients(right)), left)


def _emit_mean(emitter: InstructionEmitter, arguments: dict[str, Any]) -> Shadow:
    x = arguments["self"]
    if arguments.get("dim") not in ([-1], [x.ndim - 1]):
        raise UnsupportedError("it takes a mean over a dimension other than the last")
    mean = emitter.emit_mean(x)
    return mean if arguments["keepdim"] else mean[..., 0]


def _emit_sum(emitter: InstructionEmitter, arguments: dict[str, Any]) -> Shadow:
    x, dims = arguments["self"], arguments.get("dim") or []
    if len(dims) != 1 or (dims[0] % x.ndim != x.ndim - 1 and x.shape[dims[0]] > _MAX_SUMMED_ROWS):
        raise UnsupportedError(f"it sums over several dimensions, or over more than {_MAX_SUMMED_ROWS} rows")
    total = emitter.emit_sum(x, dims[0])
    return total if arguments["keepdim"] else total.squeeze(dims[0])


def _emit_top_k(emitter: InstructionEmitter, arguments: dict[str, Any]) -> list[Shadow]:
    """[values, indices]"""
    x, count = arguments["self"], arguments["k"]
    if arguments["dim"] % x.ndim != x.ndim - 1 or x.shape[-1] > _MAX_RANKED_VALUES or not arguments["largest"]:
        raise UnsupportedError(f"it ranks something other than a last dimension of at most {_MAX_RANKED_VALUES} values")
    return np.split(emitter.emit_row_operation(RowOperation.TOP_K, x, 2 * count), 2, -1)


def _emit_softmax(emitter: InstructionEmitter, arguments: dict[str, Any]) -> Shadow:
    maximum, _ = _emit_top_k(emitter, arguments | {"k": 1, "largest": True})
    weights = emitter.emit_function(
        ("exp", 0, 0), emitter.emit_binary(RowOperation.SUBTRACT, arguments["self"], maximum)
    )
    return emitter.emit_binary(RowOperation.DIVIDE, weights, emitter.emit_sum(weights, -1))


def _emit_norm(emitter: InstructionEmitter, arguments: dict[str, Any], is_centered: bool) -> Shadow:
    if len(arguments["normalized_shape"]) != 1 or arguments["eps"] is None:
        raise UnsupportedError("it normalizes over several dimensions, or without an epsilon")
    y = emitter.emit_normalization(arguments["input"], arguments["eps"], is_centered)
    for name, operation in (("weight", RowOperation.MULTIPLY), ("bias", RowOperation.ADD)):
        if arguments.get(name) is not None:
            y = emitter.emit_binary(operation, y, arguments[name])
    return y


RULES: dict[str, Rule] = {
    **{name: lambda e, a, get=get: _emit_function(e, get(a), a["self"]) for name, get in _FUNCTIONS.items()},
    **{name: lambda e, a, name=name: _emit_binary(name, e, a) for name in _BINARY_OPERATIONS},
    "copy": lambda _, arguments: arguments["src"],
    "mean": _emit_mean,
    "sum": _emit_sum,
    "topk": _emit_top_k,
    "_softmax": _emit_softmax,
    "native_layer_norm": lambda emitter, arguments: _emit_norm(emitter, arguments, True),
    "_fused_rms_norm": lambda emitter, arguments: _emit_norm(emitter, arguments, False),
}
# These only move elements, so they are applied to the shadows themselves. So are all views.
DATA_MOVEMENTS = {"cat", "stack", "repeat", "flip", "roll", "_unsafe_view"}
# Plans compute in float32 throughout, so a cast between float types is a copy.
COPIES = {"clone", "_to_copy"}
