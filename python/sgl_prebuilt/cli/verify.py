"""Check a wheel's or this installation's files against its checksums and manifest."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.verify import Verdict, verify_installed, verify_wheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", nargs="?", type=Path, help="default: the installed package")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    try:
        verdict = verify_wheel(args.wheel) if args.wheel else verify_installed()
    except PackError as error:
        verdict = Verdict(str(args.wheel or "sgl-prebuilt"), 0, [shorten(str(error))])
    if args.json:
        print(json.dumps({"ok": not verdict.problems, **asdict(verdict)}, indent=2))
    elif verdict.problems:
        print(shorten("\n  ".join([f"{verdict.subject}: FAILED", *verdict.problems])))
    else:
        print(f"{verdict.subject}: ok; {verdict.variants} compiled variants match the manifest")
    return 1 if verdict.problems else 0
