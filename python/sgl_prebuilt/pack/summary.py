"""A pack's contents as plain data, by kernel, variant and target."""

from typing import Any

from sgl_prebuilt.pack.reader import Pack


def summarise(pack: Pack) -> dict[str, Any]:
    kernels: dict[str, Any] = {}
    for name, target, unit in pack.units():
        kernel = kernels.setdefault(
            name, {"language": unit.language, "variants": {}, "excluded": {}}
        )
        for variant, entry in unit.variants.items():
            kernel["variants"].setdefault(variant, {})[target] = {
                "constants": entry.constants,
                "options": entry.options,
                "threads": entry.threads,
                "pdl": entry.pdl,
                "registers": entry.registers,
                "shared": entry.static_shared + entry.dynamic_shared,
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
        "targets": manifest.targets,
        "kernels": kernels,
    }
