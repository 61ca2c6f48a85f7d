"""Compiles a Triton kernel in a subprocess, with the flavour's ptxas: a cubin for each variant."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from sgl_prebuilt.build.compiled import Compiled, make_entry
from sgl_prebuilt.build.declarations import Job, Variant
from sgl_prebuilt.build.toolchain import CudaToolchain, TritonToolchain, run_tool
from sgl_prebuilt.pack.cubin import parse_cubin
from sgl_prebuilt.pack.manifest import Constant


def compile_triton(
    job: Job, cuda: CudaToolchain, triton: TritonToolchain, scratch: Path
) -> Compiled:
    (scratch / "request.json").write_text(json.dumps(_request(job)))
    worker = Path(__file__).with_name("triton_worker.py")
    env = _environment(cuda, triton, scratch)
    run_tool([sys.executable, "-B", worker], f"lowering {job} ({job.source})", cwd=scratch, env=env)
    result = json.loads((scratch / "result.json").read_text())

    entries, files = {}, {}
    for variant in job.variants:
        lowered = result["variants"][variant.name]
        file = f"{job.target.name}/{job.kernel.name}.{variant.name}.cubin"
        files[file] = (scratch / f"{variant.name}.cubin").read_bytes()
        function = parse_cubin(files[file]).functions[lowered["symbol"]]
        entries[variant.name] = make_entry(
            replace(variant, threads=lowered["threads"]),  # warp specialisation adds warps
            file,
            files[file],
            lowered["symbol"],
            function,
            options={
                "fuse_multiply_add": job.kernel.fuse_multiply_add,
                "stages": variant.stages,
            },
            dynamic_shared=lowered["shared"],
            # Triton appends scratch pointers, and their number changes between releases.
            hidden_params=len(function.params) - len(variant.params()),
        )
    return Compiled(entries, files, [Path(file) for file in result["inputs"]])


def _request(job: Job) -> dict[str, object]:
    return {
        "source": str(job.source),
        "function": job.kernel.name,
        "capability": job.target.capability,
        "variants": [
            {
                "name": variant.name,
                "params": [
                    (p.name, p.type.replace("void", "i8"), p.divisor) for p in variant.params()
                ],
                "constants": dict(variant.constants),
                "options": _triton_options(job, variant),
            }
            for variant in job.variants
        ],
    }


def _triton_options(job: Job, variant: Variant) -> dict[str, Constant]:
    return {
        "num_warps": variant.threads // 32,
        "num_stages": variant.stages,
        "enable_fp_fusion": job.kernel.fuse_multiply_add,
    }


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
        "TRITON_CACHE_DIR": str(scratch / "cache"),
    }
