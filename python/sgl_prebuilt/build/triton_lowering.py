"""Compiles a Triton kernel in a subprocess, with the flavour's ptxas: a cubin for each variant."""

import json
import os
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgl_prebuilt.build.compiled import Compiled, make_entry, read_cubin
from sgl_prebuilt.build.declarations import Expression, RecordedKernel, RecordedVariant, Variant
from sgl_prebuilt.build.jobs import Job
from sgl_prebuilt.build.toolchain import CudaToolchain, ToolFailure, TritonToolchain, run_tool
from sgl_prebuilt.build.verdicts import REJECTED, verdict
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.manifest import HIDDEN, SCRATCH, Constant


def compile_triton(
    job: Job, cuda: CudaToolchain, triton: TritonToolchain, scratch: Path
) -> Compiled:
    # LLVM keeps some settings for the life of its process, so each environment gets its own.
    groups: dict[tuple[tuple[str, str], ...], list[Variant]] = defaultdict(list)
    for variant in job.variants:
        groups[tuple(_recorded_environment(variant).items())].append(variant)
    misfits: dict[str, str] = {}
    for settings, variants in groups.items():
        env = _environment(cuda, triton, scratch) | dict(settings)
        misfits |= _lower(job, variants, env, scratch)

    entries, files = {}, {}
    for variant in job.variants:
        if variant.name in misfits:
            continue
        lowered = json.loads((scratch / f"{variant.name}.result").read_text())
        if feature := lowered["unsupported"]:
            raise BuildError(unlaunchable(variant.name, feature, job.kernel))
        recorded = isinstance(variant, RecordedVariant)
        if recorded and lowered["shared"] > job.target.shared_limit:
            misfits[variant.name] = (
                f"it needs {lowered['shared']} bytes of shared memory, "
                f"and {job.target.name} has {job.target.shared_limit}"
            )
            continue
        file = f"{job.target.name}/{job.kernel.name}.{variant.name}.cubin"
        files[file], cubin = read_cubin(scratch / f"{variant.name}.cubin")
        function = cubin.functions[lowered["symbol"]]
        # Triton appends pointers, whose number changes between releases. The first is to scratch.
        appended = [HIDDEN] * (len(function.params) - len(variant.params()))
        if lowered["scratch"]:
            appended[0] = SCRATCH
        entries[variant.name] = make_entry(
            # Warp specialisation adds warps, and expressions now have their values.
            replace(variant, threads=lowered["threads"], constants=lowered["constants"]),
            file,
            files[file],
            lowered["symbol"],
            function,
            options=_stated_options(job, variant),
            dynamic_shared=lowered["shared"],
            appended=appended,
            scratch=lowered["scratch"],
            exact_chip=recorded and lowered["asks_target"],
        )
    kernel = json.loads((scratch / "kernel.json").read_text())
    libraries = {path for variant in job.variants for path in _libraries(job, variant).values()}
    inputs = [Path(file) for file in (*kernel["inputs"], *libraries)]
    return Compiled(entries, files, inputs, misfits, kernel["arguments"], kernel["defaults"])


def unlaunchable(subject: str, feature: str, kernel: object) -> str:
    mend = "Write the kernel without it, or leave it to the JIT"
    if isinstance(kernel, RecordedKernel):
        mend = f"Leave it to the JIT with --leave-out {kernel.function}"
    return f"{subject}: it needs {feature}, which a pack cannot provide. {mend}."


def _lower(job: Job, waiting: list[Variant], env: dict[str, str], scratch: Path) -> dict[str, str]:
    """Runs the worker, and returns the verdict on each recorded variant that does not compile."""
    worker = Path(__file__).with_name("triton_worker.py")
    misfits = {}
    # LLVM aborts at some misfits, so the worker is simply started again behind each.
    while waiting:
        (scratch / "request.json").write_text(json.dumps(_request(job, waiting)))
        try:
            doing = f"lowering {job} ({job.source})"
            run_tool([sys.executable, "-B", worker], doing, cwd=scratch, env=env)
            break
        except ToolFailure as failure:
            waiting = [v for v in waiting if not (scratch / f"{v.name}.result").exists()]
            if not waiting or not _may_not_fit(waiting[0], job):
                raise
            if (reason := verdict(failure)) is None:
                raise BuildError(
                    f"the compiler gave no verdict, so nothing was excluded or cached. If it "
                    f"crashes again, leave {job.target.name} out with --archs. {failure}"
                ) from None
            misfits[waiting.pop(0).name] = f"Triton cannot compile it there: {reason}"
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
        "rejected_status": REJECTED,
        "variants": [
            {
                "name": variant.name,
                "symbol": getattr(variant, "symbol", None),
                "params": [
                    (p.name, p.type.replace("void", "i8"), p.divisor) for p in variant.params()
                ],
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
        "PYTHONPATH": str(triton.path),
        # Left alone, Triton assembles with the ptxas it bundles, of another CUDA release.
        "TRITON_PTXAS_PATH": str(cuda.ptxas),
        "TRITON_PTXAS_BLACKWELL_PATH": str(cuda.ptxas),
        "TRITON_DISABLE_LINE_INFO": "1",  # it would put build paths into the cubins
        "TRITON_ALWAYS_COMPILE": "1",  # its cache knows nothing of some options
        "TRITON_CACHE_DIR": str(scratch / "cache"),
        "TMPDIR": str(scratch),  # it leaves files there when ptxas fails
    }
