"""Fetches the compilers of a flavour, once for each machine, and checks their versions."""

import asyncio
import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt._shared.settings import setting
from sgl_prebuilt.build.pythons import why_unfit
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import Flavour, Matrix


@dataclass(frozen=True)
class CudaToolchain:
    root: Path
    #: The host compiler: nvcc preprocesses with it, and CMake builds the launcher with it.
    cxx: Path
    version: str

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    @property
    def ptxas(self) -> Path:
        return self.root / "bin" / "ptxas"

    @property
    def demangler(self) -> str:
        beside_compiler = self.cxx.with_name(self.cxx.name[: -len("g++")] + "c++filt")
        return str(beside_compiler) if beside_compiler.is_file() else "c++filt"

    @property
    def include(self) -> Path:
        for header in (self.root / "include/cuda.h", *self.root.glob("targets/*/include/cuda.h")):
            if header.is_file():
                return header.parent
        raise BuildError(f"{self.root} has no cuda.h")


@dataclass(frozen=True)
class TritonToolchain:
    #: A folder for PYTHONPATH that holds this Triton.
    path: Path
    version: str


def cuda_toolchain(matrix: Matrix, flavour: Flavour) -> CudaToolchain:
    """The CUDA in SGL_PREBUILT_CUDA_HOME, or else conda-forge's. Never the one on PATH."""
    if home := setting("SGL_PREBUILT_CUDA_HOME"):
        root = Path(home).resolve()
    else:
        specs = [
            f"cuda-version={flavour.cuda}",
            f"cuda-nvcc=={flavour.nvcc}",
            "cuda-cudart-dev",
            "cuda-cccl",
            f"gxx_{conda_platform()}=={matrix.gxx}",
            f"sysroot_{conda_platform()}={matrix.glibc}",
        ]
        name = f"cuda-{flavour.nvcc}-gxx-{matrix.gxx}-glibc-{matrix.glibc}"
        root = conda_environment(name, specs)

    versions = {tool: _tool_version(root / "bin" / tool) for tool in ("nvcc", "ptxas")}
    for tool, version in versions.items():
        if not version.startswith(f"{flavour.cuda}."):
            raise BuildError(
                f"{flavour.name} needs CUDA {flavour.cuda}, but {root}/bin/{tool} is {version}. "
                "Unset SGL_PREBUILT_CUDA_HOME to let the build fetch the right one."
            )
    bundled = root / "bin" / f"{platform.machine()}-conda-linux-gnu-g++"
    cxx = bundled if bundled.is_file() else shutil.which(os.environ.get("CXX", "g++"))
    if cxx is None:
        raise BuildError(f"{root} brings no C++ compiler and none is on PATH: install g++")
    return CudaToolchain(root, Path(cxx), versions["nvcc"])


def conda_environment(name: str, specs: list[str]) -> Path:
    return fetch_once(name, lambda prefix: _install_from_conda(specs, prefix))


def triton_toolchain(version: str) -> TritonToolchain:
    """The Triton that is installed here, if it is of that version, or else PyPI's."""
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise BuildError(f"{version!r} is not a Triton version such as 3.6.0")
    for installed in importlib.metadata.distributions(name="triton"):
        if installed.version == version:
            return TritonToolchain(Path(str(installed.locate_file(""))), version)
    if reason := why_unfit(version):
        raise BuildError(reason)

    def install(path: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-user"]
        run_tool(
            [*pip, "--only-binary=:all:", "--target", path, f"triton=={version}"],
            f"fetching Triton {version} for Python {platform.python_version()}",
        )

    name = f"triton-{version}-{sys.implementation.cache_tag}"
    return TritonToolchain(fetch_once(name, install), version)


class ToolFailure(BuildError):
    def __init__(self, doing: str, status: int, log: str) -> None:
        how = "failed" if status > 0 else f"was ended by a signal ({signal.strsignal(-status)})"
        super().__init__(f"{doing} {how}:\n{log}".removesuffix(":\n"))
        self.status, self.log = status, log


def run_tool(
    command: Sequence[str | Path],
    doing: str,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    warnings: bool = False,
) -> str:
    """Runs a program to its end and returns its standard output. `warnings` prints its stderr."""
    try:
        result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"{doing}: cannot run {command[0]}: {error.strerror}") from error
    if result.returncode != 0:
        raise ToolFailure(doing, result.returncode, (result.stdout + result.stderr).strip())
    if warnings and result.stderr:
        print(f"{doing}:\n{result.stderr.strip()}", file=sys.stderr)
    return result.stdout


def fetch_once(name: str, install: Callable[[Path], None]) -> Path:
    # A conda prefix cannot be renamed into place, so a file marks a download as complete.
    path = cache_root() / name
    if (path / ".complete").exists():  # without the lock, which another download may hold for long
        return path
    with locked(path.parent):
        if not (path / ".complete").exists():
            print(f"Fetching {name} into {path.parent}", file=sys.stderr, flush=True)
            if path.exists():
                shutil.rmtree(path)
            try:
                install(path)
                (path / ".complete").touch()
            except BaseException:
                shutil.rmtree(path, ignore_errors=True)  # it may be what filled the disk
                raise
    return path


def _install_from_conda(specs: list[str], prefix: Path) -> None:
    require_extra("build", "rattler")
    import rattler

    async def install() -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
        await rattler.install(records, prefix, show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors share no base class
        raise BuildError(
            f"cannot fetch {' '.join(specs)} from conda-forge: {error}\n"
            "To build without it, point SGL_PREBUILT_CUDA_HOME at a CUDA toolkit of that release."
        ) from error


def conda_platform() -> str:
    return {"x86_64": "linux-64"}.get(platform.machine(), f"linux-{platform.machine()}")


def _tool_version(tool: Path) -> str:
    match = re.search(r"\bV(\d+\.\d+\.\d+)", run_tool([tool, "--version"], "checking CUDA"))
    if not match:
        raise BuildError(f"{tool} does not report a CUDA version")
    return match[1]
