import torch
from hypothesis import given
from support.tensors import copy_with_layout, layouts, seeded_draws

LENGTHS = [1, 2, 5, 16, 17, 33, 64, 70, 150]


@given(seeded_draws())
def test_attention_matches_float64(kernel, draw):
    batch_size, head_count, group_size, query_count, key_count, head_size = map(
        draw, ([1, 2], [1, 3], [1, 2], LENGTHS, LENGTHS, [1, 7, 32, 70])
    )
    shapes = (
        (head_count * group_size, query_count, head_size),
        (head_count, key_count, head_size),
        (head_count, key_count, draw([head_size, 19])),
    )
    query, key, value = (copy_with_layout(torch.randn(batch_size, *shape), draw(layouts)) for shape in shapes)
    mask_shape = draw(
        [
            (batch_size, 1, 1, key_count),
            (query_count, key_count),
            (batch_size, head_count * group_size, query_count, key_count),
            (query_count, 1),
        ]
    )
    masked, mask_type = (
        torch.rand(mask_shape) < draw([0, 0.3, 0.99]),
        draw(["none", "causal", "bool", "triangle", "float"]),
    )
    if mask_type in ("causal", "triangle"):
        masked = torch.ones(query_count, key_count).triu(1).bool()
    bias = (torch.randn(masked.shape) * (mask_type == "float")).masked_fill(masked & (mask_type != "none"), -torch.inf)
    mask = (
        None
        if mask_type in ("none", "causal")
        else copy_with_layout(bias if mask_type == "float" else ~masked, draw(["contiguous", "strided"]))
    )
    scale = draw([None, 1.5])

    actual = torch.ops.qlinear_xpu._attention(query, key, value, mask, mask_type == "causal", scale)
    key, value = (t.double().repeat_interleave(group_size, 1) for t in (key, value))
    weights = (query.double() @ key.mT * (scale or head_size**-0.5) + bias).softmax(-1).nan_to_num()
    torch.testing.assert_close(actual, (weights @ value).transpose(1, 2).float(), rtol=0, atol=5e-5)


def test_nan_affects_only_its_query(kernel):
    query, key = torch.randn(2, 1, 1, 20, 8)
    query[0, 0, 3, 0] = torch.nan
    for query_count in (4, 20):
        actual = torch.ops.qlinear_xpu._attention(query[:, :, :query_count], key, key, None, False, None)
        assert actual.isnan().any(-1).flatten().tolist() == [row == 3 for row in range(query_count)]


def test_mask_broadcast_along_keys_is_not_materialized():
    query, mask = torch.randn(1, 1, 1024, 1), torch.rand(1, 1, 1024, 1) < 0.5
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        torch.ops.qlinear_xpu._attention(query, query, query, mask, False, None)
    assert max(event.cpu_memory_usage for event in profiler.events()) == query.nbytes
