"""Someone else's kernels as a wheel: a pack and Python, to run on this package's launcher."""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from pyproject_metadata import StandardMetadata
from wheel.wheelfile import WheelFile

from sgl_prebuilt.build.builder import Builder, Project, select_targets
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.toolchain import cache_root
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.manifest import FIRST_READER
from sgl_prebuilt.pack.reader import PACK_FOLDER, Pack
from sgl_prebuilt.pack.verify import verify_wheel
from sgl_prebuilt.pack.wheel_file import canonical_name

_TAG = "py3-none-any"


@dataclass(frozen=True)
class Distribution:
    metadata: StandardMetadata
    kernels: Sequence[Declared]
    #: The Python package's files, by their paths within it.
    package: Mapping[str, bytes]
    #: For the .dist-info folder, beside those that every wheel has.
    dist_info: Mapping[str, bytes]
    triton: str | None


def import_name(name: str) -> str:
    return canonical_name(name).replace("-", "_")


def build_wheel(distribution: Distribution, cuda: str | None, archs: str, output: Path) -> Path:
    """Builds and verifies the wheel, which appears in `output` whole or not at all."""
    matrix = load_matrix()
    if (cuda := cuda or matrix.default) not in matrix.flavours:
        raise BuildError(f"there is no flavour {cuda!r}; choose from {', '.join(matrix.flavours)}")
    targets = select_targets(matrix.flavours[cuda], archs)
    metadata = distribution.metadata
    metadata = replace(
        metadata,
        version=Version(f"{metadata.version}+{cuda}"),
        dependencies=[Requirement(f"sgl-prebuilt>={FIRST_READER}"), *metadata.dependencies],
    )
    project = Project(metadata.name, str(metadata.version), distribution.kernels)
    package = import_name(metadata.name)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".building-", dir=output) as staging:
        root = Path(staging, "root")
        pack = root / package / PACK_FOLDER
        pack.parent.mkdir(parents=True)
        builder = Builder(matrix, matrix.flavours[cuda], distribution.triton)
        builder.build(project, targets, cache_root() / "units" / f"{package}-{cuda}", pack)
        _report_exclusions(Pack(pack))

        stem = f"{package}-{metadata.version}"
        _write_files(root / package, distribution.package)
        _write_files(root / f"{stem}.dist-info", {**distribution.dist_info, **_standard(metadata)})
        wheel = Path(staging, f"{stem}-{_TAG}.whl")
        os.environ.setdefault("SOURCE_DATE_EPOCH", "315532800")  # equal inputs, equal bytes
        with WheelFile(wheel, "w") as archive:
            archive.write_files(str(root))
        if problems := verify_wheel(wheel).problems:
            raise BuildError("\n".join([f"{wheel.name} failed verification:", *problems]))
        return Path(shutil.move(wheel, output / wheel.name))


def _standard(metadata: StandardMetadata) -> dict[str, bytes]:
    wheel = f"Wheel-Version: 1.0\nGenerator: sgl-prebuilt\nRoot-Is-Purelib: true\nTag: {_TAG}\n"
    return {"METADATA": bytes(metadata.as_rfc822()), "WHEEL": wheel.encode()}


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _report_exclusions(pack: Pack) -> None:
    for kernel, target, unit in pack.units():
        for variant, reason in unit.excluded.items():
            print(f"not for {target}: {kernel}/{variant}: {reason}", file=sys.stderr)
