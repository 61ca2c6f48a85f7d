"""A program's time to its first result: with cold caches, with warm ones, and served.

sgl-prebuilt record -- python -m benchmarks.startup_programs PROGRAM
sgl-prebuilt build kernels.lock      # and install the wheel
python -m benchmarks.startup -- python -m benchmarks.startup_programs PROGRAM

Any program will do that prints its results on lines that start with "result".
"""

import argparse
import hashlib
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

_CACHE_VARIABLE = re.compile(
    r".*_CACHE_(DIR|HOME|PATH|ROOT)|TORCH_EXTENSIONS_DIR|FLASHINFER_WORK.*"
)


def start(command: list[str], home: str, hide: str = "") -> tuple[float, list[str]]:
    """The seconds to the first result, and all results. Every cache is under `home`."""
    env = {name: v for name, v in os.environ.items() if not _CACHE_VARIABLE.fullmatch(name)}
    env |= {"HOME": home, "TORCHINDUCTOR_CACHE_DIR": f"{home}/inductor", "PYTHONUNBUFFERED": "1"}
    announced = [*shlex.split(hide), "sh", "-c", 'echo; exec "$@"', "sh", *command]
    with subprocess.Popen(announced, env=env, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout
        program.stdout.readline()  # hiding the compilers is no part of the start
        began, times, results = time.perf_counter(), [], []
        for line in (line for line in program.stdout if line.startswith("result")):
            times.append(time.perf_counter() - began)
            results.append(line)
    if program.returncode or not results:
        sys.exit(f"{shlex.join(command)} gave {len(results)} results, status {program.returncode}")
    return times[0], results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of the warm and served starts")
    parser.add_argument("--hide", default="", help="a command that runs another without compilers")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    run = [sys.executable, "-m", "sgl_prebuilt", "run", "--strict", "--"]
    starts: dict[str, list[tuple[float, list[str]]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as cached, tempfile.TemporaryDirectory() as empty:
        # vLLM's second start still compiles a little, so it does not count as warm.
        for name in ("cold", "second", *["warm", "served"] * args.repeats):
            if name == "served":
                took, results = start([*run, *args.command], empty, args.hide)
            else:
                took, results = start(args.command, cached)
            starts[name].append((took, results))
            # At once, since a whole run takes many minutes and may be cut short.
            digest = hashlib.sha256("".join(results).encode()).hexdigest()[:12]
            print(f"a {name} start took {took:.2f} s, with the results {digest}", flush=True)
    expected = starts["cold"][0][1]
    for name, runs in starts.items():
        seconds = [took for took, _ in runs]
        same = sum(results == expected for _, results in runs)
        print(
            f"{name:7}{statistics.median(seconds):7.1f} s ({min(seconds):.1f} to "
            f"{max(seconds):.1f}); {same} of {len(runs)} gave the cold start's results"
        )


if __name__ == "__main__":
    main()
