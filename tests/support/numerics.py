"""Comparing with an fp64 oracle, and catching writes outside a view."""

import torch
from torch.nn import functional

SENTINEL = 77


def assert_rounded(actual, oracle, *, row_slack=4e-6, typical=0):
    """Every element is the oracle rounded once, give or take `row_slack` of its row's largest.

    A short row of sums can be small by chance. `typical` is the size that its terms would suggest.
    """
    assert actual.shape == oracle.shape
    if not actual.numel():
        return
    info = torch.finfo(actual.dtype)
    allowed = oracle.abs() * info.eps / 2 + info.smallest_normal * info.eps
    allowed = allowed + row_slack * oracle.abs().clamp(min=typical).amax(-1, keepdim=True)
    wrong = ~((actual.double() - oracle).abs() <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} wrong elements, the first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][0].item()} for {oracle[wrong][0].item()}"
    )


def gated_halves(y, gelu=False):
    gate, up = y.chunk(2, -1)
    return up * (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate))


class Framed:
    """A copy of `values` as a view of a larger buffer, `offset` elements in, with padded rows."""

    def __init__(self, values, offset=0, row_padding=0):
        *leading, width = values.shape
        padded = torch.Size([*leading, width + row_padding])
        self._buffer = values.new_full((offset + padded.numel() + 64,), SENTINEL)
        self.view = self._buffer[offset:][: padded.numel()].view(padded)[..., :width]
        self.view.copy_(values)

    def assert_frame_intact(self):
        inside = self.view.clone()
        self.view.fill_(SENTINEL)
        assert (self._buffer == SENTINEL).all(), "something was written outside the view"
        self.view.copy_(inside)


def poison(*shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)
