"""Times each op beside its fastest peer, at shapes that are drawn from real models with a seed.

The peers besides torch are `sglang-kernel==0.4.5` and `sglang==0.5.17`, on a Hopper GPU.
Marlin also needs SGLang's dependencies, and nvcc.
"""

import argparse
import json
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.common.tensors import randn
from benchmarks.common.timing import device_us, print_machine
from benchmarks.drawn.contest import Contest, Shape, checked, microseconds
from benchmarks.drawn.experts import draw_experts
from benchmarks.drawn.packed_products import draw_packed_product
from benchmarks.drawn.paged_attention import draw_decode, draw_prefill, draw_windowed
from benchmarks.drawn.products import draw_product
from benchmarks.drawn.report import Row, chart, summary

OPS: dict[str, Callable[[random.Random], Shape]] = {
    "paged_prefill_attention": draw_prefill,
    "paged_decode_attention": draw_decode,
    "windowed_prefill": partial(draw_windowed, draw_whole=draw_prefill),
    "windowed_decode": partial(draw_windowed, draw_whole=draw_decode),
    "fused_linear": partial(draw_product, is_fp8=False),
    "fp8_scaled_mm": partial(draw_product, is_fp8=True),
    # It imports SGLang itself, so it must come before an op that stands in for parts of that.
    "fused_linear_4bit": draw_packed_product,
    "fused_moe": draw_experts,
}


def shapes_of(op: str, seed: int, count: int) -> list[Shape]:
    """They do not depend on which other ops are timed, and a larger count only adds some."""
    draw = random.Random(f"{op} {seed}")
    return [OPS[op](draw) for _ in range(count)]


@cache
def chip_rates() -> tuple[float, float]:
    """Bytes and bf16 operations in a microsecond, from a large sum and a few large products."""
    source, square = randn(2**29), randn(8192, 8192)
    adding = device_us([partial(torch.add, source, 1, out=torch.empty_like(source))])
    multiplying = microseconds(lambda _: square @ square.T, 1, 1000)
    return 2 * source.nbytes / adding, 2 * 8192**3 / multiplying


def limit_of(contest: Contest) -> float:
    bandwidth, rate = chip_rates()
    return max(contest.size / bandwidth, contest.operations / rate / (2 if contest.is_fp8 else 1))


def measure(op: str, shape: Shape) -> Row:
    contest = shape.contest("cuda")
    (entrants, absent), limit = checked(contest), limit_of(contest)
    times = {name: microseconds(each, contest.copies, limit) for name, each in entrants.items()}
    return Row(op, str(shape), times, limit, absent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60, help="of each op's shapes")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--json", type=Path, help="write every row there")
    parser.add_argument("--svg", type=Path, help="draw the rows there")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    print_machine()
    rows = []
    for op in args.ops:
        for shape in shapes_of(op, args.seed, args.count):
            rows.append(measure(op, shape))
            print(op, rows[-1], flush=True)
    print(*summary(rows), sep="\n")
    if args.json:
        args.json.write_text(json.dumps([row._asdict() for row in rows], indent=1) + "\n")
    if args.svg:
        args.svg.write_text(chart(rows))


if __name__ == "__main__":
    main()
