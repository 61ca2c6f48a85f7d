"""Compiles a Triton kernel in a subprocess, with the flavour's ptxas: a cubin for each variant."""

import json
import math
import os
import sys
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgl_prebuilt.build.compiled import Compiled, make_entry, read_cubin
from sgl_prebuilt.build.declarations import Expression, RecordedVariant, Variant
from sgl_prebuilt.build.jobs import Job
from sgl_prebuilt.build.parallel import a_core, compiler_pool, core_count
from sgl_prebuilt.build.toolchain import CudaToolchain, ToolFailure, TritonToolchain, run_tool
from sgl_prebuilt.build.triton.verdicts import verdict
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.cubin import with_tritons_pointers
from sgl_prebuilt.pack.manifest import Constant, Entry
from sgl_prebuilt.recording.kernels.arithmetic import disagreement

# This very package, whichever may be installed, but with the toolchain's Triton.
_WORKER = """import sys
sys.path[0] = sys.argv[1]
import sgl_prebuilt
sys.path[0] = ""
from sgl_prebuilt.build.triton.worker import main
main()"""
#: With fewer, starting the worker would take longer than its work.
_VARIANTS_TO_A_WORKER = 4


class _Misfit(Exception):
    """A variant compiled, but cannot be shipped for this target."""


def compile_triton(
    job: Job, cuda: CudaToolchain, triton: TritonToolchain, scratch: Path
) -> Compiled:
    # LLVM keeps some settings for the life of its process, so each environment gets its own.
    groups: dict[tuple[tuple[str, str], ...], list[Variant]] = defaultdict(list)
    for variant in job.variants:
        groups[tuple(_recorded_environment(variant).items())].append(variant)
    folders: dict[str, Path] = {}
    misfits: dict[str, str] = {}
    with compiler_pool() as pool:
        running: list[Future[dict[str, str]]] = []
        for settings, variants in groups.items():
            workers = min(core_count(), math.ceil(len(variants) / _VARIANTS_TO_A_WORKER))
            for share in (variants[first::workers] for first in range(workers)):
                (folder := scratch / str(len(running))).mkdir()
                folders |= {variant.name: folder for variant in share}
                env = _environment(cuda, triton, folder) | dict(settings)
                running.append(pool.submit(_lower, job, share, env, folder))
        for worker in running:
            misfits |= worker.result()
    # In the variants' order, whatever the number of cores.
    misfits = {v.name: misfits[v.name] for v in job.variants if v.name in misfits}

    kernel = json.loads((folder / "kernel.json").read_text())
    entries, files = {}, {}
    for variant in (variant for variant in job.variants if variant.name not in misfits):
        try:
            entry, cubin = _entry(job, variant, folders[variant.name], bool(kernel["heuristics"]))
        except _Misfit as misfit:
            if not isinstance(variant, RecordedVariant):
                raise BuildError(f"{variant.name}: {misfit}") from None
            if not _may_not_fit(variant, job):
                advice = f"To build without it, pass --leave-out {variant.name}"
                raise BuildError(f"{variant.name} cannot be served: {misfit}. {advice}") from None
            misfits[variant.name] = str(misfit)
        else:
            entries[variant.name], files[entry.cubin] = entry, cubin
    guessed = {v.name for v in job.variants if isinstance(v, RecordedVariant) and v.is_guess}
    misfits = {name: reason for name, reason in misfits.items() if name not in guessed}
    libraries = {path for variant in job.variants for path in _libraries(job, variant).values()}
    inputs = [Path(file) for file in (*kernel["inputs"], *libraries)]
    described = kernel["arguments"], kernel["defaults"], kernel["heuristics"]
    return Compiled(entries, files, inputs, misfits, *described)


def _entry(job: Job, variant: Variant, scratch: Path, heuristics: bool) -> tuple[Entry, bytes]:
    lowered = json.loads((scratch / f"{variant.name}.result").read_text())
    if feature := lowered.get("unsupported"):
        raise _Misfit(f"it needs {feature}, which a pack cannot provide")
    serves = _launches_served(job, variant, lowered)
    data, cubin = read_cubin(scratch / f"{variant.name}.cubin")
    function = cubin.functions[lowered["symbol"]]
    features = {
        "conditions": serves.get("conditions"),
        "descriptor": lowered["descriptors"],
        "exact_chip": serves and lowered["asks_target"],
        "heuristics": heuristics,
        "tuple": variant.tuple_shapes(),
    }
    entry = make_entry(
        # Warp specialisation adds warps, and expressions now have their values.
        replace(variant, threads=lowered["threads"], constants=lowered["constants"]),
        f"{job.target.name}/{job.kernel.name}.{variant.name}.cubin",
        data,
        lowered["symbol"],
        function,
        options=_stated_options(job, variant),
        dynamic_shared=lowered["shared"],
        params=with_tritons_pointers(lowered["params"], function, lowered["scratch"]),
        requires=[feature for feature, used in features.items() if used],
        scratch=lowered["scratch"],
        tuples=variant.tuple_shapes(),
        descriptors=lowered["descriptors"],
        serves=serves,
    )
    return entry, data


def _launches_served(job: Job, variant: Variant, lowered: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(variant, RecordedVariant):
        return {}
    if lowered["shared"] > job.target.shared_limit:
        raise _Misfit(
            f"it needs {lowered['shared']} bytes of shared memory, "
            f"and {job.target.name} has {job.target.shared_limit}"
        )
    if refusal := lowered["refusal"]:
        if _may_not_fit(variant, job):
            raise _Misfit(refusal)
        raise BuildError(f"{_cannot_vary(variant, job)}. Here {refusal}.")
    steps, ones = lowered["conditions"], {name: 1 for name, _, _ in lowered["params"]}
    may_fail = steps and (variant.varied or disagreement(steps, ones))
    return {**variant.serves, **({"conditions": steps} if may_fail else {})}


def _cannot_vary(variant: RecordedVariant, job: Job) -> str:
    example = f"{getattr(job.kernel, 'function', '')}.{variant.varied[0]}=16,32,64"
    return (
        f"{' or '.join(variant.varied)} cannot be passed at run time. Give such a constexpr a list "
        f"of values instead, as in --vary {example}"
    )


def _lower(job: Job, waiting: list[Variant], env: dict[str, str], scratch: Path) -> dict[str, str]:
    """Runs the worker, and returns the verdict on each recorded variant that does not compile."""
    worker = [sys.executable, "-B", "-c", _WORKER, str(Path(__file__).parents[3])]
    misfits = {}
    # LLVM aborts at some misfits, so the worker is simply started again behind each.
    while waiting:
        (scratch / "request.json").write_text(json.dumps(_request(job, waiting)))
        try:
            with a_core():
                run_tool(worker, f"lowering {job} ({job.source})", cwd=scratch, env=env)
            break
        except ToolFailure as failure:
            waiting = [v for v in waiting if not (scratch / f"{v.name}.result").exists()]
            failed, reason = waiting.pop(0) if waiting else None, verdict(failure)
            if not isinstance(failed, RecordedVariant):
                raise
            if reason is None:
                raise BuildError(
                    f"the compiler gave no verdict, so nothing was excluded or cached. If it "
                    f"crashes again, leave out {job.target.name} with --archs, or the general "
                    f"variants with --exact. {failure}"
                ) from None
            if not _may_not_fit(failed, job):
                advice = f"{_cannot_vary(failed, job)}. " if failed.varied else ""
                raise BuildError(f"{advice}{failure}") from None
            misfits[failed.name] = f"Triton cannot compile it there: {reason}"
    return misfits


def _may_not_fit(variant: Variant, job: Job) -> bool:
    return isinstance(variant, RecordedVariant) and job.target.capability not in variant.gpus


def _recorded_environment(variant: Variant) -> dict[str, str]:
    return dict(variant.environment) if isinstance(variant, RecordedVariant) else {}


def _libraries(job: Job, variant: Variant) -> dict[str, str]:
    return {name: str(job.declared.folder / file) for name, file in variant.extern_libs.items()}


def _request(job: Job, variants: list[Variant]) -> dict[str, Any]:
    return {
        "source": str(job.source),
        "function": getattr(job.kernel, "function", job.kernel.name),
        "capability": job.target.capability,
        "variants": [
            {
                "name": variant.name,
                "symbol": getattr(variant, "symbol", None),
                "params": [(p.name, p.type, p.divisor) for p in variant.params()],
                "tuples": variant.tuple_shapes(),
                "varied": getattr(variant, "varied", ()),
                "constants": dict(variant.constants),
                "expressions": [
                    name for name, value in variant.constants.items() if type(value) is Expression
                ],
                "options": {
                    "num_warps": variant.threads // 32,
                    "num_stages": variant.stages,
                    "enable_fp_fusion": job.kernel.fuse_multiply_add,
                    "num_ctas": variant.cluster[0],
                    "launch_cooperative_grid": variant.cooperative,
                    "extern_libs": _libraries(job, variant),
                    **variant.options,
                },
            }
            for variant in variants
        ],
    }


def _stated_options(job: Job, variant: Variant) -> dict[str, Constant]:
    others = dict(variant.options)
    fuse = others.pop("enable_fp_fusion", job.kernel.fuse_multiply_add)
    libraries = {f"extern_libs.{name}": file for name, file in variant.extern_libs.items()}
    environment = _recorded_environment(variant)
    return {
        "fuse_multiply_add": fuse,
        "stages": variant.stages,
        **others,
        **libraries,
        **environment,
    }


def _environment(cuda: CudaToolchain, triton: TritonToolchain, scratch: Path) -> dict[str, str]:
    """The caller's environment, less every setting that would change what Triton emits."""
    knobs = (
        "TRITON_",
        "MLIR_",
        "LLVM_",
        "PTXAS_",
        "DISABLE_",
        "NVPTX_",
        "ALLOW_LHS_",
        "USE_IR_LOC",
    )
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(knobs)},
        # pip isolates a build through this variable, so its requirements are found there.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(triton.path), os.getenv("PYTHONPATH")])),
        # Left alone, Triton assembles with the ptxas it bundles, of another CUDA release.
        "TRITON_PTXAS_PATH": str(cuda.ptxas),
        "TRITON_PTXAS_BLACKWELL_PATH": str(cuda.ptxas),
        "TRITON_DISABLE_LINE_INFO": "1",  # it would put build paths into the cubins
        "TRITON_ALWAYS_COMPILE": "1",  # its cache knows nothing of some options
        "TRITON_CACHE_DIR": str(scratch / "cache"),
        "TMPDIR": str(scratch),  # it leaves files there when ptxas fails
    }
