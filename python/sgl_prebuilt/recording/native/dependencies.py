"""The headers and libraries that a module was made from, and whether they are still the same."""

import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from sgl_prebuilt.errors import PackError, UnsupportedError
from sgl_prebuilt.pack.manifest import digest, known_fields
from sgl_prebuilt.recording.native.command import SOURCE, Command
from sgl_prebuilt.recording.native.request import Request

#: Its name among an artifact's files.
FILE = "dependencies.json"
_PHASES = {"-c", "--compile", "-S", "-cubin", "--cubin", "-ptx", "--ptx", "-fatbin", "--fatbin"}


@dataclass(frozen=True)
class Dependencies:
    #: The SHA-256 of each file that was read, by its label, but for those of the system.
    files: dict[str, str]
    #: How a source may have named each header that was read, the system's too.
    names: list[str]
    #: The numbers of the request's folders that do not belong to the system.
    folders: list[int]
    #: The labels of the other files that had such a name in such a folder. A file that appears
    #: later could hide the one that was read.
    unread: list[str]

    @classmethod
    def from_bytes(cls, data: bytes) -> "Dependencies":
        try:
            return cls(**known_fields(cls, json.loads(data)))
        except (ValueError, TypeError, AttributeError) as error:
            raise PackError(f"a module's {FILE} is malformed: {error}") from None

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    def changes(self, request: Request) -> list[str]:
        changes = []
        for label, recorded in self.files.items():
            if not (path := request.path_of(label)).is_file():
                changes.append(f"{path} is missing")
            elif digest(path.read_bytes()) != recorded:
                changes.append(f"{path} has changed")
        new = _named(request, self.names, self.folders) - {*self.files, *self.unread}
        return changes + [f"{request.path_of(label)} is new" for label in sorted(new)]


def scan(request: Request, environment: Mapping[str, str]) -> tuple[Dependencies, bool]:
    """Asks the compilers. Also returns whether Python's headers were read.

    The build's own depfiles will not do: some builds write none, and most leave out all that is
    found through -isystem.
    """
    read: set[str] = set()
    system = {os.path.realpath(folder) for folder in request.installed_folders}
    for command in request.commands:
        for source in (path for path in command.paths("file") if SOURCE.fullmatch(path.name)):
            included = _included(command, source, request.folder, environment)
            runtime = [path for path in included if path.endswith("/cuda_runtime.h")]
            system |= {os.path.realpath(Path(path).parent) for path in runtime[:1]}
            system |= _default_folders(command, environment)
            read.update(included)
        read.update(map(str, _other_inputs(command, request)))
    own = {
        number: str(folder)
        for number, folder in enumerate(request.folders)
        if not _in_system(str(folder), system)
    }
    files, names = {}, set()
    for path in sorted(read - {*map(str, request.sources)}):
        if in_system := _in_system(path, system):
            names.update(in_system)
        elif request.step_that_makes(Path(path)) is None:
            rests = {rest: n for n, folder in own.items() if (rest := _below(folder, path))}
            names.update(rest for rest in rests if not rest.startswith("."))
            nearest = min(rests, key=len, default="")
            label = f"{{{rests[nearest]}}}/{nearest}" if rests else path
            files[label] = digest(Path(path).read_bytes())
    unread = _named(request, names, own) - files.keys()
    uses_python = any(path.endswith("/patchlevel.h") for path in read) and bool(request.python)
    return Dependencies(files, sorted(names), list(own), sorted(unread)), uses_python


def shared_libraries(request: Request) -> Iterator[Path]:
    """Those outside the toolkit that the commands link to."""
    for command in request.commands:
        yield from (path for path in _libraries(command, request) if path.suffix != ".a")


def _below(folder: str, path: str) -> str | None:
    """The rest of the path, as it is spelled. "." for the folder itself."""
    prefix = f"{folder.rstrip('/')}/"
    return (path[len(prefix) :] or ".") if f"{path}/".startswith(prefix) else None


def _in_system(path: str, system: Iterable[str]) -> set[str]:
    """Its names within the system's folders."""
    spellings = {os.path.normpath(path), os.path.realpath(path)}
    return {rest for folder in system for at in spellings if (rest := _below(folder, at))}


def _named(request: Request, names: Iterable[str], folders: Iterable[int]) -> set[str]:
    """The labels of the files that have one of the names in one of the folders."""
    by_first_part = defaultdict(list)
    for name in names:
        by_first_part[name.partition("/")[0]].append(name)
    return {
        f"{{{number}}}/{name}"
        for number in folders
        for entry in request.folders[number].glob("*")
        for name in by_first_part.get(entry.name, [])
        if (request.folders[number] / name).is_file()
    }


def _included(
    command: Command, source: Path, folder: Path, environment: Mapping[str, str]
) -> list[str]:
    words = [*command.program, *(["-ccbin", command.host] if command.host else []), "-M"]
    previous = ""
    for argument in command.arguments:
        if argument.kind == "flag" and argument.text not in _PHASES:
            words.append("-rdc=true" if argument.text in ("-dc", "--device-c") else argument.text)
        elif argument.kind == "folder" or (argument.kind == "file" and "include" in previous):
            words += argument.words(argument.path)
        previous = argument.text if argument.kind == "flag" else ""
    rule = _output([*words, str(source)], folder, environment).stdout
    _, _, prerequisites = os.fsdecode(rule).replace("\\\n", " ").partition(": ")
    escaped = re.findall(r"(?:\\[ #]|\S)+", prerequisites)
    return [str(folder / re.sub(r"\\([ #])|\$(\$)", r"\1\2", path)) for path in escaped]


def _default_folders(command: Command, environment: Mapping[str, str]) -> set[str]:
    """Where the host compiler looks for headers without being told to."""
    program = command.program
    if command.role == "nvcc":
        host = command.host or environment.get("NVCC_CCBIN") or "gcc"
        program = [str(Path(host, "gcc")) if Path(host).is_dir() else host]
    plain = {k: v for k, v in environment.items() if not re.fullmatch(r"C\w*PATH", k)}
    language = "c" if command.role == "cc" else "c++"
    probe = [*program, "-x", language, "-E", "-v", os.devnull]
    log = os.fsdecode(_output(probe, Path("/"), plain | {"LC_ALL": "C"}).stderr)
    listed = log.partition("<...> search starts here:")[2].partition("End of search list")[0]
    return {os.path.realpath(line.strip()) for line in listed.strip().splitlines()}


def _other_inputs(command: Command, request: Request) -> Iterator[Path]:
    """Static libraries, and files that a flag names, such as a linker's version script."""
    yield from (path for path in _libraries(command, request) if path.suffix == ".a")
    for flag in (flag for flag in command.flags if not flag.startswith("-D")):
        for part in re.split("[,=]", flag):
            if os.path.isfile(request.folder / part):  # noqa: PTH113 (the name may be too long)
                yield request.folder / part


def _libraries(command: Command, request: Request) -> Iterator[Path]:
    folders = [a.path for a in request.portable(command) if a.text.startswith(("-L", "--library"))]
    for name in (flag[2:] for flag in command.flags if flag.startswith("-l")):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        yield from (folder / f for folder in folders for f in files if (folder / f).is_file())


def _output(
    words: list[str], folder: Path, environment: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True)
    if result.returncode:
        last = os.fsdecode(result.stderr).strip().rpartition("\n")[2]
        raise UnsupportedError(f"{Path(words[0]).name} would not list its headers: {last:.200}")
    return result
