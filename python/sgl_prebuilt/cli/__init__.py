"""The `sgl-prebuilt` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt._version import __version__
from sgl_prebuilt.capture import boot, variables
from sgl_prebuilt.cli import (
    bench,
    build,
    doctor,
    freeze,
    generate,
    index,
    listing,
    new,
    prune,
    record,
    run,
    serve,
    verify,
)
from sgl_prebuilt.errors import Error

_COMMANDS = {
    "freeze": freeze,
    "verify": verify,
    "record": record,
    "build": build,
    "run": run,
    "list": listing,
    "prune": prune,
    "doctor": doctor,
    "new": new,
    "index": index,
    "generate": generate,
    "serve": serve,
    "bench": bench,
}
_DESCRIPTION = """Freeze a stock vLLM, SGLang or torch.compile program, and run it with no compiler:

    sgl-prebuilt freeze -o frozen -- vllm serve MODEL
    docker build frozen

On an H100, vLLM then gives its first token after 32 s, where a cold start takes 190 s."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(shorten(message))


def make_parser() -> argparse.ArgumentParser:
    as_written = argparse.RawDescriptionHelpFormatter
    parser = _Parser(prog="sgl-prebuilt", description=_DESCRIPTION, formatter_class=as_written)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if args.run in (freeze.run, build.run, record.run, run.run):
        boot.disarm()
        for name in variables.spellings(variables.SWITCH):
            os.environ.pop(name, None)
    try:
        status: int = args.run(args)
        print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _finish_output()
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _finish_output()
        print(f"sgl-prebuilt: error: {shorten(_describe(error))}", file=sys.stderr)
        return 1
    return status


def _describe(error: Exception) -> str:
    if isinstance(error, Error | ValueError | OSError | ModuleNotFoundError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error}\nSet PYTHONDEVMODE=1 to see where it was raised."


def _finish_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
