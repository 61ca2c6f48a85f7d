"""The builder as CMake calls it."""

import argparse
import json
import os
import sys
from pathlib import Path

from sgl_prebuilt.build.builder import Builder, Project, select_targets
from sgl_prebuilt.build.jobs import read_variant_lists
from sgl_prebuilt.build.toolchain import cuda_toolchain
from sgl_prebuilt.errors import Error
from sgl_prebuilt.pack.flavours import load_matrix


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sgl_prebuilt.build", description=__doc__)
    parser.add_argument("--matrix", type=Path, required=True)
    parser.add_argument("--flavour", required=True)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("toolchain", help="fetch CUDA, and print its paths as JSON")
    pack = commands.add_parser("pack", help="compile the folders' kernels into a pack")
    pack.add_argument("--name", required=True)
    pack.add_argument("--version", required=True)
    pack.add_argument("--launcher-limits", nargs="+", default=[], metavar="NAME=NUMBER")
    pack.add_argument("--work", type=Path, required=True)
    pack.add_argument("--output", type=Path, required=True)
    pack.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    matrix = load_matrix(args.matrix)
    flavour = matrix.flavours[args.flavour]
    targets = select_targets(flavour, os.environ.get("SGL_PREBUILT_ARCHS", ""))
    if args.command == "toolchain":
        cuda = cuda_toolchain(matrix, flavour)
        print(json.dumps({"cxx": str(cuda.cxx), "include": str(cuda.include)}))
    else:
        builder = Builder(matrix, flavour, os.environ.get("SGL_PREBUILT_TRITON"))
        pairs = (limit.split("=") for limit in args.launcher_limits)
        limits = {name.lower(): int(number) for name, number in pairs}
        project = Project(args.name, args.version, read_variant_lists(args.sources), limits)
        builder.build(project, targets, args.work, args.output)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
