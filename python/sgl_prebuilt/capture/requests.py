"""What a program asks a compiler for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.artifacts.keys import key_of


class Made(NamedTuple):
    """What a compiler made for a request."""

    artifact: Artifact
    #: Of its files, and of those that its recipe reads.
    contents: Sequence[bytes] = ()


@dataclass(frozen=True)
class Request:
    #: The recording's section that it belongs in.
    kind: str
    name: str
    #: What asked for it, such as "Inductor".
    origin: str = ""
    #: All that decides the result. The key and the text of a miss both come from these.
    facts: Mapping[str, str] = field(default_factory=dict)
    packages: Mapping[str, str] = field(default_factory=dict)
    #: Other names that `--allow` knows it by.
    aliases: Sequence[str] = ()
    #: Why no result can be served for it, if none can.
    obstacle: str = ""
    gpus: Sequence[int] = ()
    python: str = ""
    #: For a compiler whose own cache does the looking up: the key that it was given.
    given_key: str = ""
    #: What it is, for a miss, if its name does not show that.
    nature: str = ""
    #: What happens after a miss that the program survives.
    fallback: str = "falling back to the JIT"

    @cached_property
    def key(self) -> str:
        return self.given_key or key_of(self.facts, self.packages)

    def made(self, files: Mapping[str, bytes], *sources: bytes, **fields: Any) -> Made:
        """`sources` are what its recipe reads, and `fields` are further ones of the artifact."""
        digests = {name: digest(data) for name, data in files.items()}
        usual: dict[str, Any] = {"inputs": dict(self.facts), "packages": dict(self.packages)}
        artifact = Artifact(
            self.name,
            self.key,
            self.origin,
            digests,
            python=self.python,
            gpus=list(self.gpus),
            **usual | fields,
        )
        return Made(artifact, [*files.values(), *sources])

    def refused(self, reason: str) -> Made:
        """Stands in a recording for a result that cannot be served."""
        return Made(Artifact(self.name, self.given_key, self.origin, unsupported=reason))


@cache
def version_of(package: str, module: str = "") -> str:
    """As a requirement would name it. Its module, if that has another name, has been imported."""
    import importlib.metadata  # slow
    import sys

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return str(sys.modules[module or package].__version__)
