"""Run a command, and note every Triton kernel that it launches, for `sgl-prebuilt build`."""

import argparse
import sys
from pathlib import Path

from sgl_prebuilt.cli.run import add_command_argument, command_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("kernels.lock"),
        help="the recording to write, or to add to; default: kernels.lock",
    )
    parser.add_argument(
        "--merge", type=Path, action="append", default=[], metavar="FILE", help="add this one too"
    )
    add_command_argument(parser)


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.recording import lockfile, session

    recordings = [lockfile.read(path) for path in args.merge]
    command = command_of(args) if args.command or not recordings else None
    session.check_output(args.output)
    status, launched = session.record_command(command, args.output) if command else (0, [])
    if not recordings and not launched:
        print(
            f"sgl-prebuilt: the command launched no @triton.jit kernel, so {args.output} is as it "
            "was. (Python's -I, -E and -S switch recording off.)",
            file=sys.stderr,
        )
        return status or 1
    merged = session.merge_into(args.output, [*recordings, *launched])
    kernels = merged.kernels.values()
    choices = sum(len(kernel.choices) for kernel in kernels)
    counts = f"{len(kernels)} kernels, {merged.variant_count} variants, {choices} tunings"
    print(f"{args.output}: {counts}, for Triton {merged.triton}", file=sys.stderr)
    for kernel in kernels:
        for feature in kernel.unsupported:
            print(f"{kernel.function} needs {feature}, so it cannot be built", file=sys.stderr)
    return status
