"""Operator arguments by name, so that only the schemas state their order and defaults."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import SymFloat, SymInt

from .._torch_compat.dispatch import OpOverload, get_schema

type Arguments = dict[str, Any]

_NUMBER_SUFFIX = "_number"


@functools.cache
def _get_defaults(op: OpOverload) -> tuple[Arguments, list[str]]:
    """Each argument's default value, and the names that accept a number as well as a tensor."""
    defaults = {argument.name: argument.default_value for argument in get_schema(op).arguments}
    return defaults, [name.removesuffix(_NUMBER_SUFFIX) for name in defaults if name.endswith(_NUMBER_SUFFIX)]


def bind_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every argument of a call. A scale or zero point has one name, whether it is a tensor or a number."""
    defaults, number_names = _get_defaults(op)
    arguments = defaults.copy()
    arguments.update(zip(defaults, args, strict=False), **kwargs)
    for name in number_names:
        if (number := arguments.pop(name + _NUMBER_SUFFIX)) is not None:
            arguments[name] = number
    return arguments


def make_positional_arguments(op: OpOverload, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """The inverse of `bind_arguments`. Trailing defaults are omitted, since each argument costs time."""
    defaults, number_names = _get_defaults(op)
    arguments = dict(arguments)
    for name in number_names:
        if isinstance(arguments.get(name), int | float | SymInt | SymFloat):
            arguments[name + _NUMBER_SUFFIX] = arguments.pop(name)
    values = [arguments.get(name, default) for name, default in defaults.items()]
    for parameter in reversed(get_schema(op).arguments):
        default = parameter.default_value
        if not parameter.has_default_value() or type(values[-1]) is not type(default) or values[-1] != default:
            break
        values.pop()
    return tuple(values)


def call_by_name(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Ignores the entries of `arguments` that `op` does not take."""
    return op(*make_positional_arguments(op, arguments))


def split_list_arguments(arguments: Arguments) -> list[Arguments]:
    """For a fused operator, the arguments of each layer: one element of each list, and all the others."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list)}
    return [arguments | dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def has_post_op(arguments: Arguments) -> bool:
    return arguments["post_op"] not in (None, "", "none")
