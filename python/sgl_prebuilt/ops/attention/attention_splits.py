"""Attention whose keys are split among several blocks, and the kernel that merges their results."""

import torch

from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_MERGE = "decode_attention_merge"
#: Parts::kVector in the kernel.
_VECTOR = 4
#: About as many threads as the merge can keep on an SM.
_RESIDENT_THREADS = 768


def max_splits(planner: Planner) -> int:
    """As many as the merge reads at once."""
    return planner.shipped(_MERGE, "kMaxSplits")[0]


def takes_vectors(out: Layout) -> bool:
    """Whether a result can be written four dimensions at a time."""
    return out.alignment >= _VECTOR * out.dtype.itemsize and out.shape[2] % _VECTOR == 0


class PartialResults:
    """Scratch memory for `parts` partial rows of `out`, and a list of `tokens` that have some.

    With no parts there is none, and no merge.
    """

    def __init__(self, planner: Planner, out: Layout, parts: int, tokens: int) -> None:
        self._planner, self._out = planner, out
        self.parts = self.log_masses = self.split_tokens = None
        if parts:
            _, heads, head_dim = out.shape
            width = round_up(head_dim, _VECTOR)
            self.parts = planner.scratch(torch.float32, parts * heads, width)
            self.log_masses = planner.scratch(torch.float32, parts * heads)
            self.split_tokens = planner.scratch(torch.int32, tokens, 4)

    def plan_merge(self, splits: int, count: Layout | None = None) -> Plan:
        """A token has up to about `splits`. Without a `count`, the list is full."""
        if not (self.parts and self.split_tokens):
            return ()
        out, capacity = self._out, self.split_tokens.shape[0]
        _, heads, head_dim = out.shape
        merge = self._planner.variant(_MERGE, TYPE_NAMES[out.dtype])
        room = self._planner.device.gpu.multiprocessors * _RESIDENT_THREADS
        # More threads share a token's splits, while one would read them in several steps.
        threads, ways = heads * self.parts.shape[1] // _VECTOR, 1
        most_ways = merge.constants["kMaxWays"]
        wanted = min(most_ways, splits * most_ways / merge.constants["kMaxSplits"])
        while ways < wanted and 2 * ways * threads * capacity <= room:
            ways *= 2
        blocks = ceil_div(threads * ways, merge.threads)
        return (
            merge.launch(
                (
                    blocks,
                    min(capacity, max(room // (blocks * merge.threads), 1)),
                ),
                out=out,
                parts=self.parts,
                log_masses=self.log_masses,
                split_tokens=self.split_tokens,
                count=count,
                out_token_stride=out.strides[0],
                out_head_stride=out.strides[1],
                capacity=capacity,
                heads=heads,
                head_dim=head_dim,
                way_bits=ways.bit_length() - 1,
                out_is_aligned=takes_vectors(out),
            ),
        )
