"""Remove kernels, variants, tunings or artifacts from a recording, and what only they needed."""

import argparse
import re
import shlex
import sys
from pathlib import Path

from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.errors import RecordingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", type=Path, help="it is replaced in one step")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    what = parser.add_argument_group("what to remove", "Repeat or combine these to remove more.")
    for flag, kind, metavar, text in (
        ("--kernel", str, "KERNEL", "FUNCTION, MODULE.FUNCTION or an artifact; * matches anything"),
        ("--variant", str, "[KERNEL/]VARIANT", "a variant, by the name that `list` shows"),
        ("--gpu", _capability, "CAPABILITY", "what ran only on this GPU, such as 90"),
        ("--tunings", str, "KERNEL", "its tunings, so that the next `record` times it again"),
        ("--package", str, "NAME[==VERSION]", "the artifacts that are tied to this distribution"),
        ("--python", str, "TAG", "the artifacts for this Python, such as cp311"),
        ("--cpu", str, "CPU", "the artifacts for this CPU, such as aarch64"),
    ):
        what.add_argument(flag, type=kind, action="append", default=[], metavar=metavar, help=text)
    what.add_argument("--changed", action="store_true", help="what `verify` reports as changed")
    what.add_argument("--unsupported", action="store_true", help="what cannot be built")


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.recording import lockfile
    from sgl_prebuilt.recording.journal import Journal
    from sgl_prebuilt.recording.pruning import prune
    from sgl_prebuilt.recording.sections import Unwanted, title_of
    from sgl_prebuilt.recording.tools import tools_for

    path, folder = args.recording, args.recording.resolve().parent
    unwanted = Unwanted(
        args.kernel,
        args.variant,
        args.gpu,
        args.tunings,
        args.changed,
        args.unsupported,
        args.package,
        args.python,
        args.cpu,
    )
    if not any(unwanted):
        raise ValueError("say what to remove; `sgl-prebuilt prune --help` lists the choices")
    if not path.is_file():  # before the lock, which would make its folder
        raise RecordingError(f"{path} does not exist, or is not a file")
    with locked(folder):
        if not (recording := lockfile.read(path)):
            raise RecordingError(f"{path} has no kernels")
        recording, removed = prune(recording, unwanted, folder)
        if removed and not args.dry_run:
            lockfile.write(recording, path)

    for line in removed:
        print(shorten(f"{'would remove' if args.dry_run else 'removed'} {line}"))
    if not removed:
        print("nothing to remove")
    left = "would be left" if args.dry_run else "left"
    for kind, section in recording.items():
        print(f"{left} of {title_of(kind)}: {tools_for(kind).describe(section)[0]}")
    if Journal(path).files():
        print(
            f"warning: a `record` that is running or was cut short has more launches for {path}. "
            f"`sgl-prebuilt record -o {shlex.quote(str(path))}` adds them; prune again after it.",
            file=sys.stderr,
        )
    return 0


def _capability(text: str) -> int:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability, such as 90 or 9.0")
    return int(found[1] + found[2])
