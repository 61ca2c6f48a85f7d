"""What a program asks its compilers for, in terms that are the same on any machine.

Each folder becomes a number, in the order in which the commands name them. So two requests have
the same key wherever their packages, sources and caches lie.
"""

import os
import platform
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.native.command import SOURCE, Argument, Command

_ABSOLUTE_INCLUDE = re.compile(rb'^([ \t]*#[ \t]*include[ \t]*")(/[^"\n]+)"', re.MULTILINE)
_IN_TOOLKIT = r"/(targets/[^/]+/)?(include(/cccl)?|lib(64)?(/stubs)?)"
_PYTHON_HEADERS = re.compile(r".*/include/python(\d)\.(\d+t?)\w*")
_NOT_A_PROGRAM = {"-shared", "--shared", "-c", "--compile", "-dc", "-r", "-cubin", "--cubin"}
_NOT_A_PROGRAM |= {"-ptx", "--ptx", "-fatbin", "--fatbin", "-dlink", "--device-link", "--name"}


@dataclass
class Request:
    #: Where the commands run.
    folder: Path
    commands: list[Command]
    #: The outputs that the program will use, as opposed to object files on the way.
    results: list[Path]
    #: The CUDA toolkits that are known to be on this machine.
    toolkits: Sequence[Path] = ()

    def __post_init__(self) -> None:
        self.made = {_plain(command.output): n for n, command in enumerate(self.commands)}
        for command in (self.commands[self.made[_plain(path)]] for path in self.results):
            if not _NOT_A_PROGRAM.intersection(command.flags):
                raise UnsupportedError("it is a program, and only libraries and kernels are served")

    @cached_property
    def name(self) -> str:
        stem = self.results[0].stem
        if stem == "kernel" and self.sources:  # as DeepGEMM calls every one of its own
            text = os.fsdecode(self.sources[0].read_bytes())
            return ".".join([stem, *re.findall(r"#include <.*?(\w+)\.cuh>", text)[-1:]])
        return stem

    @cached_property
    def key(self) -> str:
        return digest(repr(sorted(self.inputs.items())).encode())[:24]

    @cached_property
    def inputs(self) -> dict[str, str]:
        lines = [shlex.join([c.role, *self.words(c, self._label)]) for c in self.commands]
        lines.append(shlex.join(["keep", *map(self._label, self.results)]))
        sources = {
            self._label(path): digest(self.content(path, self._label)) for path in self.sources
        }
        return {"commands": "\n".join(lines), "cpu": platform.machine(), **sources}

    @cached_property
    def sources(self) -> list[Path]:
        """The files that the commands name, and that none of them makes."""
        named = (path for command in self.commands for path in command.paths("file"))
        return list(dict.fromkeys(p for p in named if _plain(p) not in self.made and p.is_file()))

    @cached_property
    def folders(self) -> list[Path]:
        """All in which a compiler may find a file, but for the toolkit's and Python's."""
        found = [self.folder]
        for argument in (a for command in self.commands for a in self.portable(command)):
            if argument.kind == "folder":
                found.append(argument.path)
            elif argument.kind == "file" and _plain(argument.path) not in self.made:
                found.append(argument.path.parent)
        for source in filter(lambda path: SOURCE.fullmatch(path.name), self.sources):
            included = _ABSOLUTE_INCLUDE.findall(source.read_bytes())
            found += [Path(os.fsdecode(path)).parent for _, path in included]
        return list(dict.fromkeys(found))

    @cached_property
    def python(self) -> str:
        """The tag of the Python whose headers it can include, such as "cp312"."""
        found = (_PYTHON_HEADERS.fullmatch(str(folder)) for folder in self.installed_folders)
        return next((f"cp{match[1]}{match[2]}" for match in found if match), "")

    @cached_property
    def installed_folders(self) -> list[Path]:
        """Those of the toolkit and of Python, which a machine without compilers need not have."""
        compilers = [Path(c.program[0]) for c in self.commands if c.role == "nvcc"]
        homes = {*self.toolkits, *(nvcc.parent.parent for nvcc in compilers if nvcc.is_absolute())}
        pattern = "|".join(
            [_PYTHON_HEADERS.pattern, *(re.escape(str(h)) + _IN_TOOLKIT for h in homes)]
        )
        named = (folder for command in self.commands for folder in command.paths("folder"))
        return [folder for folder in dict.fromkeys(named) if re.fullmatch(pattern, str(folder))]

    def portable(self, command: Command) -> Iterator[Argument]:
        for argument in command.arguments:
            if argument.kind != "folder" or argument.path not in self.installed_folders:
                yield argument

    def words(self, command: Command, place: Callable[[Path], str]) -> list[str]:
        """A command's arguments, with each path replaced by what `place` makes of it."""
        arguments = self.portable(command)
        return [w for a in arguments for w in a.words(a.kind == "flag" or place(a.path))]

    def content(self, source: Path, place: Callable[[Path], str]) -> bytes:
        """The same for the absolute paths that a generated source includes."""

        def placed(include: re.Match[bytes]) -> bytes:
            return include[1] + os.fsencode(place(Path(os.fsdecode(include[2])))) + b'"'

        data = source.read_bytes()
        return _ABSOLUTE_INCLUDE.sub(placed, data) if SOURCE.fullmatch(source.name) else data

    def step_that_makes(self, path: Path) -> int | None:
        return self.made.get(_plain(path))

    def path_of(self, label: str) -> Path:
        """A label is an absolute path, or such as `{2}/x.h` for a file in the folder number 2."""
        folder, _, name = label.partition("/")
        return self.folders[int(folder.strip("{}"))] / name if folder else Path(label)

    def _label(self, path: Path) -> str:
        if (step := self.step_that_makes(path)) is not None:
            return f"output{step}{path.suffix}"
        if path in self.folders:
            return f"{{{self.folders.index(path)}}}"
        return f"{{{self.folders.index(path.parent)}}}/{path.name}"


def _plain(path: Path) -> str:
    return os.path.normpath(path)
