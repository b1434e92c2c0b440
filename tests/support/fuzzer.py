"""Runs mutated calls of each operator. Each must give the reference's result, or the reference's error message."""

import contextlib
import functools
import random
import re
import signal
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.reference import ReferenceMode

from .calls import make_sample_calls
from .limits import limit_memory_growth
from .oracle import is_bitwise_equal
from .tensors import copy_with_layout

DTYPES = [
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64,
    torch.bool, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2,
]  # fmt: skip
NUMBERS = [0, 1, -1, 2, 3, 127, 128, 255, -129, 2**31, -(2**63), 0.5, -0.5, 1e-46, 1e39, float("nan"), float("inf")]
TIMEOUT_SECONDS = 60
LAYOUTS = ["transposed", "strided", "offset"]
# PyTorch's own errors, for an argument of the wrong type and for an in-place update of an expanded tensor.
PYTORCH_ERROR = re.compile(
    r"qlinear_xpu::\w+\(\) Expected a value of type '.+' for argument '\w+'"
    r"|unsupported operation: more than one element of the written-to tensor"
)
# The reference gives zeros for an index out of range, and receives None for a required zero point as an omitted one.
KERNEL_ONLY_ERROR = re.compile(r"indices\[\d+\] is |x_(scale|zero_point) is None; accepted: a tensor")
# The operators that quantize a float input, where a tie may round differently in the kernel and the reference.
QUANTIZING_OPERATORS = {"linear", "fused_linear", "weight_linear", "fused_weight_linear", "expert_linear"}
EXACT_OPERATORS = {
    "qlinear_prepack",
    "unpack",
    "pack_weight",
    "unpack_weight",
    "batch_permutation",
    "stochastic_round",
    "mx_quantize",
}
# The arguments whose values depend on the back end, and those that say how to read them.
PACKED_ARGUMENTS = {"packed", "qw", "format"}
FORMAT_CODE = re.compile(r"format (is )?\d+")
PACKED_SIZES = {"out_features", "in_features"}
STRINGS = ["", "none", "relu", "gelu", "tanh", "swish", "clip", "abs", "sum", "add", "layer", "rms", "é" * 99]


def mutate_tensor(tensor, choose):
    shape = list(tensor.shape)
    mutation = choose(["layout", "layout", "dtype", "size", "rank", "one", "none"])
    if mutation == "layout" and tensor.dtype != torch.float8_e8m0fnu:
        return copy_with_layout(tensor, choose([*LAYOUTS, "expanded"]))
    if mutation == "dtype":
        return (tensor.abs() if tensor.is_complex() else tensor).float().abs().clamp(0, 100).to(choose(DTYPES))
    if mutation == "size" and shape:
        axis = choose(range(len(shape)))
        return tensor.narrow(axis, 0, choose([0, min(1, shape[axis]), shape[axis] // 2]))
    if mutation == "rank":
        return choose([tensor[None], tensor[..., None], tensor.flatten()])
    return tensor.flatten()[:1].reshape(()) if mutation == "one" and tensor.numel() else None


def _mutate_value(value, choose):
    if isinstance(value, torch.Tensor):
        return mutate_tensor(value, choose)
    if isinstance(value, list) and value:
        return choose([value[1:], value * 2, [_mutate_value(value[0], choose), *value[1:]]])
    candidates = {str: STRINGS, bool: [True, False], torch.dtype: DTYPES, int: NUMBERS, float: NUMBERS}
    return choose(
        candidates.get(type(value), [*NUMBERS, torch.ones(1), torch.tensor(3), torch.int8, "relu", [0.5]]) + [None]
    )


def _change_layout(tensor, choose):
    """The same values, so a valid call stays valid."""
    if tensor.dtype == torch.float8_e8m0fnu:  # PyTorch cannot fill it with zeros
        return copy_with_layout(tensor.view(torch.uint8), choose(LAYOUTS)).view(tensor.dtype)
    return copy_with_layout(tensor, choose(LAYOUTS))


def _corrupt_packed(packed):
    return torch.randint(256, packed.shape, dtype=torch.uint8).view(packed.dtype)


def _assert_close(name, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == torch.float4_e2m1fn_x2:
        assert is_bitwise_equal(actual, expected)
    elif actual.numel():
        dtype = actual.dtype
        actual, expected = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (actual, expected))
        if name in EXACT_OPERATORS:
            tolerance = 0
        elif dtype.is_floating_point:
            fraction = max(0.02 if name in QUANTIZING_OPERATORS else 1e-4, torch.finfo(dtype).eps)
            tolerance = fraction * float(expected.abs().nan_to_num(0, 0).max()) + 1e-6
        else:
            tolerance = 1 + 1e-6 * float(expected.abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _run_operator(op, arguments):
    """The list of results, or the exception that rejected the call."""
    arguments = list(arguments.values())
    if op._opname == "reorder" or "binary" in op._overloadname:
        arguments = tree_map_only(torch.Tensor, _clone_with_layout, arguments)
    try:
        result = op(*arguments)
    except RuntimeError as error:
        return error
    if op._opname == "qlinear_prepack":
        return [qx.unpack(result)]
    if op._opname == "pack_weight":
        values, _, _, weight_format, in_features = arguments
        out_features = values.shape[-2]
        return torch.ops.qlinear_xpu.unpack_weight(result, weight_format, out_features, in_features, 0, out_features)
    return tree_leaves(arguments[1] if result is None else result)


def _clone_with_layout(tensor):
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _assert_names_an_argument(arguments, error):
    """The message is also one line, and not an internal assertion."""
    message = str(error)
    names = {name.removesuffix("_number") for name in arguments} | {"alpha", "beta"}
    assert "\n" not in message and not re.search(r"\.(h|cpp)\b", message), message
    assert names & set(re.findall(r"\w+", message)), message


def _check_call(op, arguments, reference_arguments, is_valid):
    """Returns whether the call succeeded. Without `reference_arguments`, results are not compared."""
    name, actual = op._opname, _run_operator(op, arguments)
    is_rejected = isinstance(actual, Exception)
    if is_rejected:
        assert not is_valid, f"a valid call was rejected: {actual}"
        if PYTORCH_ERROR.match(str(actual)):
            return False
        _assert_names_an_argument(arguments, actual)
        # The reference of _attention is PyTorch's operator, which has its own checks and messages.
        if KERNEL_ONLY_ERROR.match(str(actual)) or name == "_attention":
            return False
    if reference_arguments is None:
        return not is_rejected
    with ReferenceMode():
        expected = _run_operator(op, reference_arguments)
    if is_rejected or isinstance(expected, Exception):
        # PyTorch drops the text of an exception that passes from a dispatch mode through a composite C++ operator.
        # If a Python Autograd kernel lies between the two, the text becomes that of a SystemError.
        is_text_dropped = is_rejected and name == "qlinear_pointwise" and re.match("$|SystemError", str(expected))
        messages = {FORMAT_CODE.sub("format", str(outcome)) for outcome in (actual, expected)}
        assert is_text_dropped or len(messages) == 1, f"the kernel gave {actual}, and the reference {expected}"
    # Such a scale makes GELU's documented absolute error larger than the 8-bit range.
    elif not (name == "quantized_eltwise" and abs(arguments["scale"]) >= 2**31):
        for pair in zip(actual, expected, strict=True):
            _assert_close(name, *pair)
    return not is_rejected


@functools.cache
def _make_samples(backend, *shape):
    """{name: (operator, arguments by name)}, with the same values for each back end."""
    with torch.random.fork_rng([]), ReferenceMode() if backend == "reference" else contextlib.nullcontext():
        torch.manual_seed(0)
        calls = make_sample_calls(*shape, backend=backend)
    return {
        name: (
            op,
            {a.name: values[i] if i < len(values) else a.default_value for i, a in enumerate(op._schema.arguments)},
        )
        for name, (op, values) in calls.items()
    }


def fuzz_operator(name, call_count):
    """Returns how many calls succeeded. Every fourth call changes only layouts, and has to succeed."""
    choose, success_count = random.Random(name).choice, 0
    for call_index in range(call_count):
        shape = choose([1, 3, 9]), *choose([(1, 1), (32, 17), (70, 5), (96, 65)])
        op, sample = _make_samples("cpu", *shape)[name]
        is_valid, changes = call_index % 4 == 0, {}
        if is_valid:
            for key in sample:
                if key not in PACKED_ARGUMENTS:
                    changes[key] = tree_map_only(torch.Tensor, lambda t: _change_layout(t, choose), sample[key])
        else:
            for key in (choose(list(sample)) for _ in range(choose([1, 1, 2, 3]))):
                value = changes.get(key, sample[key])
                if key in PACKED_ARGUMENTS and value is sample[key] and choose([True, False]):
                    changes[key] = tree_map_only(torch.Tensor, _corrupt_packed, value)
                elif key.endswith("dtype"):  # PyTorch would read any int as a dtype
                    changes[key] = choose([*DTYPES, None])
                else:
                    changes[key] = _mutate_value(value, choose)
        is_comparable = is_valid or not changes.keys() & (PACKED_ARGUMENTS | PACKED_SIZES)
        reference_arguments = _make_samples("reference", *shape)[name][1] | changes if is_comparable else None
        signal.alarm(TIMEOUT_SECONDS)
        try:
            success_count += _check_call(op, sample | changes, reference_arguments, is_valid)
        except Exception as error:
            description = tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", sample | changes)
            error.add_note(f"call {call_index} of {name}, after changing {list(changes)}: {description}")
            raise
    signal.alarm(0)
    return success_count


if __name__ == "__main__":
    limit_memory_growth(3 << 30)
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        print(name, fuzz_operator(name, int(sys.argv[1])), flush=True)
