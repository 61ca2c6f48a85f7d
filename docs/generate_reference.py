"""Writes the reference pages that come from the code. `make reference` runs it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from sgl_prebuilt._shared.settings import VARIABLES
from sgl_prebuilt.cli import make_parser

_NOTICE = "`docs/generate_reference.py` writes this page."


def commands() -> Iterator[str]:
    yield from ("# Commands", "", f"{_NOTICE} `sgl-prebuilt COMMAND --help` shows the same.")
    yield from ("", "| Command | Argument | Meaning |", "|---|---|---|")
    (group,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in group.choices.items():
        yield f"| **`{name}`** | | {_cell(parser.description)} |"
        for action in parser._actions:
            if action.dest not in ("help", "command"):
                meaning = (action.help or "") % vars(action)
                yield f"| | `{_cell(_usage(action))}` | {_cell(meaning)} |"


def variables() -> Iterator[str]:
    yield from ("# Environment variables", "", _NOTICE, "")
    yield "SGLang warns about names that start with `SGL_`, so `record` and `run` pass each"
    yield "`SGL_PREBUILT_X` on as `SGLPREBUILT_X`, which means the same."
    yield from ("", "| Variable | Meaning |", "|---|---|")
    yield from (f"| `{name}` | {_cell(text)} |" for name, text in VARIABLES.items())


def _usage(action: argparse.Action) -> str:
    choices = action.choices and f"{{{','.join(map(str, action.choices))}}}"
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    return " ".join(filter(None, [", ".join(action.option_strings), str(value)]))


def _cell(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def pages() -> dict[Path, str]:
    folder = Path(__file__).with_name("reference")
    return {
        folder / f"{page.__name__}.md": "\n".join([*page(), ""]) for page in (commands, variables)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
