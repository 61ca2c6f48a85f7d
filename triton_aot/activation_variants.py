from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import Target, TritonKernel, Variant

#: The elements in 16 bytes.
VECTOR = {"bf16": 8, "fp16": 8, "fp32": 4}


def both_shapes(
    target: Target, form: str, dtype: str, out: str, activation: str = "silu"
) -> Iterator[Variant]:
    """A thread loads 32 bytes in either layout: two vectors of pairs, or a gate and an up."""
    interleaved = form == "interleaved"
    vec, block = (VECTOR[dtype] // 2, 256) if interleaved else (VECTOR[dtype], 128)
    for aligned in (True, False):
        pointer, reads, writes = (
            f"% {n}" if aligned else "" for n in (16, VECTOR[dtype], VECTOR[out])
        )
        yield Variant(
            f"{dtype}_{out}_{form}_{'vector' if aligned else 'general'}",
            f"""out: *{out} {pointer}, input: *{dtype} {pointer}, vectors: i64, row_vectors: i64,
                inner_rows: i64, input_outer: i64 {reads}, input_inner: i64 {reads},
                out_outer: i64 {writes}, out_inner: i64 {writes},
                weights: *void, weights_outer: i64, weight_type: i32""",
            {
                "ACTIVATION": activation,
                "INTERLEAVED": interleaved,
                "WEIGHTED": form in ("interleaved", "halves"),
                "VEC": vec if aligned else 1,
                "BLOCK": block if aligned else 256,
                "PDL": target.has_pdl,
            },
            pdl=target.has_pdl,
        )


def variants(target: Target) -> Iterator[Variant]:
    for dtype, activation in product(VECTOR, ("silu", "gelu", "gelu_tanh")):
        yield from both_shapes(target, activation, dtype, dtype, activation)
    for layout, dtype, out in product(("interleaved", "halves"), VECTOR, VECTOR):
        yield from both_shapes(target, layout, dtype, out)


KERNELS = [TritonKernel("gated_activation", "activation.py", variants, fuse_multiply_add=True)]
