"""A project as the hooks see it. The builder runs in a process of its own."""

import json
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

PURE_TAG = "py3-none-any"
_BUILDER = Path(__file__).with_name("_builder")


class Built(NamedTuple):
    pack: Path
    #: The widest wheel tag that the pack allows. Only recorded native code narrows it.
    tag: str


class Project:
    def __init__(self, root: Path, name: str) -> None:
        self._arguments = [f"--project={root}", f"--name={name}"]

    @cached_property
    def package(self) -> str:
        """The import name of the package that gets the pack."""
        return str(self._ask("package")["package"])

    @cached_property
    def sources(self) -> list[Path]:
        """The kernels' folders, sources and include folders, and the recordings."""
        return list(map(Path, self._ask("inputs")["paths"]))

    def build(self, version: str, package_folder: Path, editable: bool) -> Built:
        options = f"--version={version}", f"--package-folder={package_folder}"
        answer = self._ask("pack", *options, *["--editable"] * editable)
        return Built(Path(answer["pack"]), answer["tag"])

    def not_shipped(self) -> SystemExit:
        return SystemExit(
            f"sgl-prebuilt: error: the wheel has no package {self.package} to put the kernels in. "
            "Set tool.sgl-prebuilt.package to the name that imports one of its packages."
        )

    def _ask(self, command: str, *options: str) -> Any:
        with tempfile.NamedTemporaryFile() as answer:
            arguments = [command, *self._arguments, *options, f"--answer={answer.name}"]
            if subprocess.run([sys.executable, _BUILDER, *arguments]).returncode:
                raise SystemExit("sgl-prebuilt could not build the kernels; the cause is above")
            return json.load(answer)
