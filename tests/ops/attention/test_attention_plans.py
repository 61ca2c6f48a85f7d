"""Which kernels attention launches, for which shapes."""

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend
from support.launched import empty, kernels
from support.targets import skip_unless_built_for

pytestmark = pytest.mark.fake_driver

HOPPER, SCHEDULE = "hopper_prefill_attention", "prefill_schedule"
DECODE, MERGE = "decode_attention", "decode_attention_merge"


def operands(tokens, batch, length, heads=8, kv_heads=1, head_dim=128, page_size=16, **cache):
    dtype, pages = cache.get("dtype", torch.bfloat16), cache.get("pages", 4)
    keys = empty(pages, page_size, kv_heads, head_dim, dtype=dtype)
    table = empty(batch, -(-length // page_size), dtype=torch.int32)
    query = empty(tokens, heads, head_dim, dtype=dtype)
    return query, keys, keys, table, empty(batch, dtype=torch.int32)


def prefill(tokens=900, batch=1, length=900, scale=None, window=None, **shape):
    given = operands(tokens, batch, length, **shape)
    starts = empty(batch + 1, dtype=torch.int32)
    sp.paged_prefill_attention(*given, starts, scale, out=given[0], window=window)


def decode(batch, length, **shape):
    given = operands(batch, batch, length, **shape)
    sp.paged_decode_attention(*given, out=given[0])


def test_hopper_takes_every_page_size_and_heads_of_up_to_256(driver):
    for head_dim, page_size in ((40, 256), (64, 1), (96, 7), (128, 48), (136, 8), (256, 16)):
        prefill(head_dim=head_dim, page_size=page_size, heads=65)
        assert kernels(driver) == [HOPPER]


def test_calls_that_do_not_fit_get_the_portable_kernel(driver):
    for change in (
        {"head_dim": 12},
        {"scale": 0.0},
        {"dtype": torch.float32},
        {"pages": 0},
    ):
        prefill(**change)
        assert kernels(driver) == ["prefill_attention"]


def test_other_gpus_get_the_portable_kernel(driver):
    skip_unless_built_for(80)
    driver.capabilities = [80]
    prefill()
    assert kernels(driver) == ["prefill_attention"]


def test_prefill_launches_only_what_the_table_leaves_room_for(driver):
    prefill(2048, 4, 512, heads=32, kv_heads=8)
    assert kernels(driver) == [HOPPER]
    prefill(1800, 4, 1024, heads=32, kv_heads=8)
    assert kernels(driver) == [HOPPER]
    prefill(4096, 4, 2048, heads=32, kv_heads=8)
    assert kernels(driver) == [SCHEDULE, HOPPER]
    prefill(3000, 300, 16)
    assert kernels(driver) == [SCHEDULE, HOPPER]
    prefill(16, 1, 16_384)
    assert kernels(driver) == [SCHEDULE, HOPPER, MERGE]


@pytest.mark.parametrize(
    ("tokens", "batch", "window", "head_dim", "expected"),
    [
        (1000, 10, 512, 128, [HOPPER]),
        (1000, 10, 512, 256, [HOPPER]),
        (4000, 30, 128, 128, [HOPPER]),
        (4000, 2, 512, 128, [HOPPER]),
        (4000, 30, 512, 128, [SCHEDULE, HOPPER]),
        (100, 20, 512, 128, [DECODE]),
    ],
)
def test_windows_are_sorted_only_if_many_long_ones_take_several_rounds(
    driver, tokens, batch, window, head_dim, expected
):
    prefill(tokens, batch, 16_384, window=window, head_dim=head_dim)
    assert kernels(driver) == expected


def test_a_prefill_of_few_tokens_decodes_each_of_them(driver):
    prefill(8, 1, 8)
    assert kernels(driver) == [DECODE]
    for tokens, batch in ((20, 20), (3, 1)):
        prefill(tokens, batch, 16_384)
        assert kernels(driver) == [DECODE, MERGE]


def test_large_heads_leave_fewer_tokens_to_the_decoding_kernel(driver):
    for head_dim, expected in ((128, DECODE), (256, HOPPER)):
        prefill(600, 40, 16, head_dim=head_dim)
        assert kernels(driver) == [expected]


def test_decoding_does_not_split_middling_sequences_that_fill_half_the_gpu(driver):
    for length, expected in ((1024, [DECODE]), (8192, [DECODE, MERGE])):
        decode(60, length)
        assert kernels(driver) == expected


def test_decoding_merges_only_if_a_sequence_may_be_long(driver):
    for batch in (1, 48, 500):
        decode(batch, 64, heads=28, kv_heads=4)
        assert kernels(driver) == [DECODE]
        decode(batch, 30_000, heads=28, kv_heads=4)
        assert kernels(driver) == [DECODE, MERGE]


def test_decoding_fills_the_gpu_once_if_the_batch_does_not(driver):
    grids = set()
    for batch, heads in ((48, 28), (64, 64), (10, 4), (67, 16)):
        decode(batch, 3000, heads=heads, kv_heads=4)
        grids.add(tuple(driver.launches[-2].grid))
    assert len(grids) == 1


def test_a_decode_step_that_fills_the_gpu_has_no_merge(driver):
    for batch, expected in ((1, [DECODE, MERGE]), (64, [DECODE])):
        out, *paged = operands(batch, batch, 4096, heads=32, kv_heads=8)
        qkv, angles = empty(batch, 48, 128), empty(9, 128, dtype=torch.float32)
        rope_and_attend(qkv, angles, *paged, None, None, 0.0, 0.1, out)
        assert kernels(driver) == expected
