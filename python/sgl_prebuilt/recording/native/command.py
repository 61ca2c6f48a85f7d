"""Takes one command of a compiler or linker apart: its flags, its folders and its files."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from sgl_prebuilt.errors import UnsupportedError

SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|S)")
INPUT = re.compile(r"[^-].*\.(c|cc|cpp|cxx|cu|S|s|o|a|so|ptx|cubin|fatbin)")
#: The roles that are programs of a toolchain. The only other one is EMBEDDER.
_ROLES = {
    "nvcc": re.compile(r"nvcc"),
    "c++": re.compile(r"(.*-)?(c|g|clang)\+\+(-[\d.]+)?"),
    "cc": re.compile(r"(.*-)?(cc|gcc|clang)(-[\d.]+)?"),
    "ld": re.compile(r"(.*-)?ld"),
}
#: tvm-ffi's step that puts a cubin into an object file.
EMBEDDER = "tvm_ffi.utils.embed_cubin"
_LAUNCHERS = ("ccache", "sccache", "distcc")
_FOLDER_FLAG = re.compile(
    r"(-I|-L|-isystem=?|-iquote|-idirafter|--(?:include-path|system-include|library-path)=?"
    r"|-Wl,-rpath(?:-link)?[,=](?=/))(.*)"
)
_OUTPUT_FLAGS = ("-o", "--output-file", "--output-obj")
_DEPFILE_FLAGS = ("-MF", "--dependency-output")
_HOST_FLAGS = ("-ccbin", "--compiler-bindir")
#: These change neither the code nor which files are read.
_IDLE = re.compile(r"-MM?D|-MP|--generate-(nonsystem-)?dependencies-with-compile")
_IDLE_WITH_VALUE = ("-MT", "-MQ", "--threads")
_QUOTED_LITERALLY = re.compile(r"""'[^']*'|\\.|"((?:\\.|[^"\\])*)\"""", re.DOTALL)


class Argument(NamedTuple):
    kind: Literal["flag", "folder", "file", "output"]
    #: For a path, the flag in front of it.
    text: str
    path: Path = Path()
    #: Whether the flag and the path are one word.
    joined: bool = True

    def words(self, path: object) -> list[str]:
        """As a command has it, with this in the path's place."""
        if self.kind == "flag":
            return [self.text]
        return [f"{self.text}{path}"] if self.joined else [self.text, str(path)]


@dataclass
class Command:
    role: str
    program: list[str]
    arguments: list[Argument] = field(default_factory=list)
    #: The host compiler that nvcc was told to use.
    host: str = ""
    depfile: Path | None = None

    def paths(self, kind: str) -> list[Path]:
        return [argument.path for argument in self.arguments if argument.kind == kind]

    @property
    def flags(self) -> list[str]:
        return [argument.text for argument in self.arguments if argument.kind == "flag"]

    @property
    def output(self) -> Path:
        return self.paths("output")[0]


def split_shell(command: str) -> list[str]:
    """Refuses a command whose words would depend on what a shell makes of it."""
    in_quotes = "".join(match[1] or "" for match in _QUOTED_LITERALLY.finditer(command))
    bare = _QUOTED_LITERALLY.sub("_", command)
    if re.search(r"[$`]", in_quotes) or re.search(r"""[$`;|&<>()*?"'\\]|(^| )[~#]""", bare):
        raise UnsupportedError(f"it runs a command that needs a shell: {command:.80}")
    return shlex.split(command)


def parse_command(words: Sequence[str], folder: Path) -> Command:
    """`folder` is the one that it runs in."""
    words = words[1:] if words and Path(words[0]).name in _LAUNCHERS else words
    if list(words[1:3]) == ["-m", EMBEDDER]:
        command, rest = Command(EMBEDDER, list(words[:3])), list(words[3:])
    else:
        command, rest = Command(role_of(words[0] if words else ""), list(words[:1])), [*words[1:]]
    if command.role == "nvcc":
        before, after = (os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        rest = [*before.split(), *rest, *after.split()]
    remaining = iter(rest)
    for word in remaining:
        _take(command, word, remaining, folder)
    if len(command.paths("output")) != 1:
        raise UnsupportedError(f"it runs {command.role} without naming one output file")
    return command


def role_of(program: str) -> str:
    name = Path(program).name
    for role, pattern in _ROLES.items():
        if pattern.fullmatch(name):
            return role
    raise UnsupportedError(f"it runs {name!r:.40}, which is no compiler or linker that is known")


def _take(command: Command, word: str, remaining: Iterator[str], folder: Path) -> None:
    flag, equals, attached = word.partition("=")

    def value() -> str:
        return attached if equals else next(remaining, "")

    add = command.arguments.append
    if word == "-" or word.startswith("@") or flag in ("-optf", "--options-file"):
        raise UnsupportedError(f"it gives {command.role} input or flags through {word:.40}")
    if re.fullmatch(r"-m(arch|cpu|tune)=native|native|(-arch|--gpu-architecture)=native", word):
        raise UnsupportedError(f"{word} makes its code depend on the machine that compiles it")
    if flag in _OUTPUT_FLAGS:
        add(Argument("output", flag, folder / value(), joined=False))
    elif flag in _DEPFILE_FLAGS:
        command.depfile = folder / value()
    elif flag in _HOST_FLAGS:
        command.host = value()
    elif flag in _IDLE_WITH_VALUE:
        value()
    elif word in ("-D", "-U"):
        add(Argument("flag", word + value()))
    elif found := _FOLDER_FLAG.fullmatch(word):
        path = found[2] or next(remaining, "")
        add(Argument("folder", found[1], folder / path, joined=bool(found[2])))
    elif word.startswith("/") or INPUT.fullmatch(word):
        add(Argument("file", "", folder / word))
    elif not _IDLE.fullmatch(word):
        # Which spelling a library picks depends on the files in the toolkit.
        add(Argument("flag", re.sub(r"^-l:libcudart\.so[.\d]*$", "-lcudart", word)))
