import pytest
import torch
from support.calls import make_sample_calls
from support.oracle import is_bitwise_equal
from torch.utils._pytree import tree_leaves, tree_map_only

ops = torch.ops.qlinear_xpu
CALLS = make_sample_calls()
X, PACKED, SCALE = CALLS["linear"][1][:3]
# These are defined in Python, and have no C++ checks for the fuzzer to exercise.
CALLS |= {
    "_forbid_derivative": (ops._forbid_derivative.default, (X, [SCALE])),
    "_rotate": (ops._rotate.default, (X, True)),
    "_float_linear": (ops._float_linear.default, (X, False, PACKED, SCALE, None, None, 3, True)),
}


def test_every_operator_has_a_sample_call():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("qlinear_xpu::")}
    assert names - {"_refuse_gradient", "_float_weight_linear"} == CALLS.keys()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck reads it on its own copies of the inputs
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    op, arguments = CALLS[name]
    if name in ("eltwise", "linear", "weight_linear"):
        arguments = (arguments[0].clone().requires_grad_(), *arguments[1:])
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if name != "mx_dequantize":  # the schema check calls allclose on each input, which fp8 lacks
        checks.append("test_schema")
    assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_every_operator_compiles_into_one_graph():
    def run(all_arguments):
        return [op(*arguments) for (op, _), arguments in zip(CALLS.values(), all_arguments, strict=True)], all_arguments

    inputs = [arguments for _, arguments in CALLS.values()]
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    actual, expected = (tree_leaves(f(tree_map_only(torch.Tensor, torch.clone, inputs))) for f in (compiled, run))
    assert all(is_bitwise_equal(a, b) for a, b in zip(actual, expected, strict=True) if isinstance(a, torch.Tensor))
