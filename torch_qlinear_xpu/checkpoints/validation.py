"""Checks of the values that a checkpoint's files hold, and the errors that report them."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

import torch

_TYPE_NAMES = {dict: "a JSON object", list: "a JSON array", str: "a string", bool: "true or false"}


@contextlib.contextmanager
def prefixing_errors(prefix: str) -> Iterator[None]:
    """Starts each ValueError's message with `prefix`, once if blocks are nested."""
    try:
        yield
    except ValueError as error:
        raise ValueError(prefix + str(error).removeprefix(prefix)).with_traceback(error.__traceback__) from None


def naming_checkpoint(source: object) -> contextlib.AbstractContextManager[None]:
    return prefixing_errors(f"cannot load {source}: ")


def check_type(name: str, value: Any, expected: type, item_type: type | None = None) -> Any:
    """Returns `value`. `item_type` is that of a list's items or a dictionary's values."""
    if not isinstance(value, expected):
        raise ValueError(f"{name} is {reprlib.repr(value)}; accepted: {_TYPE_NAMES[expected]}")
    if item_type:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):  # type: ignore[arg-type]
            check_type(f"{name}[{key!r}]", item, item_type)
    return value


def parse_json_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    return check_type(name, value, dict)


def parse_float_dtype(name: str, value: Any) -> torch.dtype:
    dtype = vars(torch).get(str(value).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize == 1:
        raise ValueError(f"{name} is {value!r}; accepted: 'float32', 'bfloat16', 'float16', 'float64'")
    return dtype


def parse_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.PatternError as error:
        raise ValueError(f"{name} has the pattern {pattern!r}; accepted: a regular expression ({error})") from None
