"""Every tiling that may be chosen is one that the kernel can run."""

import random

import pytest

from sgl_prebuilt.ops.gemm.tiles import Form
from sgl_prebuilt.ops.gemm.tiling import Sizes, choose_tiling, tilings


def drawn_sizes(draw):
    tokens, rows, steps = (int(most ** draw.random()) for most in (2000, 5000, 300))
    is_fp8, gated, groups, blocks = (draw.random() < 0.5 for _ in range(4))
    groups &= is_fp8 and not gated
    return Sizes(16 * tokens, 16 * rows, steps, is_fp8, gated, groups, blocks and is_fp8)


@pytest.mark.parametrize("multiprocessors", [8, 78, 114, 132])
def test_each_tiling_fits_shared_memory_and_the_scales(multiprocessors):
    draw = random.Random(multiprocessors)
    for sizes in (drawn_sizes(draw) for _ in range(150)):
        choices = list(tilings(sizes, multiprocessors))
        assert choose_tiling(sizes, multiprocessors) in choices
        for tiling in choices:
            form, columns, tall, _, split = tiling
            (stages, own), stage = tiling.memory(), (128 + columns) // 8
            strips = -(-columns // (32 * split))
            assert stages >= 3 and own >= 2 and stages * stage + 8 * own <= 219
            if split > 1:
                assert strips <= own and 16 * strips * (split - 1) <= stages * stage
            else:
                assert 8 * (strips - own) <= stage
            assert split <= sizes.steps and columns // tall <= 256
            assert (form == Form.GATED_WEIGHTS) == sizes.gated
            assert form == Form.TOKENS or not sizes.has_token_groups
            if sizes.has_weight_blocks and form == Form.TOKENS:
                assert 256 % columns == 0


def test_few_tiles_are_split_and_many_share_their_loads():
    def chosen(tokens, rows, steps):
        return choose_tiling(Sizes(tokens, rows, steps, False, False, False, False), 132)

    assert chosen(128, 1024, 256).split > 2
    large = chosen(8192, 8192, 128)
    assert large.cluster == 2 and large.split == 1 and large.columns > 192
