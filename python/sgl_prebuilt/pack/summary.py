"""A pack's contents as plain data, by kernel, variant and target, and how two packs differ."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from sgl_prebuilt.pack.artifact_summary import compare_artifacts, summarise_artifact
from sgl_prebuilt.pack.artifacts import is_named
from sgl_prebuilt.pack.reader import Pack

_MAX_NAMED = 3


def summarise(pack: Pack, artifacts: str = "*") -> dict[str, Any]:
    """It has all the kernels, and the artifacts of that name."""
    kernels: dict[str, Any] = {}
    for name, target, unit in pack.units():
        kernel = kernels.setdefault(
            name, {"language": unit.language, "variants": {}, "excluded": {}}
        )
        for variant, entry in unit.variants.items():
            kernel["variants"].setdefault(variant, {})[target] = {
                "settings": {
                    **entry.constants,
                    **entry.options,
                    "threads": entry.threads,
                    "pdl": entry.pdl,
                },
                "registers": entry.registers,
                "shared": entry.shared,
                "stack": entry.stack,
                "sha256": entry.sha256,
            }
        for variant, reason in unit.excluded.items():
            kernel["excluded"].setdefault(variant, {})[target] = reason
    manifest = pack.manifest
    return {
        "name": manifest.name,
        "version": manifest.version,
        "flavour": manifest.flavour,
        "format": manifest.format,
        "compilers": manifest.compilers,
        "launcher": manifest.launcher,
        "targets": manifest.targets,
        "kernels": kernels,
        "artifacts": [
            {"kind": kind, **summarise_artifact(found, partial(pack.artifact_file, found))}
            for kind in manifest.artifacts
            for found in pack.artifacts(kind)
            if is_named(found, artifacts)
        ],
    }


def exclusion_lines(exclusions: Iterable[tuple[str, str, str]]) -> Iterator[tuple[str, str, str]]:
    """Each (target, variant, reason), but one line for many variants with the same reason."""
    variants: dict[tuple[str, str], list[str]] = {}
    for target, variant, reason in exclusions:
        variants.setdefault((target, reason), []).append(variant)
    for (target, reason), names in variants.items():
        shown = names if len(names) <= _MAX_NAMED else [f"{names[0]} and {len(names) - 1} more"]
        yield from ((target, name, reason) for name in shown)


def compare(old: dict[str, Any], new: dict[str, Any]) -> list[dict[str, Any]]:
    """What differs between two summaries. A change that variants or targets share is one entry."""
    changes = [
        {"what": what, "old": before, "new": after}
        for what, before, after in _differences(_pack_facts(old), _pack_facts(new))
    ]
    targets = [target for target in old["targets"] if target in new["targets"]]
    for name in sorted(old["kernels"].keys() | new["kernels"].keys()):
        before, after = old["kernels"].get(name), new["kernels"].get(name)
        if before is None or after is None:
            changes.append({"what": name, "old": before and "shipped", "new": after and "shipped"})
            continue
        grouped: dict[str, dict[str, Any]] = {}
        for variant in sorted(_names(before) | _names(after)):
            for target in targets:
                for what, a, b in _variant_changes(before, after, variant, target):
                    change = {"what": f"{name}: {what}", "old": a, "new": b, "where": []}
                    grouped.setdefault(repr(change), change)["where"].append(
                        f"{variant} on {target}"
                    )
        changes += grouped.values()
    return changes + compare_artifacts(old["artifacts"], new["artifacts"])


def _pack_facts(summary: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: summary[key] for key in ("name", "version", "flavour", "targets")},
        **summary["compilers"],
        **{f"launcher: {name}": value for name, value in summary["launcher"].items()},
    }


def _names(kernel: dict[str, Any]) -> set[str]:
    return {*kernel["variants"], *kernel["excluded"]}


def _variant_changes(
    old: dict[str, Any], new: dict[str, Any], variant: str, target: str
) -> list[tuple[str, Any, Any]]:
    before, after = (kernel["variants"].get(variant, {}).get(target) for kernel in (old, new))
    if before is None or after is None:
        states = (
            "shipped" if entry else kernel["excluded"].get(variant, {}).get(target)
            for kernel, entry in ((old, before), (new, after))
        )
        return _differences(*({"variant": state} for state in states))
    code = [] if before["sha256"] == after["sha256"] else [("machine code", "one", "another")]
    return _differences(before["settings"], after["settings"]) + code


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    return [
        (key, old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)
    ]
