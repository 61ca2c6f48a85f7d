"""The hook that [tool.hatch.build.targets.wheel.hooks.sgl-prebuilt] switches on."""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from sgl_prebuilt_build.project import PURE_TAG, Project


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "sgl-prebuilt"

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """`version` is hatchling's word for the kind of build: "standard" or "editable"."""
        if strays := [key for key in self.config if not key.startswith(("require-", "enable-"))]:
            raise SystemExit(f"sgl-prebuilt: error: move {strays[0]} to [tool.sgl-prebuilt]")
        if self.target_name != "wheel":
            return
        project, editable = Project(Path(self.root), self.metadata.name), version == "editable"
        package = Path(*project.package.split("."))
        files = self.build_config.builder.recurse_included_files()
        shipped = {Path(file.distribution_path): Path(file.path) for file in files}
        if package / "__init__.py" not in shipped:
            raise project.not_shipped()
        if editable:
            project.build(self.metadata.version, shipped[package / "__init__.py"].parent, editable)
            return
        self._staging = tempfile.TemporaryDirectory(prefix="sgl-prebuilt-")
        pack, tag = project.build(self.metadata.version, Path(self._staging.name), editable)
        # An editable install may have left another pack among the sources.
        stale = (path for path in shipped if path.is_relative_to(package / pack.name))
        self.build_config.build_reserved_paths.update(map(str, stale))
        for file in sorted(filter(Path.is_file, pack.rglob("*"))):
            build_data["force_include"][str(file)] = str(package / file.relative_to(pack.parent))
        if tag != PURE_TAG and not build_data["infer_tag"]:
            build_data.setdefault("tag", tag)
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if hasattr(self, "_staging"):
            self._staging.cleanup()


@hookimpl
def hatch_register_build_hook() -> type[KernelsHook]:
    return KernelsHook
