"""Run a command with its Triton launches served from recorded packs."""

import argparse
import os
import shutil
import signal
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pack",
        type=Path,
        action="append",
        default=[],
        metavar="WHEEL",
        help="a wheel or its installed folder; default: every installed recording",
    )
    parser.add_argument("--strict", action="store_true", help="fail rather than use Triton's JIT")
    add_command_argument(parser)


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.recording.activation import environment, find_packs

    command = command_of(args)
    find_packs(args.pack)
    packs = [str(path.absolute()) for path in args.pack]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which would be inherited
    os.execvpe(command[0], command, environment(packs=packs, strict=args.strict))


def add_command_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def command_of(args: argparse.Namespace) -> list[str]:
    command: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("give the command after --, as in: -- python app.py")
    if not shutil.which(command[0]):
        raise ValueError(f"{command[0]!r} is no program on PATH; write: -- python app.py")
    return command
