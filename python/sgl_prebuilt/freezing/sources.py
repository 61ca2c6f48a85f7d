"""Finds the program's own source files, and the other files that it needs."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt.capture.folders import PREFIX
from sgl_prebuilt.capture.own_files import READ, RUN, WRITTEN
from sgl_prebuilt.freezing.program import SHELLS

#: Any other file may be a secret or a checkpoint, and is only named.
_SOURCES = {".py", ".sh", ".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh", ".inl"}
_PATH_IN_A_SCRIPT = re.compile(r"""(?:\$\{?\w+\}?"?/|\)"?/)?([\w./@+-]*\w)""")


class Files(NamedTuple):
    #: By their paths from the current folder.
    sources: dict[Path, Path]
    #: What else it needs, and the image lacks.
    others: list[Path]
    #: Those of the sources that a shell runs.
    scripts: set[Path]


def files_of(uses: Mapping[str, set[Path]], command: Sequence[str], ours: Sequence[Path]) -> Files:
    """`ours` are the files and folders that `freeze` has made."""
    here = Path.cwd()
    named = _existing([word.rpartition("=")[2] for word in command], [here])
    named |= {path for word in command if " " in word for path in _named_in(word, here)}
    used = (uses[RUN] | uses[READ] | named) - uses[WRITTEN]
    used = {p for p in used if p.is_file() and p.suffix != ".pyc" and PREFIX not in str(p)}
    used = {path for path in used if not any(map(path.is_relative_to, ours))}
    run = (after for word, after in pairwise(["sh", *command]) if Path(word).name in SHELLS)
    scripts = _existing(list(run), [here])
    code = uses[RUN] | scripts
    sources = {p for p in used if p.is_relative_to(here) and (p in code or _is_source(p))}
    roots, waiting = {here, *(source.parent for source in sources)}, set(sources)
    shell_scripts: set[Path] = set()
    while waiting:  # also on the branches that this run did not take
        if (source := waiting.pop()).suffix == ".py":
            needed = set(_imported_by(source.read_bytes(), source.parent, roots))
        elif _is_a_script(source) or (source in scripts and b"\0" not in source.read_bytes()):
            needed = _named_in(os.fsdecode(source.read_bytes()), source.parent)
            shell_scripts.add(source)
        else:
            continue
        needed = {p for p in needed - uses[WRITTEN] if not any(map(p.is_relative_to, ours))}
        new = {p for p in needed if p.is_relative_to(here) and _is_source(p)} - sources
        named, sources, waiting = named | needed, sources | new, waiting | new
    folders = {p for p in named if p.is_dir() and not here.is_relative_to(p)}
    folders = {p for p in folders if not any(source.is_relative_to(p) for source in sources)}
    data = {p for p in used if p.is_relative_to(here) or (p in uses[RUN] and p.suffix == ".py")}
    data |= {path for path in named - uses[WRITTEN] if path.is_file()}
    others = {path for path in data - sources if folders.isdisjoint(path.parents)} | folders
    return Files(
        {path.relative_to(here): path for path in sorted(sources)},
        sorted(others - {Path(command[0])}),
        shell_scripts,
    )


def _is_source(path: Path) -> bool:
    return path.is_file() and (path.suffix in _SOURCES or _is_a_script(path))


def _is_a_script(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".sh" or file.read(2) == b"#!"


def _named_in(script: str, folder: Path) -> set[Path]:
    paths = _existing(_PATH_IN_A_SCRIPT.findall(script), [folder, Path.cwd()])
    return {path for path in paths if path.is_relative_to(Path.cwd())}


def _imported_by(source: bytes, folder: Path, roots: set[Path]) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                for parts in (f"{module}.{each.name}".strip(".").split(".") for each in node.names):
                    stems = ("/".join(parts[: n + 1]) for n in range(len(parts)))
                    files = [stem + end for stem in stems for end in (".py", "/__init__.py")]
                    yield from _existing(
                        files, [folder / ("../" * (level - 1))] if level else [*roots]
                    )


def _existing(names: Sequence[str], folders: Sequence[Path]) -> set[Path]:
    paths = (os.path.normpath(folder / name) for folder in folders for name in names)
    return {path for path in map(Path, filter(os.path.exists, paths)) if not _is_pythons(path)}


def _is_pythons(path: Path) -> bool:
    """The environment may lie in the current folder, or that in it, as /usr/src/app in /usr."""
    here = Path.cwd()
    is_here = path.is_relative_to(here) and here.is_relative_to(sys.prefix)
    return path.is_relative_to(sys.prefix) and not is_here
