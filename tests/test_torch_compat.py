"""The behavior that this package relies on in each private torch API."""

import ast
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import torch_qlinear_xpu
from torch_qlinear_xpu._torch_compat import autograd, compiler, dispatch, modules, tensor_subclass

aten = torch.ops.aten


def test_private_modules_are_imported_only_by_the_compatibility_package():
    package = Path(torch_qlinear_xpu.__file__).parent
    imports = [
        (path.name, node.module)
        for path in package.rglob("*.py")
        if "_torch_compat" not in path.parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch.")
    ]
    assert imports and not [entry for entry in imports if "._" in entry[1]]


def test_operator_objects():
    assert isinstance(aten.add, dispatch.OpOverloadPacket) and isinstance(aten.add.Tensor, dispatch.OpOverload)
    assert dispatch.get_operator_name(aten.add_.Tensor) == "add_"
    assert [argument.is_write for argument in dispatch.get_schema(aten.add_.Tensor).arguments] == [True, False, False]
    assert dispatch.is_composite(aten.layer_norm.default) and not dispatch.is_composite(aten.mm.default)


def test_version_counter():
    tensor = torch.zeros(1)
    reorder = torch.ops.qlinear_xpu.reorder  # registered with increment_version_on_call
    reorder.default(torch.ones(1), tensor.view(1))
    reorder(torch.ones(1), out=tensor)
    assert dispatch.get_version(tensor) == 2


def test_pytrees():
    assert dispatch.tree_leaves(dispatch.tree_map(max, {"a": [1, 5]}, {"a": [3, 2]})) == [3, 5]


def test_dispatch_modes_can_be_disabled():
    calls = []

    class RecordingMode(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op)
            return op(*args, **kwargs)

    with RecordingMode():
        torch.ones(1)
        with dispatch.disable_dispatch_modes():
            torch.zeros(1)
    assert calls == [aten.ones.default]


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation functions")
def test_quantized_tensor_constructors():
    values = torch.tensor([3, 5], dtype=torch.int8)
    assert dispatch.make_per_tensor_quantized_tensor(values, 0.5, 1).dequantize().tolist() == [1, 2]
    per_channel = dispatch.make_per_channel_quantized_tensor(values, torch.tensor([1.0, 2.0]), torch.tensor([0, 1]), 0)
    assert per_channel.dequantize().tolist() == [3, 8]


@pytest.fixture(scope="module")
def doubling_operator():
    """An operator whose Autograd kernel counts its calls, and gives the derivative 3."""
    library, kernel_calls = torch.library.Library("test_torch_compat", "DEF"), []
    library.define("double(Tensor x, int unused=0, Tensor? y=None) -> Tensor")
    library.impl("double", lambda x, *_: 2 * x, "CPU")
    op = torch.ops.test_torch_compat.double

    class Triple(autograd.SingleLevelFunction):
        forward = staticmethod(lambda ctx, results, x: results[0])
        backward = staticmethod(lambda ctx, gradient: (None, 3 * gradient))

        @staticmethod
        def jvp(ctx, _, tangent):
            with autograd.enable_forward_mode():
                return 3 * tangent

    def run_kernel(keys, *args):
        kernel_calls.append(args)
        return autograd.apply_at_current_level(
            Triple, [autograd.redispatch_below_autograd(op.default, keys, args)], args[0]
        )

    library.impl("double", run_kernel, "Autograd", with_keyset=True)
    autograd.skip_autograd_by_default(library, op.default)
    autograd.enable_kernels_on_demand(op)
    yield op, kernel_calls
    library._destroy()


@pytest.mark.parametrize("through_packet", [False, True])
def test_autograd_kernel_runs_only_on_demand(monkeypatch, doubling_operator, through_packet):
    monkeypatch.setattr(autograd, "_has_traced_dual_level", False)
    packet, kernel_calls = doubling_operator
    op, x, leaf = packet if through_packet else packet.default, torch.tensor(1.0), torch.tensor(1.0, requires_grad=True)
    kernel_calls.clear()
    with torch.no_grad():
        assert op(leaf) == 2
    assert op(x) == 2 and not kernel_calls
    op(x, 1, leaf), op(x, y=leaf), op(x=leaf)
    assert len(kernel_calls) == 3
    assert torch.autograd.grad(op(leaf), leaf)[0] == torch.func.grad(op)(x) == torch.func.jvp(op, (x,), (x,))[1] == 3
    assert torch.func.grad(torch.func.grad(lambda x: op(x) ** 2))(x) == 18
    assert torch.func.jacfwd(torch.func.jacfwd(lambda x: op(x**2)))(x) == 6


def test_dynamo_skips_the_entry_point(doubling_operator):
    graphs, (op, _) = [], doubling_operator
    call = torch.compiler.disable(lambda x: op(x), recursive=False)
    assert (
        torch.compile(lambda x: call(x), backend=lambda module, _: graphs.append(module) or module)(torch.ones(())) == 2
    )
    assert not graphs


def test_saved_tensor_hooks_are_suspended_and_restored():
    saved, leaf = [], torch.ones(1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: leaf):
        with autograd.suspend_saved_tensor_hooks():
            torch.func.vjp(torch.sin, leaf)
        assert not saved
        leaf.sin()
    assert len(saved) == 1


def test_derivative_queries():
    x, leaf = torch.ones(1), torch.ones(1, requires_grad=True)
    assert autograd.is_derivative_required(leaf) and autograd.may_need_derivative([x, leaf])
    with torch.no_grad():
        assert not autograd.is_derivative_required(leaf) and not autograd.may_need_derivative([leaf])
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x)
            assert autograd.is_derivative_required(dual) and autograd.may_need_derivative([dual])
            assert not autograd.is_derivative_required(x)


def test_lazy_clone_detects_writes():
    tensor = torch.ones(100)
    clone = compiler.try_lazy_clone(tensor)
    tensor.sum()
    assert clone.const_data_ptr() == tensor.const_data_ptr()
    tensor.data.neg_()
    assert clone.const_data_ptr() != tensor.const_data_ptr() and clone[0] == 1
    tensor.numpy()
    assert compiler.try_lazy_clone(tensor) is None and compiler.try_lazy_clone(torch.ones(1).share_memory_()) is None


def test_symbolic_values_in_a_dynamo_graph():
    def inspect_graph(module, inputs):
        x = next(node for node in module.graph.nodes if isinstance(node.meta.get("example_value"), dispatch.FakeTensor))
        value = x.meta["example_value"]
        size, guards = value.shape[0], value.fake_mode.shape_env.guards
        assert compiler.detect_fake_mode([value]) and compiler.is_contiguous_or_false(value)
        assert compiler.statically_known_true(compiler.sym_eq(value.shape, (size,)))
        assert compiler.get_hint(size) == 5 and not compiler.statically_known_true(size == 5) and not guards
        assert compiler.guard_or_false(size < 9) and compiler.guard_scalar(size) == 5 and len(guards) == 2
        with module.graph.inserting_after(x):
            copy = module.graph.placeholder("copy")
        compiler.copy_dynamo_source(x, copy)
        module.graph.erase_node(copy)
        assert compiler.is_erased(copy) and not compiler.is_erased(x)
        return module.forward

    assert torch.compile(torch.neg, backend=inspect_graph, dynamic=True, fullgraph=True)(torch.ones(5)).sum() == -5


class Wrapper(torch.Tensor):
    flatten_count = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        wrapper.inner = inner
        return wrapper

    def __tensor_flatten__(self):
        Wrapper.flatten_count += 1
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapper(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return Wrapper(op(args[0].inner, *args[1:], **(kwargs or {})))


def test_flattening_guards_are_removed_only_where_unneeded():
    def remove_guards(module, inputs):
        compiler.remove_flattening_guards(module, "inner")
        return module.forward

    tensor = Wrapper(torch.ones(2))
    for function, expected_count in [(lambda t: -t.inner, 0), (lambda t: (-t.inner, -t), 2)]:
        compiled = torch.compile(function, backend=remove_guards, fullgraph=True)
        compiled(tensor)
        Wrapper.flatten_count = 0
        compiled(tensor)
        assert Wrapper.flatten_count == expected_count


def test_module_hooks():
    layer, calls = torch.nn.Sequential(torch.nn.ReLU()), []
    hooks = [lambda *_: calls.append("after"), lambda *_: calls.append("before")]
    layer.register_forward_hook(hooks[0]), layer.register_forward_pre_hook(hooks[1])
    assert list(modules.iterate_forward_hooks(layer)) == hooks
    assert modules.copy_without_hooks(layer, {"0": torch.nn.Identity()})(-torch.ones(())) == -1 and not calls
    assert layer(-torch.ones(())) == 0 and calls == ["before", "after"]
    with torch.nn.modules.module.register_module_forward_pre_hook(hooks[1]):
        assert any(modules.GLOBAL_HOOK_DICTIONARIES)
    assert not any(modules.GLOBAL_HOOK_DICTIONARIES)


def test_operator_interception_is_detected():
    for context in (torch.autocast("cpu"), compiler.FakeTensorMode(), forward_ad.dual_level()):
        with context:
            assert modules.is_operator_interception_active()
    assert torch.vmap(lambda x: x * modules.is_operator_interception_active())(torch.ones(1)) == 1
    assert not modules.is_operator_interception_active()


def test_wrapper_subclass_helpers():
    with torch.inference_mode():
        wrapper = tensor_subclass.make_wrapper(Wrapper, (2, 3), torch.float16, torch.device("cpu"))
    assert not wrapper.is_inference() and not isinstance(wrapper, torch.nn.Parameter)
    tensor_subclass.mark_as_parameter(wrapper)
    source = tensor_subclass.make_wrapper(Wrapper, (5,), torch.float32, torch.device("cpu"))
    assert tensor_subclass.try_set_metadata(wrapper, source) and isinstance(wrapper, torch.nn.Parameter)
    assert (wrapper.shape, wrapper.dtype) == ((5,), torch.float32)
    assert tensor_subclass.get_written_arguments(aten.add.out, (1, 2), {"out": 3}) == [3]


def test_make_fx_traces_fake_tensors():
    x = compiler.FakeTensorMode().from_tensor(torch.ones(2), static_shapes=True)
    assert compiler.make_fx(torch.neg)(x).graph.find_nodes(op="call_function", target=aten.neg.default)


def test_inductor_validates_options_and_compiles():
    def compile_graph(options):
        def run_backend(module, inputs):
            return compiler.compile_with_inductor(module, inputs, mode=None, options=options, name=None)

        return torch.compile(lambda x: x.view(2, 2), backend=run_backend, fullgraph=True)(torch.ones(4))

    assert compile_graph({"size-asserts": False}).shape == (2, 2)
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        compile_graph({"unknown": True})
