"""The `sgl-prebuilt` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence

from sgl_prebuilt._version import __version__
from sgl_prebuilt.cli import (
    bench,
    build,
    doctor,
    generate,
    index,
    listing,
    new,
    record,
    run,
    serve,
    verify,
)
from sgl_prebuilt.errors import Error

_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "bench": bench,
    "doctor": doctor,
    "list": listing,
    "verify": verify,
    "index": index,
    "new": new,
    "build": build,
    "record": record,
    "run": run,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="sgl-prebuilt", description="Prebuilt CUDA and Triton kernels for LLM inference."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return 141
    except (Error, ValueError, OSError, ModuleNotFoundError) as error:
        print(f"sgl-prebuilt: error: {error}", file=sys.stderr)
        return 1
    return status
