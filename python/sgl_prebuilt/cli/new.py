"""Write a small kernel project that pip, uv or `sgl-prebuilt build` turns into a wheel."""

import argparse
import shlex
from pathlib import Path

from sgl_prebuilt._shared.extras import require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the project's folder")
    parser.add_argument("--name", help="the distribution's name; default: the folder's")
    parser.add_argument(
        "--language",
        choices=("triton", "cuda"),
        default="triton",
        help="of the kernel; default: triton",
    )


def run(args: argparse.Namespace) -> int:
    require_extra("build", "packaging", "pyproject_metadata", "wheel")
    from sgl_prebuilt.build.wheel.new_project import write_project

    name = args.name or "-".join(args.folder.resolve().name.split())
    write_project(args.folder, name, args.language)
    print(f"Wrote {name}. Next: sgl-prebuilt build {shlex.quote(str(args.folder))}")
    return 0
