"""Build a kernel project, or recordings, into a verified wheel or a pack. Needs no GPU."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt._shared.settings import setting
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import load_matrix

if TYPE_CHECKING:
    from sgl_prebuilt.build.project_settings import Settings

_RECORDED_NAME = "recorded-kernels"
_DEFAULT_OUTPUT = Path("dist")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", type=Path, nargs="+", metavar="SOURCE", help="a project's folder, or recordings"
    )
    parser.add_argument(
        "--cuda", metavar="FLAVOUR", help="such as cu126; default: the recorded nvcc's, or cu129"
    )
    parser.add_argument(
        "--archs",
        help="the targets, such as 80,89,90a, or 'all' for the flavour's; "
        "default: a recording's GPUs, or all for a project",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=_DEFAULT_OUTPUT,
        help="default: dist, or the package's folder with --pack-only",
    )
    parser.add_argument(
        "--pack-only",
        action="store_true",
        help="write only the compiled kernels, as OUTPUT/_pack, for another backend to ship",
    )
    parser.add_argument(
        "--no-label",
        action="store_true",
        help="leave the flavour, such as +cu129, out of the version, as PyPI requires",
    )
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
        help="build without this kernel, variant or artifact",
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
        help="serve any value of this constexpr, or those listed, in place of the guessed ones",
    )
    sizes.add_argument("--exact", action="store_true", help="add no general variants")


def run(args: argparse.Namespace) -> int:
    require_extra("build", "packaging", "pyproject_metadata", "wheel")
    folders = [source for source in args.sources if source.is_dir()]
    if folders and (args.sources[1:] or args.name or args.version):
        raise BuildError("a project is built alone, and as its pyproject.toml describes it")
    build = _build_pack if args.pack_only else _build_wheel
    print(build(args, folders[0] if folders else None))
    return 0


def _build_wheel(args: argparse.Namespace, project: Path | None) -> Path:
    from sgl_prebuilt.build.wheel.kernel_project import read_project
    from sgl_prebuilt.build.wheel.pack_inputs import read_inputs
    from sgl_prebuilt.build.wheel.pack_wheel import build_wheel
    from sgl_prebuilt.build.wheel.recorded_project import recorded_project

    if project:
        distribution, settings = read_project(project)
    else:
        distribution = recorded_project(args.name or _RECORDED_NAME, args.version)
        settings = _settings_of_recordings(args)
    inputs = read_inputs(_with_options(settings, args), load_matrix())
    label = settings.label and not args.no_label
    return build_wheel(distribution, inputs, label, args.output)


def _build_pack(args: argparse.Namespace, project: Path | None) -> Path:
    from sgl_prebuilt.build.project_settings import read_pyproject, stated_name
    from sgl_prebuilt.build.wheel.pack_folder import report_missing_dependency, write_pack
    from sgl_prebuilt.build.wheel.pack_inputs import read_inputs
    from sgl_prebuilt.build.wheel.package_files import find_package

    output = None if args.output is _DEFAULT_OUTPUT else args.output
    if project:
        document, settings = read_pyproject(project)
        name = stated_name(document)
        settings = settings.completed(name, project)
        output = output or find_package(project, settings.package)
        report_missing_dependency(document)
    elif output:
        name, settings = args.name or "", _settings_of_recordings(args)
    else:
        raise BuildError(
            "--pack-only needs -o FOLDER, the folder of the package that gets the pack"
        )
    inputs = read_inputs(_with_options(settings, args), load_matrix())
    # The backend chooses the version later, so the pack claims none unless it is told one.
    return write_pack(inputs, inputs.project(name, args.version or ""), output)


def _settings_of_recordings(args: argparse.Namespace) -> "Settings":
    from sgl_prebuilt.build.options import RECORDED
    from sgl_prebuilt.build.project_settings import Settings, import_name

    package, archs = import_name(args.name or _RECORDED_NAME), setting("SGL_PREBUILT_ARCHS")
    return Settings(package, recordings=args.sources, archs=[archs or RECORDED])


def _with_options(settings: "Settings", args: argparse.Namespace) -> "Settings":
    names = "cuda", "triton", "vary", "leave_out", "exact", "rebuild"
    given = {name: getattr(args, name) for name in names}
    return settings.overridden(archs=args.archs and [args.archs], **given)
