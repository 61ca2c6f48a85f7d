"""How a graph is stored as an artifact (reference/formats.md). Reading one here needs no torch."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace

from sgl_prebuilt.pack.artifacts import GENERATED_AGAIN, Artifact
from sgl_prebuilt.pack.manifest import digest, known_fields

#: The entries of torch's two caches. A graph has no entry if its code is generated at each start.
GRAPH, AUTOGRAD = "graph.pickle", "autograd.pickle"
FACTS = "facts.json"
#: What Inductor found by timing: a kernel's config, or the answer to QUESTION among the inputs.
TUNING, DECISION, QUESTION = "config.pickle", "decision.json", "the question"
#: Between torch's own key and the digest of the further facts.
SEPARATOR = "_"
#: Among the inputs. Entries with one key differ in the sizes that they are valid for.
GUARDS = "the guards"
_BACKEND_HASH = re.compile(rb"'backend_hash': '([0-9A-Fa-f]{64})'")
_VARIABLE = re.compile(rb"os\.environ\['(\w+)'\] = ")


@dataclass(frozen=True)
class Facts:
    """What a graph's key was made from. Any value that could be private is a digest."""

    of_torch: dict[str, str] = field(default_factory=dict)
    #: Empty in a graph of recording format 2.
    further: dict[str, str] = field(default_factory=dict)
    #: A digest of Triton and its ptxas, which Inductor writes into each kernel's source.
    backend_hash: str = ""
    #: The size that each symbol had, by which Inductor chose its kernels.
    hints: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, artifact: Artifact, read: Callable[[str], bytes]) -> "Facts":
        """`read` gives one of its files, by name."""
        if FACTS not in artifact.files:
            return cls(backend_hash=backend_hash_in(read(GRAPH)))
        return cls(**known_fields(cls, json.loads(read(FACTS))))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def is_graph(artifact: Artifact) -> bool:
    return FACTS in artifact.files or GRAPH in artifact.files


def torch_key(key: str) -> str:
    return key.partition(SEPARATOR)[0]


def backend_hash_in(code: bytes) -> str:
    found = _BACKEND_HASH.search(code)
    return found[1].decode() if found else ""


def has_unchecked_entry(artifact: Artifact) -> bool:
    """Recording format 2 stored torch's entries as they were, under torch's own keys."""
    return SEPARATOR not in artifact.key and bool({GRAPH, AUTOGRAD} & artifact.files.keys())


def variables_in(artifact: Artifact, read: Callable[[str], bytes]) -> set[str]:
    """The environment variables whose values such an entry holds."""
    files = artifact.files if has_unchecked_entry(artifact) else ()
    return {name.decode() for file in files for name in _VARIABLE.findall(read(file))}


def without_entry(graph: Artifact, read: Callable[[str], bytes]) -> tuple[Artifact, list[bytes]]:
    """What is still of use: that this graph was recorded. Also returns its contents."""
    facts = Facts.of(graph, read).to_bytes()
    inputs = graph.inputs | {GENERATED_AGAIN: "it was recorded by sgl-prebuilt 0.3"}
    return replace(graph, files={FACTS: digest(facts)}, inputs=inputs), [facts]
