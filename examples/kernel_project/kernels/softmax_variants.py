from sgl_prebuilt.build import TritonKernel, Variant

VARIANTS = [
    Variant(
        f"{dtype}_{block}_{kind}",
        f"out: *{dtype} {hint}, x: *{dtype} {hint}, width: i32 {hint}",
        {"BLOCK": block},
        threads=threads,
    )
    for dtype in ("bf16", "fp32")
    for block, threads in ((1024, 128), (4096, 256), (16384, 512))
    for kind, hint in (("aligned", "% 16"), ("general", ""))
]

KERNELS = [TritonKernel("softmax", "softmax.py", VARIANTS, fuse_multiply_add=True)]
