"""Compiles a Triton kernel in a subprocess, with the flavour's ptxas: a cubin for each variant."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgl_prebuilt.build.compiled import Compiled, make_entry
from sgl_prebuilt.build.declarations import Expression, RecordedKernel, Variant
from sgl_prebuilt.build.jobs import Job
from sgl_prebuilt.build.toolchain import CudaToolchain, TritonToolchain, run_tool
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.cubin import parse_cubin
from sgl_prebuilt.pack.manifest import Constant

_MAX_REASON = 300


def compile_triton(
    job: Job, cuda: CudaToolchain, triton: TritonToolchain, scratch: Path
) -> Compiled:
    misfits = _lower(job, _environment(cuda, triton, scratch), scratch)
    entries, files = {}, {}
    for variant in job.variants:
        if variant.name in misfits:
            continue
        lowered = json.loads((scratch / f"{variant.name}.result").read_text())
        if feature := lowered["unsupported"]:
            raise BuildError(unlaunchable(variant.name, feature, job.kernel))
        if isinstance(job.kernel, RecordedKernel) and lowered["shared"] > job.target.max_shared:
            misfits[variant.name] = (
                f"it needs {lowered['shared']} bytes of shared memory, "
                f"and {job.target.name} has {job.target.max_shared}"
            )
            continue
        file = f"{job.target.name}/{job.kernel.name}.{variant.name}.cubin"
        files[file] = (scratch / f"{variant.name}.cubin").read_bytes()
        function = parse_cubin(files[file]).functions[lowered["symbol"]]
        entries[variant.name] = make_entry(
            # Warp specialisation adds warps, and expressions now have their values.
            replace(variant, threads=lowered["threads"], constants=lowered["constants"]),
            file,
            files[file],
            lowered["symbol"],
            function,
            options=_stated_options(job, variant),
            dynamic_shared=lowered["shared"],
            # Triton appends scratch pointers, and their number changes between releases.
            hidden_params=len(function.params) - len(variant.params()),
        )
    kernel = json.loads((scratch / "kernel.json").read_text())
    inputs = [Path(file) for file in kernel["inputs"]]
    return Compiled(entries, files, inputs, misfits, kernel["arguments"], kernel["defaults"])


def unlaunchable(subject: str, feature: str, kernel: object) -> str:
    mend = "Write the kernel without it, or leave it to the JIT"
    if isinstance(kernel, RecordedKernel):
        mend = f"Leave it to the JIT with --leave-out {kernel.function}"
    return f"{subject}: it needs {feature}, which a pack cannot provide. {mend}."


def _lower(job: Job, env: dict[str, str], scratch: Path) -> dict[str, str]:
    """Runs the worker, and returns why each misfit of a recorded kernel did not compile."""
    worker = Path(__file__).with_name("triton_worker.py")
    misfits, waiting = {}, job.variants
    # LLVM aborts at some misfits, so the worker is simply started again behind each.
    while waiting:
        (scratch / "request.json").write_text(json.dumps(_request(job, waiting)))
        try:
            doing = f"lowering {job} ({job.source})"
            run_tool([sys.executable, "-B", worker], doing, cwd=scratch, env=env)
            break
        except BuildError as error:
            if not _may_not_fit(job) or not (scratch / "kernel.json").exists():
                raise
            failed, *waiting = (v for v in waiting if not (scratch / f"{v.name}.result").exists())
            misfits[failed.name] = f"Triton cannot compile it there: {_gist(str(error))}"
    return misfits


def _may_not_fit(job: Job) -> bool:
    return isinstance(job.kernel, RecordedKernel) and job.target.capability not in job.kernel.gpus


def _gist(log: str) -> str:
    """One line of a compiler's complaint, with no path of this machine in it."""
    lines = [line.strip() for line in log.splitlines()[1:] if line.strip()]
    from_llvm_or_ptxas = [line for line in lines if re.search(r"ERROR:|error +:", line)]
    line = (from_llvm_or_ptxas or lines[-1:] or ["it crashed"])[0]
    return re.sub(r"/\S*/\S*", "", line)[:_MAX_REASON]


def _request(job: Job, variants: list[Variant]) -> dict[str, Any]:
    return {
        "source": str(job.source),
        "function": getattr(job.kernel, "function", job.kernel.name),
        "capability": job.target.capability,
        "variants": [
            {
                "name": variant.name,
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
                    **variant.options,
                },
            }
            for variant in variants
        ],
    }


def _stated_options(job: Job, variant: Variant) -> dict[str, Constant]:
    others = dict(variant.options)
    fuse = others.pop("enable_fp_fusion", job.kernel.fuse_multiply_add)
    return {"fuse_multiply_add": fuse, "stages": variant.stages, **others}


def _environment(cuda: CudaToolchain, triton: TritonToolchain, scratch: Path) -> dict[str, str]:
    """The caller's environment, less every setting that would change what Triton emits."""
    knobs = ("TRITON_", "MLIR_", "LLVM_", "PTXAS_", "DISABLE_", "NVPTX_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(knobs)},
        "PYTHONPATH": str(triton.path),
        # Left alone, Triton assembles with the ptxas it bundles, of another CUDA release.
        "TRITON_PTXAS_PATH": str(cuda.ptxas),
        "TRITON_PTXAS_BLACKWELL_PATH": str(cuda.ptxas),
        "TRITON_DISABLE_LINE_INFO": "1",  # it would put build paths into the cubins
        "TRITON_ALWAYS_COMPILE": "1",  # its cache knows nothing of some options
        "TRITON_CACHE_DIR": str(scratch / "cache"),
    }
