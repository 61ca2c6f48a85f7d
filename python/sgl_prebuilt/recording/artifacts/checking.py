"""Compares artifacts with the installed packages, which it reads and never imports."""

import importlib.metadata
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from sgl_prebuilt.pack.artifacts import Artifact, listed
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.tags import running_python
from sgl_prebuilt.recording.artifacts import traced
from sgl_prebuilt.recording.artifacts.graphs import is_graph
from sgl_prebuilt.recording.artifacts.section import ArtifactSection
from sgl_prebuilt.recording.sections import Finding

Findings = Iterator[tuple[Finding, list[Artifact]]]


def findings(section: ArtifactSection, folder: Path) -> Findings:
    """Each with the artifacts that it is about. `folder` is the one that the recording is in."""
    artifacts = [found for found in section.artifacts.values() if not found.unsupported]
    yield from of_the_environment(artifacts)
    yield from of_sources(artifacts, lambda found, name: section.read(found.files[name]), folder)
    headers = _Headers()
    for artifact in artifacts:
        if recorded := section.headers_of(artifact):
            subject = f"the headers of {artifact.name} [{artifact.label}]"
            yield headers.check(subject, recorded), [artifact]
    if compiled := [found for found in artifacts if found.recipe]:
        subject = f"the flags and the program's own sources of {_names(compiled)}"
        yield Finding(subject, "unchecked", "`run --strict` compares them"), compiled


def of_sources(
    artifacts: list[Artifact], read: Callable[[Artifact, str], bytes], folder: Path
) -> Findings:
    """What has changed is about a trace, and about its graphs unless another trace has them."""
    sources, alike = traced.Sources(folder), defaultdict(list)
    for artifact in (found for found in artifacts if traced.FILE in found.files):
        alike[sources.check(artifact, partial(read, artifact))].append(artifact)
    current = [a for finding, same in alike.items() if finding.state != "changed" for a in same]
    wanted = {key for trace in current for key in trace.parents}
    graphs = list(filter(is_graph, artifacts))
    for finding, traces in alike.items():
        keys = {key for trace in traces for key in trace.parents} - wanted
        yield finding, [*traces, *(graph for graph in graphs if graph.key in keys)]
    names = {found.name for found in artifacts if traced.FILE in found.files}
    if untraced := [graph for graph in graphs if graph.name not in names]:
        reason = "the recording does not say which files it came from"
        yield Finding(f"the traced source of {_names(untraced)}", "unchecked", reason), untraced


def of_the_environment(artifacts: list[Artifact]) -> Findings:
    """Hundreds of artifacts may share one package."""
    packages, pythons = defaultdict(list), defaultdict(list)
    for artifact in artifacts:
        for package in artifact.packages.items():
            packages[package].append(artifact)
        if artifact.python:
            pythons[artifact.python].append(artifact)
    for (name, version), users in sorted(packages.items()):
        yield _check_package(f"{name} {version}, for {_names(users)}", name, version), users
    for python, users in sorted(pythons.items()):
        yield _check_python(f"Python {python}, for {_names(users)}", python), users


def _names(artifacts: list[Artifact]) -> str:
    return listed({artifact.name for artifact in artifacts})


def _check_package(subject: str, name: str, version: str) -> Finding:
    try:
        installed = importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return Finding(subject, "unchecked", f"{name} is not installed")
    if installed != version:
        return Finding(subject, "changed", f"{name} {installed} is installed")
    return Finding(subject, "unchanged")


def _check_python(subject: str, python: str) -> Finding:
    if (running := running_python()) != python:
        return Finding(subject, "changed", f"this Python is {running}")
    return Finding(subject, "unchanged")


class _Headers:
    """Reads each header once, however many modules include it."""

    def __init__(self) -> None:
        self._folders, self._digest = cache(_package_folders), cache(_file_digest)

    def check(self, subject: str, recorded: dict[str, str]) -> Finding:
        changed, absent = set(), set()
        for path, sha256 in recorded.items():
            package, rest = self._split(path)
            if not (folders := self._folders(package)):
                absent.add(package)
            elif next(filter(None, (self._digest(f / rest) for f in folders)), None) != sha256:
                changed.add(path)
        if changed:
            verb = "differs or is gone" if len(changed) == 1 else "differ or are gone"
            return Finding(subject, "changed", f"{listed(changed)} {verb}")
        if absent:
            return Finding(subject, "unchecked", f"no installed package has {listed(absent)}")
        return Finding(subject, "unchanged")

    def _split(self, path: str) -> tuple[str, str]:
        """The folder that one distribution installs, and the rest of the path."""
        parts = path.split("/")
        # A namespace package, such as `nvidia`, may be here for the sake of another distribution.
        regular = any((folder / "__init__.py").is_file() for folder in self._folders(parts[0]))
        depth = 1 if regular or len(parts) < 3 else 2
        return "/".join(parts[:depth]), "/".join(parts[depth:])


def _package_folders(package: str) -> list[Path]:
    top, _, inner = package.partition("/")
    folders = [Path(entry, top) for entry in sys.path]
    with suppress(ValueError):  # an editable install is on no path
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        if spec and spec.submodule_search_locations:
            folders = list(map(Path, spec.submodule_search_locations))
    return [folder / inner for folder in folders if (folder / inner).exists()]


def _file_digest(path: Path) -> str | None:
    return digest(path.read_bytes()) if path.is_file() else None
