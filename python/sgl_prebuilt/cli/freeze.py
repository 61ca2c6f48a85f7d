"""Turn a command, such as a vLLM or SGLang server, into a checked wheel and a Dockerfile."""

import argparse
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.cli.run import add_command_argument, command_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("frozen"),
        metavar="DIR",
        help="the folder to write, or to add to; default: frozen",
    )
    for flag, metavar, text in (
        ("--requests", "FILE", "also send the server these requests, from a file of JSON"),
        ("--misses", "DIR", "also take in the misses that production has collected there"),
    ):
        parser.add_argument(
            flag, type=Path, action="append", default=[], metavar=metavar, help=text
        )
    parser.add_argument("--only-my-requests", action="store_true", help="send the server no others")
    parser.add_argument(
        "--port", type=int, help="of the server; default: its own --port, or 8000, 8080 or 30000"
    )
    parser.add_argument(
        "--leave-out",
        action="append",
        default=[],
        metavar="NAME",
        help="go on without this kernel, variant or artifact",
    )
    parser.add_argument(
        "--rebuild", action="store_true", help="compile native modules again, for glibc 2.28"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show the command's output")
    add_command_argument(parser)


def run(args: argparse.Namespace) -> int:
    require_extra("build", "packaging", "pyproject_metadata", "wheel")
    from sgl_prebuilt.freezing.output import Output
    from sgl_prebuilt.freezing.progress import Progress
    from sgl_prebuilt.freezing.request_file import read_requests
    from sgl_prebuilt.freezing.rounds import Freezer
    from sgl_prebuilt.freezing.runs import Runner
    from sgl_prebuilt.integrations.sglang import is_switched_on
    from sgl_prebuilt.recording.collecting import check_output

    command = command_of(args)
    requests = [request for path in args.requests for request in read_requests(path)]
    if args.only_my_requests and not requests:
        raise ValueError("--only-my-requests needs --requests FILE")
    if args.port is not None and args.port not in range(1, 2**16):
        raise ValueError(f"{args.port} is no port")
    is_switched_on()  # refuses a bad value now, and not when the Dockerfile is written
    check_output((output := Output(args.output)).recording)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the server is stopped too
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    options = [*(f"--leave-out={name}" for name in args.leave_out), *["--rebuild"] * args.rebuild]
    progress = Progress(args.verbose)
    runner = Runner(
        command, requests, not args.only_my_requests, args.port, output.recording, progress
    )
    with tempfile.TemporaryDirectory(prefix="sgl-prebuilt-freeze-") as scratch:
        freezer = Freezer(runner, output, options, args.leave_out, Path(scratch))
        wheel = freezer.freeze(args.misses)
    progress.discard_log()
    for note in freezer.notes:
        print(shorten(f"note: {note}"), file=sys.stderr)
    progress.say(f"done. Make the image with: docker build {shlex.quote(str(args.output))}")
    print(wheel)
    return 0
