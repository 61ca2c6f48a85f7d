"""The user's program as the image gets it: its own source files, its command and its variables."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt.capture.own_files import READ, RUN, WRITTEN
from sgl_prebuilt.capture.values import is_idle

#: Where the current folder is in the image.
HOME = Path("/app")
#: Any other file may be a secret or a checkpoint, and is only named.
_SOURCES = {".py", ".sh", ".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh", ".inl"}
_SECRET = re.compile(
    r"(^|[-_])(key|token|secret|password|passwd|credentials?|auth)$|api[-_]?keys?|secret", re.I
)
_WITH_A_PASSWORD = re.compile(r"://[^/@\s]+@")
_DECIDES_CODE = re.compile(
    r"(VLLM|SGLANG|FLASHINFER|(PY)?TORCH\w*|TRITON|ATEN|CUTE)_\w+|OMP_NUM_THREADS", re.ASCII
)
_HARMLESS_VALUE = re.compile(r"-?\d{1,6}|true|false|avx2|avx512|default", re.I | re.ASCII)


class Files(NamedTuple):
    #: By their paths from the current folder.
    sources: dict[Path, Path]
    #: What else it needs, and the image lacks.
    others: list[Path]


def files_of(uses: Mapping[str, set[Path]], command: Sequence[str], output: Path) -> Files:
    here = Path.cwd()
    named = {Path(os.path.abspath(word.rpartition("=")[2])) for word in command}  # noqa: PTH100
    named = {path for path in named if os.path.exists(path) and not path.is_relative_to(sys.prefix)}  # noqa: PTH110
    scripts = {
        path for path in named if path == Path(command[0]).absolute() and path.is_relative_to(here)
    }
    used = (uses[RUN] | uses[READ] | named) - uses[WRITTEN]
    used = {p for p in used if p.is_file() and p.suffix != ".pyc" and not p.is_relative_to(output)}
    local = {path for path in used if path.is_relative_to(here)}
    sources = {p for p in local if p in uses[RUN] or p in scripts or p.suffix in _SOURCES}
    outside = {p for p in used & uses[RUN] if p.suffix == ".py"} - local
    folders = {
        p
        for p in named
        if p.is_dir() and p != here and not any(s.is_relative_to(p) for s in sources)
    }
    data = {p for p in (local | (named & used)) - sources if folders.isdisjoint(p.parents)}
    others = (data | outside | folders) - {Path(command[0])}
    return Files({p.relative_to(here): p for p in sorted(sources)}, sorted(others))


def entry_point(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command in the image, and the variables that have to give it its secrets there."""
    variables: list[str] = []
    words, option = [], ""
    for word in command:
        name, equals, value = word.partition("=")
        if (
            equals
            and re.fullmatch(r"[\w-]+", name)
            and (_SECRET.search(name) or _WITH_A_PASSWORD.search(value))
        ):
            words.append(f"{name}={_variable(name, variables)}")
        elif (_SECRET.search(option) and not word.startswith("--")) or _WITH_A_PASSWORD.search(
            word
        ):
            words.append(_variable(option or "URL", variables))
        else:
            words.append(shlex.quote(_in_the_image(word)))
        option = (
            name if word.startswith("--") and not equals else "" if word.startswith("-") else option
        )
    if not variables:
        return shlex.split(" ".join(words)), []
    return ["sh", "-c", f'exec {" ".join(words)} "$@"', "sh"], variables


def variables_of() -> tuple[dict[str, str], list[str]]:
    """Those that may decide what is compiled: with values that are no secrets, and the others."""
    names = sorted(n for n in os.environ if _DECIDES_CODE.fullmatch(n) and not is_idle(n))
    names = [name for name in names if not _SECRET.search(name)]
    plain = {n: os.environ[n] for n in names if _HARMLESS_VALUE.fullmatch(os.environ[n])}
    entries = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if own := [_in_the_image(entry) for entry in entries if Path(entry).is_relative_to(Path.cwd())]:
        plain["PYTHONPATH"] = os.pathsep.join(own)
    return plain, [name for name in names if name not in plain]


def _variable(option: str, taken: list[str]) -> str:
    """The shell refuses to start without it, so that a server is never left open by mistake."""
    name = re.sub(r"[^A-Z0-9]", "_", option.lstrip("-").upper()).lstrip("0123456789") or "SECRET"
    taken.append(f"{name}_{len(taken) + 1}" if name in taken else name)
    return f'"${{{taken[-1]}:?}}"'


def _in_the_image(word: str) -> str:
    path = Path(word)
    if "/" in word and Path(os.path.abspath(path.parent)) == Path(sys.executable).parent:  # noqa: PTH100
        return path.name
    if path.is_absolute() and path.is_relative_to(Path.cwd()) and Path.cwd() != Path("/"):
        return str(HOME / path.relative_to(Path.cwd()))
    return word
