"""Compares a recording's kernels with the installed libraries, which it reads and never imports."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sgl_prebuilt.recording.kernels.definitions import Dependencies
from sgl_prebuilt.recording.kernels.locations import find_location, find_source
from sgl_prebuilt.recording.kernels.provenance import Origin, Provenance
from sgl_prebuilt.recording.kernels.references import named_by, with_callees
from sgl_prebuilt.recording.kernels.scopes import Modules, Unreadable
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.kernels.summary import labels
from sgl_prebuilt.recording.sections import Finding

_BEST_FIRST = ("unchanged", "unchecked", "changed")
_NO_ORIGIN = "the recording does not say where it came from; record again"


class Verdict(NamedTuple):
    state: Literal["unchanged", "changed", "unchecked"]
    reason: str = ""


def check(section: TritonSection, folder: Path) -> list[Finding]:
    verdicts, names = check_sources(section, folder), labels(section)
    passed = {s: f"{s.rpartition('_')[0]} (passed to a kernel)" for s in verdicts if s not in names}
    return [
        Finding(f"Triton {section.version}", *check_triton(section.version)),
        *(Finding(label, *verdicts[source]) for source, label in (names | passed).items()),
    ]


def check_shipped(version: str, origins: dict[str, Any], folder: Path) -> list[Finding]:
    """Of a wheel, which has the digests of its kernels' definitions, and not their text."""
    section = TritonSection(version, provenance=Provenance.from_json({"origins": origins}))
    checker = _Checker(section, folder)
    return [
        Finding(f"Triton {version}", *check_triton(version)),
        *(Finding(source.rpartition("_")[0], *checker.check(source)) for source in origins),
    ]


def check_sources(section: TritonSection, folder: Path) -> dict[str, Verdict]:
    """For each kernel, and each function that was passed to one."""
    checker = _Checker(section, folder)
    launches = (launch for k in section.kernels.values() for launch in k.variants.values())
    sources = {*section.kernels, *named_by(section, launches)} & section.sources.keys()
    return {source: checker.check(source) for source in sorted(sources)}


def check_triton(recorded: str) -> Verdict:
    """By `__version__`, as playback does; the distribution's name and version can differ."""
    if not (file := Modules().file("triton")):
        return Verdict("unchecked", "Triton is not installed")
    if not (found := re.search(rb"^__version__ = ['\"](.+)['\"]", file.read_bytes(), re.MULTILINE)):
        return Verdict("unchecked", f"{file} states no version")
    if (installed := found[1].decode()) != recorded:
        return Verdict("changed", f"Triton {installed} is installed, so no kernel would be served")
    return Verdict("unchanged")


class _Checker:
    def __init__(self, section: TritonSection, folder: Path) -> None:
        self._section, self._folder, self._modules = section, folder, Modules()

    def check(self, source: str) -> Verdict:
        places: dict[str, Origin | None] = {**self._section.provenance.origins.get(source, {})}
        if not places and source in self._section.kernels:
            places = {self._section.kernels[source].module: None}
        verdicts = []
        for module, origin in places.items():
            try:
                verdicts.append(self._check_place(source, module, origin))
            except Unreadable as error:
                verdicts.append(Verdict("unchecked", str(error)))
        # It is of use as long as one of the modules that had it still does.
        unknown = Verdict("unchecked", _NO_ORIGIN)
        return min(verdicts, key=lambda found: _BEST_FIRST.index(found.state), default=unknown)

    def _check_place(self, source: str, module: str, origin: Origin | None) -> Verdict:
        if origin and not origin.definitions:
            return Verdict("unchecked", "its definition was in no file when it was recorded")
        file = self._locate(module, origin)
        if isinstance(file, Verdict):
            return file
        if origin is None:
            return self._compare_functions(source, module, file)
        now = Dependencies(
            self._modules, module, file, origin.name, origin.distributions, origin.packages
        )
        digests, recorded = now.digests, origin.definitions
        if not digests and origin.file and file != find_location(origin.file, self._folder):
            return self._not_found(origin)  # this file is only a namesake
        if not digests:
            return Verdict("changed", f"{file} no longer defines it")
        differing, lost = self._match(source, now)
        if digests == recorded:
            unmatched = (f"no file was found that defines {name}" for name in differing + lost)
            gap = next(iter([*sorted(now.gaps), *unmatched]), None)
            return Verdict("unchecked", gap) if gap else Verdict("unchanged")
        if now.unread:  # which alone is enough to change the digests
            return _changed(differing) if differing else Verdict("unchecked", min(now.unread))
        # A name that only one side has is mostly the result of a change in one that both have.
        in_both = [name for name in digests if recorded.get(name, digests[name]) != digests[name]]
        return _changed(in_both or sorted(digests.keys() ^ recorded.keys()))

    def _locate(self, module: str, origin: Origin | None) -> Path | Verdict:
        if origin and (file := find_source(self._modules, module, origin.file, self._folder)):
            return file
        package = module.partition(".")[0]
        root = None if origin else self._folder
        if package != "__main__" and (file := self._modules.file(module, root)):
            return file
        if origin and origin.file:
            return self._not_found(origin)
        if package == "__main__":
            return Verdict("unchecked", _NO_ORIGIN)
        # A namespace package may be here for the sake of some other distribution.
        if self._modules.file(package, root):
            return Verdict("changed", f"{package} no longer has the module {module}")
        return Verdict("unchecked", f"{package} is not installed")

    def _not_found(self, origin: Origin) -> Verdict:
        where = "" if origin.file.startswith("~/") else f" in {self._folder}"
        return Verdict("unchecked", f"there is no {origin.file}{where}")

    def _compare_functions(self, source: str, module: str, file: Path) -> Verdict:
        """With no digests, all that can be compared is the text of the recorded functions."""
        function = self._section.kernels[source].function
        now = Dependencies(self._modules, module, file, f"*.{function}")
        if function not in now.functions:
            return Verdict("changed", f"{file} no longer defines it")
        differing, lost = self._match(source, now)
        if differing:
            return _changed(differing)
        if lost:
            return Verdict("unchecked", f"no file was found that defines {lost[0]}")
        if constants := sorted(self._constants(source)):
            return Verdict(
                "unchecked",
                f"its text is the same, but the recording does not say where {', '.join(constants)}"
                " came from; record again",
            )
        return Verdict("unchanged")

    def _files(self, source: str) -> Iterator[tuple[list[str], list[str]]]:
        """The lines before `def` and from it on, for the function and each that it calls."""
        for name in sorted(with_callees(self._section, [source])):
            lines = self._section.sources.get(name, [])
            start = next((i for i, line in enumerate(lines) if line.startswith("def ")), None)
            if start is not None:
                yield lines[:start], lines[start:]

    def _match(self, source: str, now: Dependencies) -> tuple[list[str], list[str]]:
        """The recorded functions that now have another text, and those that were not found."""
        differing, lost = [], []
        for _, lines in self._files(source):
            name = lines[0].partition("(")[0].split()[-1]
            if name not in now.functions:
                lost.append(name)
            elif "\n".join(lines).rstrip() not in now.functions[name]:
                differing.append(name)
        return differing, lost

    def _constants(self, source: str) -> set[str]:
        """The globals that it reads, other than modules and functions."""
        lines = (line for header, _ in self._files(source) for line in header)
        bound = (line.partition(" = ") for line in lines)
        named = r'[A-Za-z_][\w.]*\.\w+|object|triton|math|types\.ModuleType\(""\)|'
        return {name for name, _, value in bound if not re.fullmatch(named, value)}


def _changed(names: list[str]) -> Verdict:
    return Verdict("changed", f"{', '.join(names)} differ{'s' if len(names) == 1 else ''}")
