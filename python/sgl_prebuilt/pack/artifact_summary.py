"""Artifacts for a reader, whether a wheel or a recording has them, and how two sets differ."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from sgl_prebuilt.pack.artifacts import GENERATED_AGAIN, Artifact, listed
from sgl_prebuilt.pack.disclosure import disclosed, show_disclosed
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.manylinux import newest_of_each_family
from sgl_prebuilt.pack.needs import needs_of_artifact

Summary = dict[str, Any]

#: More artifacts than this from one origin are shown as a group.
MAX_SHOWN = 8


def summarise_artifact(artifact: Artifact, read: Callable[[str], bytes]) -> Summary:
    """`read` gives the content of one of its files, by name."""
    contents = list(map(read, artifact.files))
    needs = needs_of_artifact(artifact, contents)
    fields = {name: value for name, value in asdict(artifact).items() if name != "recipe"}
    return fields | {
        "label": artifact.label,
        "size": sum(map(len, contents)),
        "holds": disclosed(artifact, contents),
        "needs": {"platform": needs.platform, **asdict(needs)},
    }


def show_artifacts(summaries: Iterable[Summary], in_full: bool) -> list[str]:
    """A paragraph for each artifact or group, with an empty line before it."""
    lines = []
    alone, groups = _grouped(summaries, in_full)
    for found in alone:
        lines += ["", *_paragraph(f"{found['name']} [{found['label']}]", [found], in_full)]
        if in_full:
            inputs = (f"  input {name}: {value}" for name, value in found["inputs"].items())
            lines += [text.replace("\n", "\n    ") for text in inputs]
            lines += [f"  file {name}: {sha256}" for name, sha256 in found["files"].items()]
    for origin, group in groups.items():
        lines += ["", *_paragraph(f"{len(group)} artifacts", group, in_full)]
        names = listed({found["name"] for found in group})
        lines.append(f"  names: {names}; --kernel {origin!r} shows each")
    return lines


def compare_artifacts(old: list[Summary], new: list[Summary]) -> list[dict[str, Any]]:
    """A change that the artifacts of a group share is one entry, with their names as `where`."""
    grouped = {id(f) for side in (old, new) for g in _grouped(side, False)[1].values() for f in g}
    changes: dict[tuple[str, Any, Any], dict[str, Any]] = {}
    for before, after in _pairs(old, new):
        found = after or before
        in_group = id(before) in grouped or id(after) in grouped
        subject = found["origin"] if in_group else f"{found['name']} [{found['label']}]"
        for what, a, b in _differences(before, after, in_group):
            change = {"what": f"{subject}: {what}", "old": a, "new": b}
            change = changes.setdefault((f"{subject}: {what}", a, b), change)
            if in_group:
                change.setdefault("where", []).append(found["name"])
    return list(changes.values())


def _grouped(
    summaries: Iterable[Summary], in_full: bool
) -> tuple[list[Summary], dict[str, list[Summary]]]:
    """Those to show alone, and the others by origin."""
    alone, by_origin = [], defaultdict(list)
    for found in sorted(summaries, key=_order):
        # Modules are never grouped, apart from Triton's launchers, of which there are many.
        if in_full or (found["cpu"] and found["origin"] != "Triton"):
            alone.append(found)
        else:
            by_origin[found["origin"]].append(found)
    groups = {origin: group for origin, group in by_origin.items() if len(group) > MAX_SHOWN}
    alone += [found for o, group in by_origin.items() if o not in groups for found in group]
    return sorted(alone, key=_order), groups


def _order(found: Summary) -> tuple[Any, ...]:
    return found["origin"], found["name"], found["gpus"], found["label"]


def _paragraph(title: str, group: list[Summary], in_full: bool) -> list[str]:
    facts = _facts(group)
    size, gpus = _size(sum(found["size"] for found in group)), facts.pop("GPUs", None)
    heading = f"{title} (from {group[0]['origin']}, {size}{f', for {gpus}' if gpus else ''})"
    lines = [f"{name}: {text}" for name, text in facts.items()]
    lines += show_disclosed([found["holds"] for found in group], in_full)
    if reasons := {found["inputs"].get(GENERATED_AGAIN) for found in group} - {None}:
        lines += [] if in_full else [f"{GENERATED_AGAIN} {listed(reasons)}"]
    return [heading, *(f"  {line}" for line in lines)]


def _facts(group: list[Summary]) -> dict[str, str]:
    needs = [found["needs"] for found in group]
    values = {
        "GPUs": [f"sm_{gpu}" for gpu in sorted({gpu for f in group for gpu in f["gpus"]})],
        "packages": sorted({f"{n} {v}" for f in group for n, v in f["packages"].items()}),
        "Python": sorted({found["python"] for found in group} - {""}),
        "platform": sorted({each["platform"] for each in needs} - {"any"}),
        "symbol versions": newest_of_each_family(v for each in needs for v in each["versions"]),
        "libraries": sorted({library for each in needs for library in each["libraries"]}),
        "RPATH": sorted({path for each in needs for path in each["search_paths"]}),
    }
    return {name: ", ".join(texts) for name, texts in values.items() if texts}


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _pairs(old: list[Summary], new: list[Summary]) -> list[tuple[Summary, Summary]]:
    """Each artifact with the one that it replaces. A side is empty if there is none."""
    pairs = []
    for fields in (("label",), ("origin", "name", "gpus")):
        waiting = defaultdict(list)
        for found in old:
            waiting[repr([found[name] for name in fields])].append(found)
        unpaired = []
        for found in new:
            if earlier := waiting[repr([found[name] for name in fields])]:
                pairs.append((earlier.pop(), found))
            else:
                unpaired.append(found)
        old, new = [found for rest in waiting.values() for found in rest], unpaired
    pairs += [*((found, {}) for found in old), *(({}, found) for found in new)]
    return sorted(pairs, key=lambda pair: _order(pair[1] or pair[0]))


def _differences(old: Summary, new: Summary, in_group: bool) -> Iterator[tuple[str, Any, Any]]:
    if not old or not new:
        yield "artifact", "present" if old else None, "present" if new else None
        return
    before, after = (_facts([found]) | _details(found, in_group) for found in (old, new))
    for what in before | after:
        if before.get(what) != after.get(what):
            hidden = what == "content"  # digests, which would tell the reader nothing
            yield (what, "one", "another") if hidden else (what, before.get(what), after.get(what))


def _details(found: Summary, in_group: bool) -> dict[str, str]:
    """In a group, inputs count as content: each artifact's own would make a line for each."""
    content = [found["files"], found["key"], found["inputs"] if in_group else None]
    inputs = {} if in_group else {f"input {name}": v for name, v in found["inputs"].items()}
    unsupported = {"cannot be served": found["unsupported"]} if found["unsupported"] else {}
    return inputs | unsupported | {"content": digest(json.dumps(content, sort_keys=True).encode())}
