"""Format codes, pack_weight, unpack_weight and embedding."""

import hashlib

import pytest
import torch
from hypothesis import given, settings
from support import weight_oracle as oracle
from support.oracle import FLOATS, is_bitwise_equal
from support.tensors import copy_with_layout, layouts, seeded_draws
from support.weight_oracle import info, ops

each_encoding = pytest.mark.parametrize("encoding", oracle.ENCODINGS, ids=oracle.ENCODING_IDS)
few_examples = settings(max_examples=max(settings().max_examples // 6, 1))


def draw_shape(draw):
    return *draw([(), (1,), (3,)]), draw([1, 16, 17, 50]), draw([1, 31, 64, 97, 200, 384])


@each_encoding
@few_examples
@given(draw=seeded_draws())
def test_unpack_returns_the_packed_rows(backend, encoding, draw):
    shape = draw([draw_shape(draw)] * 4 + [(0, 64), (5, 0), (0, 5, 64)])
    weight = oracle.draw_weight(draw, shape, encoding)
    weight.scales = copy_with_layout(weight.scales, draw(layouts))
    weight.values = copy_with_layout(weight.values, draw(layouts))
    packed, *sizes = weight.pack(backend)
    assert packed.shape == (*shape[:-2], info.packed_weight_bytes(*sizes))
    first_row = draw(list(range(shape[-2] + 1)))
    row_count = draw(list(range(shape[-2] - first_row + 1)))
    packed = backend(copy_with_layout(packed.cpu(), draw(["contiguous", "offset", "strided"])))
    unpacked = ops.unpack_weight(packed, *sizes, first_row, row_count)
    for actual, original in zip(unpacked, (weight.values, weight.scales, weight.zero_points), strict=True):
        if original is None:
            assert actual.numel() == 0
        else:
            expected = original.narrow(len(shape) - 2, first_row, row_count)
            assert is_bitwise_equal(actual, torch.empty(expected.shape, dtype=expected.dtype).copy_(expected))


@each_encoding
@few_examples
@given(draw=seeded_draws())
def test_embedding_returns_rows_of_the_equivalent_weight(backend, encoding, draw):
    shape = draw_shape(draw)
    weight, flags, dtype = oracle.draw_weight(draw, shape, encoding), draw([0, 1, 2, 3]), draw(FLOATS)
    row_sums, factors = draw([None, torch.randn(shape[:-1])]), draw([None, torch.rand(shape[-1]) * 0.9 + 0.1])
    table = oracle.get_equivalent_weight(weight.dequantized, flags, row_sums, factors).flatten(0, -2)
    indices = torch.randint(len(table), draw([(), (0,), (5,), (3, 70)]), dtype=draw([torch.int32, torch.int64]))
    indices = copy_with_layout(indices, draw(layouts))
    actual = ops.embedding(backend(indices), *weight.pack(backend), flags, dtype, backend(row_sums), backend(factors))
    assert actual.dtype == dtype
    tolerance = 2e-6 * float(table.abs().max() + weight.dequantized.abs().max())
    torch.testing.assert_close(
        actual.cpu().double(), table[indices.long()], rtol=torch.finfo(dtype).eps, atol=tolerance
    )


@pytest.mark.parametrize("index", [-1, 10, 2**40])
def test_embedding_index_out_of_range(backend, index):
    arguments = backend(torch.tensor([3, index])), *oracle.make_weight((10, 64), "int8", 0, "none").pack(backend)
    if backend.device == "cpu":
        with pytest.raises(RuntimeError, match=f"indices holds {index}.*accepted: 0 to 9"):
            ops.embedding(*arguments, 0, torch.float32)
    else:
        assert ops.embedding(*arguments, 0, torch.float32).cpu().any(-1).tolist() == [True, False]


def test_format_codes_and_cpu_layouts_never_change():
    """Exported programs hold both."""
    digest = hashlib.sha256()
    for value_type, is_grouped, zero_point_type in oracle.ENCODINGS:
        arguments = "cpu", value_type, 32 * is_grouped, zero_point_type, FLOATS[2 * is_grouped]
        code = info.weight_format(*arguments)
        assert info.describe_weight_format(code) == (*arguments[:4], str(arguments[4]).removeprefix("torch."))
        empty = torch.zeros(info.packed_weight_bytes(code, 20, 70), dtype=torch.uint8)
        parts = ops.unpack_weight(empty, code, 20, 70, 0, 20)
        for part in parts:
            part_bytes = part.view(-1).view(torch.uint8)
            part_bytes.copy_(torch.arange(len(part_bytes)) % 113)
        digest.update(str([code, ops.pack_weight(*parts, code, 70).tolist()]).encode())
    assert digest.hexdigest()[:16] == "64be30bce7392eab"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gpu", "int8", 0, "none", torch.float32), "backend is 'gpu'; accepted: 'cpu'"),
        (("cpu", "int2", 0, "none", torch.float32), "value_type is 'int2'"),
        (("cpu", "int4", 48, "none", torch.float32), "group_size is 48; accepted: 0, 32, 64 and 128"),
        (("cpu", "int4", 0, "none", torch.float32), "accepted for value_type 'int4': groups"),
        (("cpu", "int8", 32, "offset", torch.float32), "zero_point_type is 'offset'"),
        (("cpu", "int8", 0, "none", torch.float16), "scale_dtype is float16"),
        (("cpu", "int8", 32, "none", torch.float64), "scale_dtype has dtype float64"),
    ],
)
def test_unsupported_formats_are_refused(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        info.weight_format(*arguments)


def test_invalid_weights_are_refused(backend):
    weight = oracle.make_weight((20, 96), "int4", 32, "integer")
    packed, code, *_ = weight.pack(backend)
    values, scales, zero_points = map(backend, (weight.values, weight.scales, weight.zero_points))
    other_code = info.weight_format("cpu" if backend.name == "xpu" else "xpu", "int4", 32, "integer", torch.float32)
    for message, op, *arguments in [
        (r"values has shape \[20, 48\]; accepted: \[20, 50\]", ops.pack_weight, values, scales, zero_points, code, 99),
        (r"scales has shape \[20, 2\]", ops.pack_weight, values, scales[:, :2], zero_points, code, 96),
        ("scales has dtype float16", ops.pack_weight, values, scales.half(), zero_points, code, 96),
        ("zero_points is None", ops.pack_weight, values, scales, None, code, 96),
        ("format is 7; accepted", ops.unpack_weight, packed, 7, 20, 96, 0, 1),
        ("packed was packed for", ops.unpack_weight, packed, other_code, 20, 96, 0, 1),
        ("packed has shape.*out_features 40", ops.unpack_weight, packed, code, 40, 96, 0, 1),
        ("in_features is 65537; accepted: 0 to 65536", ops.unpack_weight, packed, code, 20, 65537, 0, 1),
        ("out_features is -1", ops.unpack_weight, packed, code, -1, 96, 0, 0),
        ("first_row is 19 and row_count is 2", ops.unpack_weight, packed, code, 20, 96, 19, 2),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
