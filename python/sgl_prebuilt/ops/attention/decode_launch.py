"""The plan for attention that takes each row of the query by itself, as decoding does."""

from typing import NamedTuple

from sgl_prebuilt.ops.attention.attention_splits import PartialResults, max_splits, takes_vectors
from sgl_prebuilt.ops.attention.paged_cache import Sequences
from sgl_prebuilt.ops.attention.visible_keys import log2_scale
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.runtime.device import LoadedVariant
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "decode_attention"
#: kHeadsPerBlock of all variants but one.
_HEADS = 8
#: Sequences of up to so many tokens take little more than a launch's latency.
_SHORT, _VERY_SHORT = 512, 128
#: Wide blocks have too few splits to even out longer sequences: with one each, and with four.
_MOST_UNSPLIT, _MOST_WIDE = 1280, 4096
#: In the time of a block's round: the latency of runs; how much longer a row may be for each wave
#: of blocks that hides it; and what the longest row must save to pay for a merge.
_RUNS_ROUNDS, _WAVE_ROUNDS, _MERGE_ROUNDS = 7, 10, 9
#: A prefill is this small if it needs so many blocks for each SM, and they read so many bytes.
_FEW_BLOCKS, _FEW_BYTES = 6, 12 * 2**20
#: With so few tokens for each sequence it may read three times as much, and likewise in a window.
_FEW_TOKENS, _FEW_IN_A_WINDOW = 3, 8
#: More keys and values than this would push the other kernels' code out of the L2 cache.
_KEPT_BYTES = 2 * 2**20


class NewToken(NamedTuple):
    """What the kernel needs to rotate and store each sequence's last token itself."""

    cos_sin: Layout | None = None
    query_gains: Layout | None = None
    key_gains: Layout | None = None
    eps: float = 0.0
    gain_offset: float = 0.0


class _Shares(NamedTuple):
    """The blocks for one tile of heads. decode_shares.cuh has the two ways to share the keys."""

    blocks: int
    #: For each row, if the shares are even. With none, they never are.
    even_splits: int
    #: The blocks that take runs, if an even share would be long.
    runs: int = 0
    long_share: int = 0

    def parts(self, rows: int) -> int:
        if self.runs:
            return self.blocks + rows
        return self.blocks if self.even_splits > 1 else 0


def suits_rows_alone(planner: Planner, query: Layout, sequences: Sequences) -> bool:
    """Whether a prefill is better off if each of its tokens reads the keys again.

    That is so with about one token for each sequence, and for so little work that latency is all.
    """
    tokens, heads, head_dim = query.shape
    blocks = tokens * _head_tiles(heads, sequences, _HEADS)
    size = blocks * sequences.most_seen * 2 * head_dim * query.dtype.itemsize
    per_multiprocessor = _FEW_BLOCKS if head_dim <= 128 else 2  # an SM holds fewer large blocks
    most_size = _FEW_BYTES * (3 if tokens <= _FEW_TOKENS * sequences.batch else 1)
    if sequences.hides_keys and tokens <= _FEW_IN_A_WINDOW * sequences.batch:
        most_size *= 3
    return tokens <= sequences.batch or (
        blocks <= per_multiprocessor * planner.device.gpu.multiprocessors and size <= most_size
    )


def plan_rows_alone(
    planner: Planner,
    query: Layout,
    sequences: Sequences,
    scale: float | None,
    sinks: Layout | None,
    out: Layout,
    *,
    token: NewToken | None = None,
    starts: Layout | None = None,
) -> Plan:
    """With `token`, `query` also has the key and value heads. With `starts`, it is a prefill's."""
    if 0 in out.shape:
        return ()
    (rows, heads, head_dim), cache = out.shape, sequences.cache
    angles, query_gains, key_gains, eps, gain_offset = token or NewToken()
    kernel = _choose_kernel(planner, query, sequences, heads, token is not None, starts is not None)
    head_tiles = _head_tiles(heads, sequences, kernel.constants["kHeadsPerBlock"])
    shares = _share(planner, kernel, rows, head_tiles, sequences.most_seen, token is not None)
    partial = PartialResults(planner, out, shares.parts(rows), rows)
    token_bytes = 2 * cache.kv_heads * head_dim * cache.keys.dtype.itemsize
    attention = kernel.launch(
        (shares.blocks * head_tiles,),
        out=out,
        parts=partial.parts,
        log_masses=partial.log_masses,
        split_tokens=partial.split_tokens,
        query=query,
        **cache.launch_arguments(),
        **sequences.launch_arguments(),
        query_starts=starts,
        tokens=rows,
        sinks=sinks,
        cos_sin=angles,
        query_gains=query_gains,
        key_gains=key_gains,
        out_batch_stride=out.strides[0],
        out_head_stride=out.strides[1],
        query_batch_stride=query.strides[0],
        query_head_stride=query.strides[1],
        cos_sin_stride=angles.strides[0] if angles else 0,
        cached_positions=angles.shape[0] if angles else 0,
        kv_heads=cache.kv_heads,
        group=heads // cache.kv_heads,
        head_dim=head_dim,
        even_splits=shares.even_splits,
        runs=shares.runs,
        long_share=shares.long_share,
        out_is_aligned=takes_vectors(out),
        takes_qkv=token is not None,
        streams_cache=starts is None and rows * sequences.most_seen * token_bytes > _KEPT_BYTES,
        eps=eps,
        gain_offset=gain_offset,
        scale=log2_scale(scale, head_dim) * cache.key_scale,
        **cache.scale_arguments(),
    )
    chunks = ceil_div(sequences.most_seen, kernel.constants["kMinChunk"])
    return attention, *partial.plan_merge(min(shares.blocks, chunks))


def _head_tiles(heads: int, sequences: Sequences, heads_per_block: int) -> int:
    kv_heads = sequences.cache.kv_heads
    return kv_heads * ceil_div(heads // kv_heads, heads_per_block)


def _resident(planner: Planner, kernel: LoadedVariant) -> int:
    return planner.device.gpu.multiprocessors * kernel.constants["kResidentBlocks"]


def _choose_kernel(
    planner: Planner,
    query: Layout,
    sequences: Sequences,
    heads: int,
    is_step: bool,
    is_prefill: bool,
) -> LoadedVariant:
    dtype, cache, length = TYPE_NAMES[query.dtype], sequences.cache, sequences.most_seen
    kernel = _KERNEL + "_fp8" * cache.is_fp8
    if not (query.alignment == 16 and query.dtype.itemsize == 2 and cache.fits_vectors()):
        return planner.variant(kernel, f"{dtype}_general")
    dim = planner.smallest(kernel, "kDim", query.shape[2])

    def variant(kind: str) -> LoadedVariant:
        return planner.variant(kernel, f"{dtype}_dim{dim}{kind}")

    usual = variant("_heads16" if dim == 128 and heads > _HEADS * cache.kv_heads else "")
    blocks = query.shape[0] * _head_tiles(heads, sequences, _HEADS)
    multiprocessors = planner.device.gpu.multiprocessors
    if is_step and blocks <= multiprocessors // 4:
        return variant("_wide")
    if length > _SHORT:
        fills_unsplit = 0.4 * multiprocessors <= blocks <= multiprocessors
        most = _MOST_WIDE if blocks <= multiprocessors // 4 else _MOST_UNSPLIT * fills_unsplit
        is_wide = length <= most and heads <= _HEADS * cache.kv_heads
        return variant("_wide") if is_wide and not (is_prefill or is_step) else usual
    has_work = 2 * length > usual.constants["kMinChunk"]
    if blocks <= multiprocessors and has_work and not (is_prefill or is_step):
        return variant("_wide")
    if blocks > _resident(planner, usual) and dim < 256:
        # Too few small blocks to fill the GPU would crowd on some SMs, and leave others idle.
        small = variant("_small")
        if length <= _VERY_SHORT or blocks > 0.9 * _resident(planner, small):
            return small
    return usual


def _share(
    planner: Planner,
    kernel: LoadedVariant,
    rows: int,
    head_tiles: int,
    most_seen: int,
    is_step: bool,
) -> _Shares:
    """Rows are split only until one wave of blocks fills the GPU."""
    wave, min_chunk = (
        max(_resident(planner, kernel) // head_tiles, 1),
        kernel.constants["kMinChunk"],
    )
    chunks = ceil_div(most_seen, min_chunk)
    is_wide = kernel.constants["kIsWide"]
    if chunks <= 2 or (most_seen <= (_MOST_UNSPLIT if is_wide else _SHORT) and rows > wave // 4):
        chunks = 1  # a merge would take longer than it saves
    blocks = max(min(wave, rows * min(chunks, max_splits(planner))), rows)
    splits, waves = blocks // rows, rows / wave
    rounds = 2 * chunks  # a chunk fills both stages
    long_share = _RUNS_ROUNDS + (int(_WAVE_ROUNDS * waves) if waves > 1 else 0)

    # The engine's steps would pay for a merge in every layer, so they get none for runs alone.
    gains = splits > 1 or (not is_step and rounds > long_share + _MERGE_ROUNDS)
    can_run = not is_wide and rows * rounds < 2**30  # counted in 32 bits
    if not (rows > 1 and most_seen > _SHORT and gains and can_run):
        return _Shares(rows * splits, splits)
    if 1 < waves < 3 and 0 < waves % 1 < 0.15:
        return _Shares(wave, 0, wave)  # a few last blocks could not use the whole bandwidth
    # Runs all take as long, so they come in whole waves.
    return _Shares(blocks, splits, blocks // wave * wave or blocks, long_share)
