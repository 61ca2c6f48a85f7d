"""fla-core's and SGLang's Triton kernels at sizes that were never recorded, beside the JIT.

sgl-prebuilt record -- python -m benchmarks.unrecorded_sizes record recorded
sgl-prebuilt build kernels.lock     # and install the wheel
python -m benchmarks.unrecorded_sizes measure jit
sgl-prebuilt run --strict -- python -m benchmarks.unrecorded_sizes measure served
python -m benchmarks.unrecorded_sizes compare recorded jit served

Bits are compared with both runs of the JIT, since its autotuner may choose anew in the second.
"""

import argparse
import hashlib
import random
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.recording.library_calls import CALLS, Call

#: Each is (batch, length).
RECORDED = [(1, 1), (3, 100), (8, 1024), (48, 3001)]
SHAPES, SAMPLES, REPEATS = 200, 4096, 3


def random_cases() -> list[tuple[str, int, int]]:
    """Half of the sizes are uniform, and half are uniform in their logarithm."""
    draw = random.Random(0)

    def size(most: int) -> int:
        return draw.choice([draw.randint(1, most), round(most ** draw.random())])

    shapes = [(size(64), size(4096)) for _ in range(SHAPES)]
    return [(name, *shape) for shape in shapes for name in CALLS]


def prepare(name: str, batch: int, length: int) -> Call:
    torch.manual_seed(batch * 10_000 + length)
    return CALLS[name](batch, length)


def device_us(call: Call) -> float:
    """The least of a few runs. The GPU is kept busy first, so that the host's time is hidden."""
    times: list[float] = []
    cycles = 2_000_000
    while len(times) < REPEATS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        start.record()
        call()
        end.record()
        waited_for_host = start.query()
        end.synchronize()
        if not waited_for_host:
            times.append(start.elapsed_time(end) * 1e3)
        elif (cycles := cycles * 2) > 10**9:
            raise RuntimeError("the call waits for the GPU, so its host time cannot be hidden")
    return min(times)


def measure(name: str, batch: int, length: int, timed: bool) -> dict[str, Any]:
    call = prepare(name, batch, length)
    results = [result.flatten() for result in call()]
    row: dict[str, Any] = {"samples": [r[:: len(r) // SAMPLES + 1].cpu() for r in results]}
    if (batch, length) in RECORDED:
        data = b"".join(result.view(torch.uint8).cpu().numpy().tobytes() for result in results)
        row["sha256"] = hashlib.sha256(data).hexdigest()
    return row | ({"us": device_us(call)} if timed else {})


def compare(recorded: dict[Any, Any], jit: dict[Any, Any], served: dict[Any, Any]) -> None:
    print("call: bits as recorded, as the JIT's; largest relative error; time ratio median, worst")
    everything: list[float] = []
    for name in CALLS:
        cases = [case for case in jit if case[0] == name]
        as_recorded, as_jit = (
            sum(run[c]["sha256"] == served[c]["sha256"] for c in cases if c[1:] in RECORDED)
            for run in (recorded, jit)
        )
        pairs = [
            p for c in cases for p in zip(jit[c]["samples"], served[c]["samples"], strict=True)
        ]
        errors = [(a.double() - b).norm() / a.double().norm().clamp(min=1e-30) for a, b in pairs]
        ratios = {c: served[c]["us"] / jit[c]["us"] for c in cases if c[1:] not in RECORDED}
        worst = max(ratios, key=ratios.__getitem__)
        everything += ratios.values()
        print(
            f"{name:22}{as_recorded}/{len(RECORDED)} {as_jit}/{len(RECORDED)} "
            f"{torch.stack(errors).max():9.1e} "
            f"{statistics.median(ratios.values()):6.3f} {ratios[worst]:6.2f} at {worst[1:]}"
        )
    median = statistics.median(everything)
    print(f"{len(everything)} calls: median {median:.3f}, worst {max(everything):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "warm", "measure", "compare"))
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--calls", nargs="+", default=list(CALLS), choices=list(CALLS))
    parser.add_argument(
        "--order", type=int, nargs=4, default=range(4), help="of the recorded shapes"
    )
    args = parser.parse_args()
    recorded: list[tuple[int, int]] = [RECORDED[index] for index in args.order]
    cases = [(name, *shape) for name in args.calls for shape in recorded]
    if args.action == "compare":
        if len(args.files) != 3:
            parser.error("compare takes three files: the recording run's, the JIT's and the served")
        compare(*map(torch.load, args.files))
        return
    if args.action != "record":
        cases += [case for case in random_cases() if case[0] in args.calls]
    rows = {case: measure(*case, timed=args.action == "measure") for case in cases}
    if args.files:
        torch.save(rows, args.files[0])


if __name__ == "__main__":
    main()
