"""Builds a pack: compiles what is out of date, in parallel, then assembles and audits it."""

import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.compiled import Compiled
from sgl_prebuilt.build.cuda.nvcc import compile_cuda
from sgl_prebuilt.build.declarations import CudaKernel, RecordedKernel, TritonKernel
from sgl_prebuilt.build.jobs import Declared, Job
from sgl_prebuilt.build.options import BuildOptions
from sgl_prebuilt.build.parallel import a_core, compiler_pool
from sgl_prebuilt.build.toolchain import CudaToolchain, cuda_toolchain, triton_toolchain
from sgl_prebuilt.build.triton.lowering import compile_triton
from sgl_prebuilt.build.unit_cache import UnitCache
from sgl_prebuilt.build.variant_lists import collect_jobs
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.artifacts import write_artifacts
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.manifest import MANIFEST_FILE, Manifest, Unit, digest, to_json, unit_file
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.artifacts.section import ArtifactSection


@dataclass(frozen=True)
class Project:
    name: str
    version: str
    kernels: Sequence[Declared]
    launcher_limits: dict[str, int] = field(default_factory=dict)
    #: As for this package's own kernels: a warning of nvcc's fails the build, and so does a symbol
    #: outside the kernel's namespace.
    strict: bool = False
    #: By the kind of compiler. They are copied into the pack as they are.
    artifacts: Mapping[str, ArtifactSection] = field(default_factory=dict)
    #: See Manifest.origins.
    origins: Mapping[str, Any] = field(default_factory=dict)


class Builder:
    def __init__(self, options: BuildOptions) -> None:
        self._options = options

    @cached_property
    def _cuda(self) -> CudaToolchain:
        return cuda_toolchain(self._options.matrix, self._options.flavour)

    def build(self, project: Project, work: Path, output: Path) -> list[Job]:
        """Writes the pack to `output`, and returns the jobs that had to be compiled."""
        targets = self._options.targets if project.kernels else []
        jobs = collect_jobs(project.kernels, targets, project.strict)
        compilers = self._fetch_compilers(jobs)

        with locked(work):
            cache = UnitCache(work, compilers, {kernel.folder for kernel in project.kernels})
            stale = [job for job in jobs if not cache.is_fresh(job)]
            self._compile_all(stale, cache)

            staging = work / "staging"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            names = [target.name for target in targets]
            kernels = _assemble(jobs, cache, staging)
            manifest = Manifest(
                project.name,
                project.version,
                self._options.flavour.name,
                compilers,
                names,
                kernels,
                project.launcher_limits,
                artifacts=_copy_artifacts(project.artifacts, staging),
                origins=dict(project.origins),
            )
            (staging / MANIFEST_FILE).write_bytes(to_json(manifest))
            if problems := audit_pack(Pack(staging)):
                origins = {job.kernel.name: f"{job.declared.origin}: " for job in jobs}
                raise BuildError("\n".join(origins.get(p.split("/")[0], "") + p for p in problems))
            shutil.rmtree(output, ignore_errors=True)
            shutil.move(staging, output)
        return stale

    def _fetch_compilers(self, jobs: list[Job]) -> dict[str, str]:
        """Returns their versions. If there is nothing to compile, nothing is fetched."""
        triton_jobs = [job for job in jobs if isinstance(job.kernel, TritonKernel)]
        if any(job.variants for job in triton_jobs):
            # Before CUDA is fetched, since this Python may be unable to have that Triton.
            triton_toolchain(self._options.triton)
        compilers = {}
        if any(job.variants for job in jobs):
            compilers = {"nvcc": self._cuda.version, "ptxas": self._cuda.version}
        return compilers | ({"triton": self._options.triton} if triton_jobs else {})

    def _compile_all(self, jobs: list[Job], cache: UnitCache) -> None:
        with compiler_pool() as pool:
            running = {pool.submit(self._compile_into, job, cache): job for job in jobs}
            for done, future in enumerate(as_completed(running), 1):
                progress = f"[{done}/{len(jobs)}] {running[future]}, {future.result():.1f} s"
                print(progress, file=sys.stderr, flush=True)

    def _compile_into(self, job: Job, cache: UnitCache) -> float:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="sgl-prebuilt-") as scratch:
            try:
                compiled = self._compile(job, Path(scratch))
            except BuildError as error:
                raise BuildError(f"{job.declared}: {error}") from None
        unit = to_json(_unit(job, compiled))
        files = {**compiled.files, unit_file(job.kernel.name, job.target.name): unit}
        cache.store(job, files, compiled.inputs)
        return time.monotonic() - start

    def _compile(self, job: Job, scratch: Path) -> Compiled:
        if not job.variants:
            return Compiled({}, {}, [])
        if isinstance(job.kernel, CudaKernel):
            with a_core():
                return compile_cuda(job, job.kernel, self._cuda, scratch)
        return compile_triton(job, self._cuda, triton_toolchain(self._options.triton), scratch)


def _unit(job: Job, compiled: Compiled) -> Unit:
    recorded = job.kernel.choices if isinstance(job.kernel, RecordedKernel) else []
    choices = [choice for choice in recorded if choice.variant in compiled.entries]
    return Unit(
        job.kernel.language,
        compiled.entries,
        {**job.excluded, **compiled.misfits},
        compiled.arguments,
        compiled.defaults,
        sorted(choices, key=lambda choice: abs(choice.gpu - job.target.capability)),
        compiled.heuristics,
    )


def _copy_artifacts(sections: Mapping[str, ArtifactSection], folder: Path) -> dict[str, str]:
    digests: dict[str, str] = {}
    for kind, section in sections.items():
        digests |= write_artifacts(folder, {kind: list(section.artifacts.values())}, section.read)
    return digests


def _assemble(jobs: list[Job], cache: UnitCache, folder: Path) -> dict[str, dict[str, str]]:
    """Copies the units into `folder`, and returns their digests by kernel and target."""
    digests: dict[str, dict[str, str]] = {}
    for job in jobs:
        kernel, target = job.kernel.name, job.target.name
        shutil.copytree(cache.folder(job) / target, folder / target, dirs_exist_ok=True)
        unit = (folder / unit_file(kernel, target)).read_bytes()
        digests.setdefault(kernel, {})[target] = digest(unit)
    return digests
