"""A recording's section for one kind of compiler: its artifacts, and their files' content."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.artifacts import MACHINE, Artifact, superseded
from sgl_prebuilt.pack.files import MAX_BINARY_BYTES, is_plain_path
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.needs import needs_of
from sgl_prebuilt.recording.conflicts import AFTER_A_MERGE
from sgl_prebuilt.recording.distributions import stem
from sgl_prebuilt.recording.licences import Licences


@dataclass
class ArtifactSection:
    #: By their identities.
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    #: By SHA-256, deflated and in base64. Each is one line of the file, which git merges well.
    contents: dict[str, str] = field(default_factory=dict)
    #: Of the distributions in the artifacts' `packages`.
    licences: Licences = field(default_factory=Licences)
    #: Each artifact names the versions that it is tied to, so any two sections merge.
    version: str = field(default="", init=False)

    @classmethod
    def of(cls, artifact: Artifact, contents: Iterable[bytes]) -> "ArtifactSection":
        """Raises RecordingError if a recording or a pack could not hold the artifact."""
        given = {digest(data): data for data in contents}
        try:
            Artifact.from_json(artifact.to_json())
            if missing := artifact.contents() - given.keys():
                raise ValueError(f"the content of its file {min(missing)[:12]} is missing")
            cpu = needs_of(given[sha256] for sha256 in artifact.files.values()).cpu
        except (ValueError, TypeError) as error:
            raise RecordingError(str(error)) from None
        encoded = {sha256: _encode(given[sha256]) for sha256 in artifact.contents()}
        return cls(contents=encoded).with_only([replace(artifact, cpu=cpu)])

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ArtifactSection":
        artifacts = {key: Artifact.from_json(found) for key, found in fields["artifacts"].items()}
        for identity, artifact in artifacts.items():
            if identity != artifact.identity:
                raise RecordingError(f"{artifact.name!r:.100} has been edited or damaged")
            if any(sha256 not in fields["contents"] for sha256 in artifact.contents()):
                raise RecordingError(
                    f"a file of {artifact.name!r:.100} is missing. {AFTER_A_MERGE}"
                )
        whole = cls(artifacts, fields["contents"], Licences.from_json(fields))
        section = whole.with_only(artifacts.values())
        for sha256 in section.contents:
            section.read(sha256)
        return section

    @classmethod
    def merged(cls, sections: Sequence["ArtifactSection"]) -> "ArtifactSection":
        contents = {sha256: text for part in sections for sha256, text in part.contents.items()}
        artifacts = (found for part in sections for found in part.artifacts.values())
        licences = Licences()
        for part in sections:
            licences.include(part.licences)
        return cls({}, contents, licences).with_only(artifacts)

    def with_only(self, artifacts: Iterable[Artifact]) -> "ArtifactSection":
        """These artifacts, with those of this section's contents and licences that they need."""
        kept = dict(sorted(_by_identity(_fresh(list(artifacts))).items()))
        needed = sorted({sha256 for found in kept.values() for sha256 in found.contents()})
        contents = {sha256: self.contents[sha256] for sha256 in needed}
        return ArtifactSection(kept, contents, self.licences.only(distributions_of(kept.values())))

    def read(self, sha256: str) -> bytes:
        try:
            deflated = base64.b64decode(self.contents[sha256], validate=True)
            data = zlib.decompressobj().decompress(deflated, MAX_BINARY_BYTES)
        except (ValueError, zlib.error):
            data = None
        if data is None or digest(data) != sha256:
            raise RecordingError(f"the content of its file {sha256[:12]} is damaged")
        return data

    def headers_of(self, artifact: Artifact) -> dict[str, str]:
        """The SHA-256 of each installed file that its recipe reads."""
        if not artifact.recipe or not artifact.recipe.headers:
            return {}
        with suppress(ValueError, RecursionError):
            headers = json.loads(self.read(artifact.recipe.headers))
            if isinstance(headers, dict) and all(map(is_plain_path, headers)):
                return headers
        raise RecordingError(f"the list of the headers of {artifact.name} is malformed")

    def to_json(self) -> dict[str, Any]:
        artifacts = {identity: found.to_json() for identity, found in self.artifacts.items()}
        return {"artifacts": artifacts, "contents": self.contents, **self.licences.to_json()}


def artifact_sections(recording: Mapping[str, object]) -> dict[str, ArtifactSection]:
    return {kind: part for kind, part in recording.items() if isinstance(part, ArtifactSection)}


def distributions_of(artifacts: Iterable[Artifact]) -> dict[str, tuple[str, str]]:
    """Those whose licences a wheel of the artifacts carries: (name, version) by NAME-VERSION."""
    packages = {pair for a in artifacts if not a.unsupported for pair in a.packages.items()}
    return {stem(*pair): pair for pair in packages}


def without_orphans(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """`after`, without the parts of what was removed from `before`, unless others share them."""
    was, left = (
        {a.key for part in artifact_sections(side).values() for a in part.artifacts.values()}
        for side in (before, after)
    )
    return dict(after) | {
        kind: part.with_only(
            found
            for found in part.artifacts.values()
            if left.intersection(found.parents) or was.isdisjoint(found.parents)
        )
        for kind, part in artifact_sections(after).items()
    }


def _by_identity(artifacts: list[Artifact]) -> dict[str, Artifact]:
    """The last of each, as a part of all their parents. If one stood alone, it still does."""
    alike = defaultdict(list)
    for found in artifacts:
        alike[found.identity].append(found)
    for same in alike.values():  # one that was served, and only got another parent, has no recipe
        same.sort(key=lambda found: found.recipe is not None)
    return {
        identity: replace(same[-1], parents=sorted({key for a in same for key in a.parents}))
        if all(found.parents for found in same)
        else replace(same[-1], parents=[])
        for identity, same in alike.items()
    }


def _fresh(artifacts: list[Artifact]) -> list[Artifact]:
    """Without those that were replaced, or that serving could not tell from a later one."""
    stale = superseded(artifacts)
    left = [found for found, is_stale in zip(artifacts, stale, strict=True) if not is_stale]
    if any(stale):  # or a refusal would also replace the module when it can be recorded again
        left = [replace(found, replaces=[]) if found.unsupported else found for found in left]
    last = {found.slot: found.inputs.get(MACHINE) for found in left}
    return [
        found for found in left if not found.slot or last[found.slot] == found.inputs.get(MACHINE)
    ]


def _encode(data: bytes) -> str:
    if len(data) > MAX_BINARY_BYTES:
        raise RecordingError(f"a file has {len(data)} bytes, and the limit is {MAX_BINARY_BYTES}")
    return base64.b64encode(zlib.compress(data)).decode()
