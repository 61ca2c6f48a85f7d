"""A pack's second kind of content: files that a program's own compilers made while it was recorded.

Each kind of compiler has an index, `artifacts/KIND.json`. The files lie in folders that are named
after their content, so a file that several artifacts share is stored once.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.pack.manifest import digest, known_fields

_SHA256 = re.compile(r"[0-9a-f]{64}")
_MAX_NAMES = 3
#: Among a graph's `inputs`: the tensors whose values it holds, or why it holds no code.
CONSTANTS, GENERATED_AGAIN = "the constants", "generated at each start, because"
#: Among a trace's `inputs`: why it holds no bytecode.
TRACED_AGAIN = "traced at each start, because"
#: Among an artifact's `inputs`: a digest of what went into it that serving does not compare.
MACHINE = "machine"


@dataclass(frozen=True)
class Recipe:
    """How to compile an artifact again. `{root}` stands for a folder with three others in it.

    `build` is where the commands run, `site` holds the installed packages, and `own` holds the
    program's own files.
    """

    #: Commands, in order. The first word of each is `cc`, `c++`, `nvcc` or `ld`. They do not name
    #: the include and library folders of the CUDA toolkit or of Python.
    steps: list[list[str]]
    #: The SHA-256 of each file under `build` and `own`, whose content the recording holds.
    sources: dict[str, str]
    #: The path in which the commands leave each of the artifact's files.
    outputs: dict[str, str]
    #: The SHA-256 of a JSON file in the recording, with that of each file read under `site`.
    headers: str = ""


@dataclass(frozen=True)
class Artifact:
    name: str
    #: What its kind of compiler looks it up by. Several artifacts may share a key.
    key: str
    #: What asked for it, such as "FlashInfer".
    origin: str
    #: The SHA-256 of each of its files, by name.
    files: dict[str, str] = field(default_factory=dict)
    #: What it was made from, so that a miss can name what has changed.
    inputs: dict[str, str] = field(default_factory=dict)
    #: The version of each distribution that it is tied to.
    packages: dict[str, str] = field(default_factory=dict)
    #: The only Python that can load it, such as "cp312". Empty if any can.
    python: str = ""
    #: The compute capabilities that it has code for, where those are known.
    gpus: list[int] = field(default_factory=list)
    #: Only in a recording: how to rebuild it, or why it cannot be served.
    recipe: Recipe | None = None
    unsupported: str = ""
    #: The CPU that its files have code for, such as "x86_64". Recording it fills this in.
    cpu: str = ""
    #: A digest of what serving does compare. In a merge, the last MACHINE of each slot is kept.
    slot: str = ""
    #: The identities of the stale artifacts that it has taken the place of, the oldest first.
    replaces: list[str] = field(default_factory=list)
    #: The keys of the artifacts that it is a part of. Empty if it stands alone, or is of format 2.
    parents: list[str] = field(default_factory=list)

    @property
    def identity(self) -> str:
        """Two artifacts with the same identity answer the same requests."""
        facts = self.name, self.key, self.inputs, self.packages, self.python, self.unsupported
        machine = sorted(self.gpus), self.cpu
        return digest(json.dumps([*facts, *machine], sort_keys=True).encode())[:24]

    @property
    def label(self) -> str:
        """Tells the user's commands one artifact from others of its name."""
        return f"a{self.identity[:12]}"

    def lacks_parent(self, key: str) -> bool:
        return bool(self.parents) and key not in self.parents

    def contents(self) -> set[str]:
        """The SHA-256 of each file that a recording holds for it."""
        recipe = [*self.recipe.sources.values(), self.recipe.headers] if self.recipe else []
        return {*self.files.values(), *filter(None, recipe)}

    def path_of(self, name: str) -> str:
        """Where one of its files lies in a pack."""
        return f"artifacts/{self.files[name][:24]}/{name.rpartition('/')[2]}"

    def to_json(self) -> dict[str, Any]:
        required = ("name", "key", "origin")
        return {name: v for name, v in asdict(self).items() if v or name in required}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Artifact":
        """Raises ValueError, or whatever reading a malformed dict raises."""
        recipe = fields.get("recipe") and Recipe(**known_fields(Recipe, fields["recipe"]))
        found = cls(**known_fields(cls, fields | {"recipe": recipe or None}))
        texts = [found.name, found.key, found.origin, found.python, found.unsupported]
        texts += [found.cpu, *found.inputs.values(), *found.packages.values()]
        texts += [found.slot, *found.replaces, *found.parents]
        texts += [word for step in recipe.steps for word in step] if recipe else []
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{found.name!r} has a field that is not a string")
        if not all(type(gpu) is int for gpu in found.gpus):
            raise TypeError(f"{found.gpus!r} are not compute capabilities")
        paths = [*found.files, *([*recipe.sources, *recipe.outputs.values()] if recipe else [])]
        for path in paths:
            if not is_plain_path(path):
                raise ValueError(f"{path!r} is not a plain relative path")
        if not all(map(_SHA256.fullmatch, found.contents())):
            raise ValueError(f"{found.name!r} has a malformed SHA-256")
        return found


def superseded(artifacts: Sequence[Artifact]) -> list[bool]:
    """For each, whether another replaces it. If two replace each other, the longer history wins."""
    longest: dict[str, int] = {}
    for found in artifacts:
        for identity in found.replaces:
            longest[identity] = max(longest.get(identity, 0), len(found.replaces))
    return [bool(longest) and longest.get(a.identity, 0) > len(a.replaces) for a in artifacts]


def is_named(artifact: Artifact, pattern: str) -> bool:
    """By its name, its origin or its label. A * matches anything."""
    names = artifact.name, artifact.origin, artifact.label
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def listed(names: Collection[str]) -> str:
    """For a message, which may be about hundreds."""
    more = len(names) - _MAX_NAMES
    return ", ".join(sorted(names)[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")


def index_file(kind: str) -> str:
    return f"artifacts/{kind}.json"


def write_artifacts(
    pack: Path, artifacts: Mapping[str, Sequence[Artifact]], read: Callable[[str], bytes]
) -> dict[str, str]:
    """Returns the manifest's `artifacts`. `read` gives the content that has a SHA-256."""
    digests = {}
    for kind, listed in artifacts.items():
        servable = [replace(found, recipe=None) for found in listed if not found.unsupported]
        for artifact in servable:
            for name, sha256 in artifact.files.items():
                (pack / artifact.path_of(name)).parent.mkdir(parents=True, exist_ok=True)
                (pack / artifact.path_of(name)).write_bytes(read(sha256))
        if servable:
            index = json.dumps([found.to_json() for found in servable], sort_keys=True).encode()
            (pack / index_file(kind)).parent.mkdir(parents=True, exist_ok=True)
            (pack / index_file(kind)).write_bytes(index)
            digests[kind] = digest(index)
    return digests
