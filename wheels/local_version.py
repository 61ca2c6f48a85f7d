"""Appends the flavour to the version of a wheel. An sdist stays untagged."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))

from sgl_prebuilt.build.options import read_options  # noqa: E402
from sgl_prebuilt.errors import BuildError  # noqa: E402
from sgl_prebuilt.pack.flavours import load_matrix  # noqa: E402


class LocalVersion:
    """A dynamic-metadata provider; CMake reads the flavour back from the version it returns."""

    tagged = True

    def build_state(self, build_state: str) -> None:
        self.tagged = build_state != "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], _project: object) -> dict[str, str]:
        if not self.tagged:
            return {"version": settings["release"]}
        try:
            flavour = read_options(load_matrix(ROOT / "wheels/flavours.json")).flavour.name
        except BuildError as error:
            raise SystemExit(f"error: {error}") from None
        return {"version": f"{settings['release']}+{flavour}"}
