"""The builder as CMake calls it."""

import argparse
import json
import sys
from pathlib import Path

from sgl_prebuilt.build.builder import Builder, Project
from sgl_prebuilt.build.jobs import read_variant_lists
from sgl_prebuilt.build.options import read_options
from sgl_prebuilt.build.toolchain import cuda_toolchain
from sgl_prebuilt.build.workspace import workspace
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

    options = read_options(load_matrix(args.matrix), args.flavour)
    if args.command == "toolchain":
        cuda = cuda_toolchain(options.matrix, options.flavour)
        print(json.dumps({"cxx": str(cuda.cxx), "include": str(cuda.include)}))
    else:
        pairs = (limit.split("=") for limit in args.launcher_limits)
        limits = {name.lower(): int(number) for name, number in pairs}
        kernels = read_variant_lists(args.sources)
        project = Project(args.name, args.version, kernels, limits, strict=True)
        with workspace():
            Builder(options).build(project, args.work, args.output)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
