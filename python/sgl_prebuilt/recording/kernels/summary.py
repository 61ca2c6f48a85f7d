"""A recording's kernels, variants and tunings for a reader, and how two recordings differ."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from sgl_prebuilt._shared.messages import counted
from sgl_prebuilt.recording.kernels.section import RecordedFunction, Specialisation, TritonSection

_Difference = tuple[str, Any, Any]


def matching(section: TritonSection, pattern: str) -> list[str]:
    """The sources of the kernels that have this name, in any of the ways that we write one."""
    return [
        source
        for source, kernel in section.kernels.items()
        if any(fnmatchcase(name, pattern) for name in (source, kernel.function, _dotted(kernel)))
    ]


def labels(section: TritonSection) -> dict[str, str]:
    """MODULE.FUNCTION for each kernel, and its source's name too if it has several versions."""
    names = {source: _dotted(kernel) for source, kernel in section.kernels.items()}
    counts = Counter(names.values())
    return {
        source: f"{name} ({source})" if counts[name] > 1 else name
        for source, name in sorted(names.items(), key=lambda item: item[::-1])
    }


def select(section: TritonSection, kernel: str) -> TritonSection | None:
    kernels = {source: section.kernels[source] for source in matching(section, kernel)}
    return replace(section, kernels=kernels) if kernels else None


def describe(section: TritonSection) -> list[str]:
    kernels = section.kernels.values()
    tunings = sum(len(kernel.choices) for kernel in kernels)
    counts = {"kernel": len(kernels), "variant": section.variant_count, "tuning": tunings}
    listed = ", ".join(counted(count, noun) for noun, count in counts.items())
    return [
        f"{listed}, for Triton {section.version}",
        *(
            f"cannot serve some launches of {kernel.function}: they need {feature}"
            for kernel in kernels
            for feature in kernel.unsupported
        ),
    ]


def summarise(section: TritonSection) -> dict[str, Any]:
    kernels = {
        source: {**fields, "distributions": _distributions(section, source)}
        for source, fields in section.to_json()["kernels"].items()
    }
    return {"version": section.version, "notes": describe(section)[1:], "kernels": kernels}


def show(section: TritonSection, in_full: bool) -> list[str]:
    lines = describe(section)
    for source, label in labels(section).items():
        kernel = section.kernels[source]
        facts = [counted(len(kernel.variants), "variant"), counted(len(kernel.choices), "tuning")]
        facts += [f"from {name}" for name in _distributions(section, source)]
        lines += ["", f"{label} ({', '.join(facts)})"]
        shared = _shared(kernel.variants.values())
        if in_full:
            lines += [f"  source {source}", *(f"  every variant has {text}" for text in shared)]
        for name, launch in sorted(kernel.variants.items()):
            lines.append(f"  {_variant(name, launch, shared)} on {_gpus(launch.gpus)}")
        lines += [f"  tuned on sm_{c.gpu} for ({c.key}): {c.config}" for c in kernel.choices]
    return lines


def compare(old: TritonSection | None, new: TritonSection | None) -> list[dict[str, Any]]:
    differences = _differences(old or TritonSection(""), new or TritonSection(""))
    return [{"what": what, "old": a, "new": b} for what, a, b in differences if a != b]


def _differences(old: TritonSection, new: TritonSection) -> Iterator[_Difference]:
    if old.version and new.version:
        yield "triton", old.version, new.version
    # A kernel whose source changed has a new name, and is paired with what it replaced.
    gone = {_dotted(k): source for source, k in old.kernels.items() if source not in new.kernels}
    unpaired = labels(old)
    for source, label in labels(new).items():
        kernel = new.kernels[source]
        earlier = source if source in old.kernels else gone.pop(_dotted(kernel), None)
        if earlier is None:
            yield label, None, "recorded"
            continue
        del unpaired[earlier]
        yield f"{label}: source", earlier, source
        for what, before, after in _kernel_differences(old.kernels[earlier], kernel):
            yield f"{label}: {what}", before, after
    yield from ((label, "recorded", None) for label in unpaired.values())


def _kernel_differences(old: RecordedFunction, new: RecordedFunction) -> Iterator[_Difference]:
    launches = old.variants | new.variants
    shared = _shared(launches.values())
    for name, launch in sorted(launches.items()):
        before, after = (
            _gpus(kernel.variants[name].gpus) if name in kernel.variants else None
            for kernel in (old, new)
        )
        yield f"variant {_variant(name, launch, shared)}", before, after
    was, now = ({(c.gpu, c.key): c.config for c in reversed(k.choices)} for k in (old, new))
    for gpu, key in sorted({*was, *now}):
        yield f"tuning on sm_{gpu} for ({key})", was.get((gpu, key)), now.get((gpu, key))


def _settings(launch: Specialisation) -> list[str]:
    parameters = [f"{name}: {kind}" for name, kind in launch.params.items()]
    values = [
        f"{name}={value.get('expression', value) if isinstance(value, dict) else repr(value)}"
        for name, value in (*launch.constants.items(), *launch.options.items())
    ]
    return [*parameters, *values]


def _shared(launches: Iterable[Specialisation]) -> list[str]:
    first, *others = [_settings(each) for each in launches if not each.unsupported] or [[]]
    common = set(first).intersection(*others)
    return [text for text in first if text in common]


def _variant(name: str, launch: Specialisation, shared: list[str]) -> str:
    """Its name, and what sets it apart from the kernel's other variants."""
    own = [text for text in _settings(launch) if text not in shared]
    own += [f"needs {launch.unsupported}"] if launch.unsupported else []
    return f"{name} ({', '.join(own)})" if own else name


def _gpus(capabilities: Iterable[int]) -> str:
    return " and ".join(f"sm_{gpu}" for gpu in capabilities) or "an unknown GPU"


def _distributions(section: TritonSection, source: str) -> list[str]:
    return sorted({name for _, name in section.provenance.owners([source])} - {""})


def _dotted(kernel: RecordedFunction) -> str:
    return f"{kernel.module}.{kernel.function}"
