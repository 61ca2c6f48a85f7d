"""Build a kernel project, or recordings, into a verified wheel. Needs no GPU."""

import argparse
import shlex
import sys
from pathlib import Path

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import load_matrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", type=Path, nargs="+", metavar="SOURCE", help="a project's folder, or recordings"
    )
    parser.add_argument(
        "--cuda", metavar="FLAVOUR", help="such as cu126; default: the recorded nvcc's, or cu129"
    )
    parser.add_argument("--archs", help="the targets, such as 80,89,90a; default: the flavour's")
    parser.add_argument("-o", "--output", type=Path, default=Path("dist"), help="default: dist")
    project = parser.add_argument_group("for a project")
    project.add_argument("--triton", metavar="VERSION", help="instead of the pinned Triton")
    recorded = parser.add_argument_group("for recordings")
    recorded.add_argument("--name", help="of the distribution; default: recorded-kernels")
    recorded.add_argument("--version", help="default: the time of the build")
    recorded.add_argument(
        "--leave-out",
        action="append",
        default=[],
        metavar="NAME",
        help="leave this kernel or artifact to the JIT",
    )
    recorded.add_argument(
        "--rebuild",
        action="store_true",
        help="compile the native modules again, for any Linux with glibc 2.28",
    )
    sizes = recorded.add_mutually_exclusive_group()
    sizes.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KERNEL.NAME[=VALUES]",
        help="also serve other values of this constexpr: any, or those listed",
    )
    sizes.add_argument("--exact", action="store_true", help="add no general variants")


def run(args: argparse.Namespace) -> int:
    require_extra("build", "packaging", "pyproject_metadata", "wheel")
    folders = any(source.is_dir() for source in args.sources)
    print(_build_project(args) if folders else _build_recordings(args))
    return 0


def _build_project(args: argparse.Namespace) -> Path:
    from sgl_prebuilt.build.kernel_project import read_project
    from sgl_prebuilt.build.options import read_options
    from sgl_prebuilt.build.pack_wheel import build_wheel

    for_recordings = args.name, args.version, args.leave_out, args.vary, args.exact, args.rebuild
    if args.sources[1:] or any(for_recordings):
        raise BuildError("a project is built alone, and as its pyproject.toml describes it")
    distribution = read_project(args.sources[0])
    options = read_options(load_matrix(), args.cuda, args.archs, args.triton or distribution.triton)
    return build_wheel(distribution, options, args.output)


def _build_recordings(args: argparse.Namespace) -> Path:
    from sgl_prebuilt.build.pack_wheel import build_wheel
    from sgl_prebuilt.build.rebuild import rebuild
    from sgl_prebuilt.build.recorded_artifacts import part_to_ship
    from sgl_prebuilt.build.recorded_options import recorded_options
    from sgl_prebuilt.build.recorded_project import recorded_project
    from sgl_prebuilt.recording import lockfile
    from sgl_prebuilt.recording.journal import Journal

    for source in (source for source in args.sources if Journal(source).files()):
        print(
            f"warning: {source} lacks the launches of a `record` that is running or was cut "
            f"short. `sgl-prebuilt record -o {shlex.quote(str(source))}` adds them.",
            file=sys.stderr,
        )
    first, name = args.sources[0], args.name or "recorded-kernels"
    recording = lockfile.merge(map(lockfile.read, args.sources))
    recording = part_to_ship(recording, args.sources, args.leave_out)
    options = recorded_options(recording, load_matrix(), args.cuda, args.archs)
    if args.rebuild:
        recording = rebuild(recording, options)
    distribution = recorded_project(
        recording, first, name, args.version, args.leave_out, args.vary, args.exact
    )
    if distribution.triton and args.triton not in (None, distribution.triton):
        raise BuildError(f"{first} serves Triton {distribution.triton}, and is built with that")
    return build_wheel(distribution, options, args.output)
