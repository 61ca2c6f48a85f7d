"""Seeded sampling, with each request's own temperature, top-k, top-p and min-p."""

import math

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import fits_vectors, has_rows
from sgl_prebuilt.ops.sampling.thresholds import check_vocabulary, to_masses, top_k_mask, top_p_mask
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INDICES, INT32, INT64, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_GREEDY_BELOW = 9.999999974752427e-07  # 1e-6 in fp32, as the kernel compares it


def sample(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    out: Tensor | None = None,
    *,
    min_p: Tensor | None = None,
) -> Tensor:
    """One int32 token id for each row of `logits`; every other tensor has one value per row.

    A row's draw depends on its seed and its offset (the token's position, say) and on no other row.
    Top-k applies first, top-p to what it leaves, and both keep ties. A temperature of 0, a top-k of
    1 or a top-p of 0 is greedy; a top-k below 1 is off. A NaN counts as masked, and a row with
    nothing left gives token 0. Min-p comes last, and drops the tokens that are less than `min_p`
    times as likely as the likeliest.

    `temperature`, `top_p` and `min_p` are fp32, `top_k` int32, `seeds` int64 and `offsets` either.
    A temperature below 1e-6 counts as 0. Probabilities are in fixed point, with a resolution of
    2**-31 of the row's largest.
    """
    if out is None:
        out = logits.new_empty(logits.shape[:1], dtype=torch.int32) if has_rows(logits) else logits
    _sample(logits, temperature, seeds, offsets, top_k, top_p, out, min_p)
    return out


def sample_and_check(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    out: Tensor,
    min_p: Tensor | None,
    invalid: Tensor,
) -> None:
    """The engine's `sample`. In the same launch, `invalid` gets 1 for each row that has a NaN or
    whose largest logit is infinite, and 0 for the others."""
    _sample_and_check(logits, temperature, seeds, offsets, top_k, top_p, out, min_p, invalid)


def _check(logits: Layout, *_: object) -> None:
    check_vocabulary("logits", logits.shape[1])


def _plan(
    planner: Planner,
    logits: Layout,
    temperature: Layout,
    seeds: Layout,
    offsets: Layout,
    top_k: Layout | None,
    top_p: Layout | None,
    out: Layout,
    min_p: Layout | None,
    invalid: Layout | None = None,
) -> Plan:
    batch, vocabulary = logits.shape
    if not batch:
        return ()
    aligned = fits_vectors(vocabulary, logits)
    variant = f"{TYPE_NAMES[logits.dtype]}_{'vector' if aligned else 'general'}"
    return (
        planner.variant("sampling", variant).launch(
            (batch,),
            tokens=out,
            invalid=invalid,
            logits=logits,
            temperatures=temperature,
            seeds=seeds,
            offsets=offsets,
            top_ks=top_k,
            top_ps=top_p,
            min_ps=min_p,
            offsets_are_int64=offsets.dtype is torch.int64,
            row_stride=logits.strides[0],
            vocabulary=vocabulary,
        ),
    )


def random_bits(seed: int, offset: int) -> int:
    """The kernel's 64 random bits: SplitMix64, with the scrambled seed as its state."""

    def scramble(x: int) -> int:
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    return scramble(scramble(seed + golden) + (offset + 1) * golden)


def _sample_row(
    logits: Tensor, temperature: float, k: int, p: float, min_p: float, random: int
) -> int:
    logits = logits.float().nan_to_num(-math.inf, math.inf, -math.inf)
    largest = logits.max()
    if not temperature >= _GREEDY_BELOW or k == 1 or p <= 0 or largest.isinf():
        return int(logits.argmax())
    masses = to_masses(((logits - largest).double() / temperature).exp())
    masses *= top_k_mask(logits, k)
    masses *= top_p_mask(logits, masses, p)
    if min_p > 0:
        masses *= logits >= largest + temperature * math.log(min(min_p, 1))
    running = masses.cumsum(0)
    return int(torch.searchsorted(running, random * int(running[-1]) >> 64, right=True))


def _reference(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    out: Tensor,
    min_p: Tensor | None,
    invalid: Tensor | None = None,
) -> None:
    if invalid is not None:
        invalid.copy_(~logits.amax(1).isfinite())
    for i, row in enumerate(logits):
        k = 0 if top_k is None else int(top_k[i])
        p = 1.0 if top_p is None else float(top_p[i])
        least = 0.0 if min_p is None else float(min_p[i])
        random = random_bits(int(seeds[i]), int(offsets[i]))
        out[i] = _sample_row(row, float(temperature[i]), k, p, least, random)


_TENSORS = {
    "logits": Spec(FLOATS, "batch vocabulary"),
    "temperature": Spec(FLOAT32, "batch"),
    "seeds": Spec(INT64, "batch"),
    "offsets": Spec(INDICES, "batch"),
    "top_k": Spec(INT32, "batch"),
    "top_p": Spec(FLOAT32, "batch"),
    "min_p": Spec(FLOAT32, "batch"),
    "out": Spec(INT32, "batch", written=True),
}
_sample = declare(sample, _TENSORS, check=_check, plan=_plan, reference=_reference)
_sample_and_check = declare(
    sample_and_check,
    {**_TENSORS, "invalid": Spec(INT32, "batch", written=True)},
    check=_check,
    plan=_plan,
    reference=_reference,
)
