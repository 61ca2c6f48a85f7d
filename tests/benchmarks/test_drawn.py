"""The benchmark of drawn shapes, as far as it goes on a CPU: its shapes, checks and report."""

from xml.etree import ElementTree

import pytest
import torch

from benchmarks.drawn.__main__ import OPS, shapes_of
from benchmarks.drawn.contest import OURS, checked
from benchmarks.drawn.experts import TWO_PRODUCTS, Experts
from benchmarks.drawn.models import MOST_TOKENS, Model
from benchmarks.drawn.packed_products import PackedProduct
from benchmarks.drawn.paged_attention import Attention
from benchmarks.drawn.products import Product
from benchmarks.drawn.report import Row, chart, summary

TINY = Model("tiny", 64, 32, 4, 2, 16, experts=8, top_k=2)
#: Each with a peer that runs on a CPU, if there is one.
SHAPES = {
    "ragged": (Attention(TINY, 4, (3, 1, 9), (3, 20, 11), False), OURS),
    "whole prompts": (Attention(TINY, 1, (5, 5), (5, 5), False), "SDPA"),
    "decoding": (Attention(TINY, 16, (1, 1), (19, 19), True), "SDPA"),
    "a window": (Attention(TINY, 4, (3, 300), (3, 320), False, 7), OURS),
    "a window and sinks": (Attention(TINY, 16, (1, 1), (19, 40), True, 7, True), OURS),
    "bf16": (Product("tiny", 3, 48, 64, False), "cuBLAS"),
    "FP8": (Product("tiny", 3, 48, 64, True), OURS),
    "4 bits": (PackedProduct("tiny", 3, 48, 80), OURS),
    "experts": (Experts(TINY, 5), TWO_PRODUCTS),
}


@pytest.mark.parametrize("op", OPS)
def test_a_seed_decides_the_shapes(op):
    shapes = shapes_of(op, 1, 60)
    assert shapes == shapes_of(op, 1, 80)[:60] and len(set(shapes)) >= 55
    assert len(set(shapes) & set(shapes_of(op, 2, 60))) < 10


@pytest.mark.parametrize("op", ["paged_prefill_attention", "paged_decode_attention"])
def test_attention_is_drawn_over_the_whole_range(op):
    shapes = shapes_of(op, 0, 500)
    for shape in shapes:
        assert shape.model.heads % shape.model.kv_heads == 0 and sum(shape.new) <= MOST_TOKENS
        assert all(0 < new <= n for new, n in zip(shape.new, shape.lengths, strict=True))
    assert {1, 16, 256} <= {shape.page_size for shape in shapes}
    assert {shape.model.head_dim for shape in shapes} == {64, 96, 128, 256}
    assert {7, 16} <= {shape.model.heads // shape.model.kv_heads for shape in shapes}


@pytest.mark.parametrize("op", ["windowed_prefill", "windowed_decode"])
def test_a_drawn_window_hides_some_keys(op):
    shapes = shapes_of(op, 0, 60)
    assert all(shape.window < max(shape.lengths) for shape in shapes)
    assert {shape.has_sinks for shape in shapes} == {False, True}


def test_only_the_keys_in_a_window_count_towards_the_limit():
    contest = Attention(TINY, 4, (2,), (50,), False, 7).contest("cpu")
    assert contest.operations == 4 * (2 * 7) * TINY.heads * TINY.head_dim


@pytest.mark.parametrize(("shape", "peer"), SHAPES.values(), ids=SHAPES)
def test_a_wrong_result_of_ours_is_an_error(shape, peer):
    torch.manual_seed(0)
    contest = shape.contest("cpu")
    assert {OURS, peer} <= checked(contest)[0].keys()
    with pytest.raises(RuntimeError, match="relative error"):
        checked(contest._replace(expected=contest.expected * 1.05))


def test_a_peer_with_a_wrong_result_is_named_and_not_timed():
    contest = SHAPES["bf16"][0].contest("cpu")
    contest.entrants["lazy"] = lambda: lambda copy: torch.zeros(3, 48)
    entrants, absent = checked(contest)
    assert "lazy" not in entrants and "relative error of 1" in absent["lazy"]


def test_the_report_compares_with_the_fastest_peer():
    rows = [
        Row("op", "<quick>", {OURS: 1, "a": 4, "b": 9}, 0.5, {}),
        Row("op", "slow", {OURS: 32, "b": 2}, 1.9, {"a": "too wide"}),
        Row("op", "alone", {OURS: 1}, 1, {"a": "absent"}),
    ]
    mean, worst, _, absent = summary(rows)
    assert "mean 0.500 over 2 of 3 shapes. At 1," in mean and "0.06  slow" in worst
    assert "a did not run at 2 shapes" in absent
    titles = ElementTree.fromstring(chart(rows)).iterfind(".//{*}title")
    assert [title.text for title in titles] == ["slow", "<quick>"]
