"""Add wheels to static package indexes: DIR/cu129/ is the index URL of that flavour."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "wheels",
        nargs="+",
        type=Path,
        metavar="WHEEL",
        help="each is verified first, and if one is refused none is added",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="its earlier wheels are kept, and a published name never gets other contents",
    )


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.pack.index import publish

    added = publish(args.wheels, args.output)
    print("\n".join(f"added {path}" for path in added) or "nothing new")
    return 0
