"""Lists and writes trees of files. Links are followed, and every skipped file is reported."""

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from sgl_prebuilt._shared.messages import shorten

_CLUTTER = {
    "it belongs to version control": r"\.(git|hg|svn|jj|gitignore|gitattributes|gitmodules)",
    "an editor or a file manager made it": (
        r"\._.*|\.#.*|#.*#|.*~|\..*\.sw[a-p]|\.DS_Store|__MACOSX|Thumbs\.db|\.idea|\.vscode"
        r"|\.ipynb_checkpoints|\.nfs[0-9a-f]+"
    ),
    "a tool made it": r"\.(mypy|ruff|pytest)_cache|\.(venv|tox|nox|hypothesis)",
    "it may hold secrets": r"\.env(\..*|rc)?|\.(netrc|pypirc|ssh|aws)",
}


def clutter(name: str) -> str | None:
    """The reason to leave out a file or folder of this name, or None to keep it."""
    return next((why for why, names in _CLUTTER.items() if re.fullmatch(names, name, re.S)), None)


def report_left_out(what: Path | str, why: str) -> None:
    print(shorten(f"left out {what}: {why}"), file=sys.stderr)


def walk(root: Path, *, each_folder_once: bool = False) -> Iterator[Path]:
    """Everything below `root`, in order of name: folders, files, dangling links and sockets."""
    seen = {root.resolve()}

    def below(folder: Path, inside: list[Path]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name == "__pycache__":
                continue
            if why := clutter(path.name):
                report_left_out(path, why)
            elif not path.is_dir():
                yield path
            elif any(outer.is_relative_to(path.resolve()) for outer in inside):
                report_left_out(path, "it is a link to a folder that contains it")
            elif (real := path.resolve()) not in seen or not each_folder_once:
                seen.add(real)
                yield path
                yield from below(path, [*inside, real])

    return below(root, [root.resolve()])


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
