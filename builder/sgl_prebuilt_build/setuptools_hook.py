"""Adds the step `build_kernels` to each setuptools project that lists us as a build requirement."""

import shutil
import sys
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools import Command, Distribution

from sgl_prebuilt_build.project import PURE_TAG, Project

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_STEP = ("build_kernels", None)


def add_build_step(distribution: Distribution) -> None:
    """setuptools calls this for every project that it builds where this package is installed."""
    if not _requires_us(Path("pyproject.toml")):
        return
    get_command: Any = distribution.get_command_obj
    run_command = distribution.run_command

    # On the object and not on the class, because a project may bring a `build` class of its own.
    def get_with_step(command: str, create: bool = True) -> Any:
        found = get_command(command, create)
        if command == "build" and found and _STEP not in found.sub_commands:
            vars(found)["sub_commands"] = [*found.sub_commands, _STEP]
        return found

    # Such a class may also ignore its sub-commands. A command that has run does not run again.
    def run_with_step(command: str) -> None:
        run_command(command)
        if command == "build":
            run_command(_STEP[0])

    vars(distribution).update(get_command_obj=get_with_step, run_command=run_with_step)


def _requires_us(file: Path) -> bool:
    if not file.is_file():
        return False
    requires = (
        tomllib.loads(file.read_text("utf-8-sig")).get("build-system", {}).get("requires", ())
    )
    return any(canonicalize_name(Requirement(r).name) == "sgl-prebuilt-build" for r in requires)


class BuildKernels(Command):
    """Follows setuptools' SubCommand protocol."""

    description = "compile the kernels that [tool.sgl-prebuilt] names"
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib: str | None = None
        self._outputs: dict[str, str] = {}

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))
        self._project = Project(Path.cwd(), self.distribution.get_name())

    def run(self) -> None:
        package = self._project.package
        if package not in (self.distribution.packages or ()):
            raise self._project.not_shipped()
        built = Path(str(self.build_lib), *package.split("."))
        source = Path(self._command("build_py").get_package_dir(package))
        folder, version = (
            source if self.editable_mode else built,
            self._command("egg_info").egg_version,
        )
        pack, tag = self._project.build(version, folder, self.editable_mode)
        if not self.editable_mode:
            self._remove_packs_of_earlier_builds(pack)
        files = filter(Path.is_file, pack.rglob("*"))
        self._outputs = {str(built / file.relative_to(folder)): str(file) for file in files}
        wheel: Any = self.distribution.get_command_obj("bdist_wheel", False)
        if wheel and tag != PURE_TAG and not self.distribution.has_ext_modules():
            wheel.get_tag = lambda: tuple(tag.split("-"))

    def get_source_files(self) -> list[str]:
        """For the sdist."""
        root = Path.cwd()
        paths = (path for source in self._project.sources for path in (source, *source.rglob("*")))
        files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
        inside = (path.relative_to(root) for path in files if path.is_relative_to(root))
        return sorted(str(path) for path in inside if ".." not in path.parts)

    def get_outputs(self) -> list[str]:
        return sorted(self._outputs)

    def get_output_mapping(self) -> dict[str, str]:
        return self._outputs if self.editable_mode else {}

    def _remove_packs_of_earlier_builds(self, pack: Path) -> None:
        """setuptools ships whatever its build folder holds, also after `package` has changed."""
        data = self._command("build_py").get_outputs()
        wanted = {Path(file).resolve() for file in (pack / "manifest.json", *data)}
        for manifest in list(Path(str(self.build_lib)).rglob(f"{pack.name}/manifest.json")):
            if manifest.resolve() not in wanted:
                shutil.rmtree(manifest.parent)

    def _command(self, name: str) -> Any:
        return self.get_finalized_command(name)
