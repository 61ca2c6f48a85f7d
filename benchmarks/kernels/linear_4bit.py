"""`fused_linear_4bit` at Llama-3.1-8B's layers, beside cuBLAS with the same weights in bf16."""

from functools import partial

import torch

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.common.timing import Checked, copies_past_l2, device_us, print_machine

SHAPES = (6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336), (8192, 8192)
TOKENS, GROUP_SIZE = (1, 8, 16, 32, 64, 128, 256, 2048), 128


def random_weight(rows: int, width: int) -> sp.PackedWeight:
    codes = torch.randint(16, (rows, width), dtype=torch.uint8, device="cuda")
    scales = randn(rows, width // GROUP_SIZE) / (4 * width**0.5)
    return sp.pack_int4(codes, scales, group_size=GROUP_SIZE)


def compare(rows: int, width: int) -> None:
    weights = [random_weight(rows, width) for _ in range(copies_past_l2(rows * width // 2))]
    plain = [weight.dequantise() for weight in weights[: copies_past_l2(2 * rows * width)]]
    size = weights[0].values.nbytes + weights[0].scales.nbytes
    for tokens in TOKENS:
        x, out = randn(tokens, width), randn(tokens, rows)
        ours = partial(sp.fused_linear_4bit, x, constant_weight=True, out=out)
        with Checked(out, x @ weights[-1].dequantise().T):
            time = device_us([partial(ours, *weight) for weight in weights], 2 * len(weights))
        peer = device_us([partial(torch.mm, x, each.T) for each in plain], 2 * len(plain))
        print(
            f"{rows} x {width}, {tokens:4} tokens: {time:6.1f} us, {size / time / 1e6:.2f} TB/s; "
            f"cuBLAS in bf16 {peer:6.1f} us",
            flush=True,
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    for shape in SHAPES:
        compare(*shape)
