"""Builds a pack: compiles what is out of date, in parallel, then assembles and audits it."""

import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.compiled import Compiled
from sgl_prebuilt.build.declarations import CudaKernel, RecordedKernel, TritonKernel
from sgl_prebuilt.build.jobs import Declared, Job, collect_jobs
from sgl_prebuilt.build.nvcc import compile_cuda
from sgl_prebuilt.build.toolchain import cuda_toolchain, triton_toolchain
from sgl_prebuilt.build.triton_lowering import compile_triton
from sgl_prebuilt.build.unit_cache import UnitCache
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.flavours import Flavour, Matrix
from sgl_prebuilt.pack.manifest import MANIFEST_FILE, Manifest, Unit, digest, to_json, unit_file
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.targets import TARGETS, Target


@dataclass(frozen=True)
class Project:
    name: str
    version: str
    kernels: Sequence[Declared]
    launcher_limits: dict[str, int] = field(default_factory=dict)


def select_targets(flavour: Flavour, archs: str = "", gpus: Collection[int] = ()) -> list[Target]:
    """The targets that `archs` ("80,90a") names, or else the flavour's and those of `gpus`."""
    possible = flavour.possible_targets
    wanted = {f"sm_{arch.removeprefix('sm_')}" for arch in re.findall(r"[^,;\s]+", archs)}
    if unknown := wanted.difference(possible):
        raise BuildError(
            f"{flavour.name} has no target {', '.join(sorted(unknown))}; "
            f"it has {', '.join(possible)}"
        )
    if not wanted:
        wanted = {*flavour.local_targets, *(n for n in possible if TARGETS[n].capability in gpus)}
    if not wanted:
        raise BuildError(f"{flavour.name} has no default targets on {platform.machine()}")
    targets = [TARGETS[name] for name in possible if name in wanted]
    for gpu in sorted(set(gpus) - {target.capability for target in targets}):
        print(f"warning: {_why_not_built(gpu, flavour)}", file=sys.stderr)
    return targets


def _why_not_built(gpu: int, flavour: Flavour) -> str:
    own = next((target for target in TARGETS.values() if target.capability == gpu), None)
    if own is None:
        cause = "this release has no target for it"
    elif own.name in flavour.possible_targets:
        cause = f"--archs leaves out {own.name}"
    else:
        cause = "it needs a flavour of CUDA {}.{} or later (--cuda)".format(*own.first_cuda)
    return f"the wheel gets no code of its own for the recorded GPU sm_{gpu}, because {cause}"


class Builder:
    def __init__(self, matrix: Matrix, flavour: Flavour, triton_version: str | None = None) -> None:
        self._flavour = flavour
        self._cuda = cuda_toolchain(matrix, flavour)
        self._triton_version = triton_version or matrix.triton

    def build(
        self, project: Project, targets: Sequence[Target], work: Path, output: Path
    ) -> list[Job]:
        """Writes the pack to `output`, and returns the jobs that had to be compiled."""
        jobs = collect_jobs(project.kernels, targets)
        compilers = {"nvcc": self._cuda.version, "ptxas": self._cuda.version}
        if any(isinstance(job.kernel, TritonKernel) for job in jobs):
            compilers["triton"] = self._triton_version

        with locked(work):
            cache = UnitCache(work, compilers, {kernel.folder for kernel in project.kernels})
            stale = [job for job in jobs if not cache.is_fresh(job)]
            self._compile_all(stale, cache)

            staging = work / "staging"
            shutil.rmtree(staging, ignore_errors=True)
            names = [target.name for target in targets]
            kernels = _assemble(jobs, cache, staging)
            manifest = Manifest(
                project.name,
                project.version,
                self._flavour.name,
                compilers,
                names,
                kernels,
                project.launcher_limits,
            )
            (staging / MANIFEST_FILE).write_bytes(to_json(manifest))
            if problems := audit_pack(Pack(staging)):
                origins = {job.kernel.name: f"{job.declared.origin}: " for job in jobs}
                raise BuildError("\n".join(origins.get(p.split("/")[0], "") + p for p in problems))
            shutil.rmtree(output, ignore_errors=True)
            shutil.move(staging, output)
        return stale

    def _compile_all(self, jobs: list[Job], cache: UnitCache) -> None:
        cores = len(os.sched_getaffinity(0))
        pool = ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or cores))
        try:
            running = {pool.submit(self._compile_into, job, cache): job for job in jobs}
            for done, future in enumerate(as_completed(running), 1):
                progress = f"[{done}/{len(jobs)}] {running[future]}, {future.result():.1f} s"
                print(progress, file=sys.stderr, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)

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
            return compile_cuda(job, job.kernel, self._cuda, scratch)
        return compile_triton(job, self._cuda, triton_toolchain(self._triton_version), scratch)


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
    )


def _assemble(jobs: list[Job], cache: UnitCache, folder: Path) -> dict[str, dict[str, str]]:
    """Copies the units into `folder`, and returns their digests by kernel and target."""
    digests: dict[str, dict[str, str]] = {}
    for job in jobs:
        kernel, target = job.kernel.name, job.target.name
        shutil.copytree(cache.folder(job) / target, folder / target, dirs_exist_ok=True)
        unit = (folder / unit_file(kernel, target)).read_bytes()
        digests.setdefault(kernel, {})[target] = digest(unit)
    return digests
