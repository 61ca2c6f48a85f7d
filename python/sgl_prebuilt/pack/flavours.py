"""Reads the flavour matrix, which wheels/flavours.json states and every wheel carries."""

import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from sgl_prebuilt.pack.targets import TARGETS

INSTALLED_MATRIX = Path(__file__).with_name("flavours.json")


@dataclass(frozen=True)
class Flavour:
    name: str
    nvcc: str
    torch_index: str
    #: The targets that are built by default, by CPU architecture.
    targets: dict[str, list[str]]

    @property
    def cuda(self) -> str:
        return cuda_release(self.name)

    @property
    def local_targets(self) -> list[str]:
        return self.targets.get(platform.machine(), [])

    @property
    def possible_targets(self) -> list[str]:
        """All that its compilers can build for, on any machine."""
        release = tuple(map(int, self.cuda.split(".")))
        return [name for name, target in TARGETS.items() if target.first_cuda <= release]


@dataclass(frozen=True)
class Matrix:
    default: str
    triton: str
    gxx: str
    glibc: str
    #: The oldest driver for each major version of CUDA.
    min_driver: dict[str, int]
    #: For each CPU architecture, its GitHub `runner`, and whether its wheels have ever run.
    cpus: dict[str, dict[str, str | bool]]
    flavours: dict[str, Flavour]


def load_matrix(path: Path = INSTALLED_MATRIX) -> Matrix:
    fields = json.loads(path.read_text())
    flavours = {name: Flavour(name, **entry) for name, entry in fields.pop("flavours").items()}
    return Matrix(**fields, flavours=flavours)


def cuda_release(flavour: str) -> str:
    """'cu129' -> '12.9'."""
    return f"{flavour[2:-1]}.{flavour[-1]}"


def cuda_major(release: str) -> int:
    return int(release.split(".")[0])


def flavour_labels(version: str) -> list[str]:
    """The flavours that its local version names: cu129 in 1.0+cu129.g1a2b3c or 1.0+cu129torch2."""
    return re.findall(r"(?:^|\.)(cu\d{3,}|cu\d+\b)", version.partition("+")[2])
