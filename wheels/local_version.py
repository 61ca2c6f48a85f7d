"""Appends the flavour to the version of a wheel. An sdist stays untagged."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class LocalVersion:
    """A dynamic-metadata provider; CMake reads the flavour back from the version it returns."""

    tagged = True

    def build_state(self, build_state: str) -> None:
        self.tagged = build_state != "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], _project: object) -> dict[str, str]:
        if not self.tagged:
            return {"version": settings["release"]}
        matrix = json.loads(Path(__file__).with_name("flavours.json").read_text())
        flavour = os.environ.get("SGL_PREBUILT_CUDA") or matrix["default"]
        if flavour not in matrix["flavours"]:
            known = ", ".join(matrix["flavours"])
            raise SystemExit(f"SGL_PREBUILT_CUDA: unknown flavour {flavour!r}; choose from {known}")
        return {"version": f"{settings['release']}+{flavour}"}
