from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import Target, TritonKernel, Variant

VECTOR = {"bf16": 8, "fp16": 8, "fp32": 4}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, activation in product(VECTOR, ("silu", "gelu", "gelu_tanh")):
        for shape, vec, block in (("vector", VECTOR[dtype], 128), ("general", 1, 512)):
            pointer, stride = (
                (f"*{dtype} % 16", f"i64 % {vec}") if vec > 1 else (f"*{dtype}", "i64")
            )
            yield Variant(
                f"{dtype}_{activation}_{shape}",
                f"""out: {pointer}, input: {pointer}, vectors: i64, row_vectors: i64,
                    inner_rows: i64, input_outer: {stride}, input_inner: {stride},
                    out_outer: {stride}, out_inner: {stride}""",
                {"ACTIVATION": activation, "VEC": vec, "BLOCK": block, "PDL": target.has_pdl},
                pdl=target.has_pdl,
            )


KERNELS = [TritonKernel("gated_activation", "activation.py", variants, fuse_multiply_add=True)]
