"""The Triton sources under Triton's interpreter, against the references: CI's view of their logic.

The interpreter rounds bf16 differently from a GPU, so this keeps to fp16 and fp32.
"""

import os
import subprocess
import sys

import pytest

from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.flavours import load_matrix
from wheels.audit import ROOT

PRELUDE = "import torch, sgl_prebuilt as sp\ntorch.manual_seed(0)\n"
SCRIPTS = {
    "activation": """
from activation import gated_activation
x, weights, out = torch.randn(5, 48), torch.rand(5).half(), torch.zeros(5, 24)
for interleaved in (True, False):
    gated_activation[(2,)](out, x, 30, 6, 1, 48, 0, 24, 0, weights, 1, 3,
                           "silu", interleaved, True, 4, 16, False)
    torch.testing.assert_close(out, sp.moe_silu_and_mul(x, weights, None, interleaved))
for name in ("gelu", "gelu_tanh"):
    gated_activation[(2,)](out, x, 30, 6, 1, 48, 0, 24, 0, x, 0, 0,
                           name, False, False, 4, 16, False)
    torch.testing.assert_close(out, getattr(sp, f"{name}_and_mul")(x))
""",
    "moe_alignment": """
from moe_alignment import moe_align_pairs
ids = torch.randint(-1, 7, (9, 3))
for drop in (0, 1):
    ours, reference = ([torch.zeros(n, dtype=torch.int32) for n in (48, 12, 1)] for _ in range(2))
    moe_align_pairs[(1,)](ids, *ours, 3, 3, 27, 6, 4, 0, drop, 32, 16, False)
    sp.moe_align_block_size(ids, 7, 4, *reference, reference[2], False, drop)
    assert all(map(torch.equal, ours, reference))
""",
    "prefill_attention": """
from prefill_attention import prefill_attention
q, (k, v), out = torch.randn(40, 4, 24), torch.randn(2, 20, 8, 2, 24), torch.zeros(40, 4, 24)
table = torch.randperm(21).int().view(3, 7)
lengths, starts = torch.tensor([50, 9, 21]).int(), torch.tensor([0, 19, 19, 40]).int()
prefill_attention[(20,)](out, q, k, v, table, lengths, starts, 96, 24, 96, 24, 384, 48, 24, 7, 24,
                         20, 8, 3, 56, 40, 3, 4, 2, 0.3 * 1.442695041, 32, 16, 16, True, False)
torch.testing.assert_close(out, sp.paged_prefill_attention(q, k, v, table, lengths, starts, 0.3))
""",
    "moe_gemm": """
from moe_gemm import moe_grouped_gemm
x, weights, out = torch.randn(20, 40), torch.randn(3, 50, 40), torch.ones(40, 50)
blocks = sp.moe_align(torch.randint(-1, 3, (20, 2)), 32, 3)
moe_grouped_gemm[(len(blocks[0]) // 32 * 4,)](out, x, weights, *blocks, 50, 40, 2000, 40,
                                              50, 40, 40, 2, 3, 32, 16, 32, 32, False)
torch.testing.assert_close(out, sp.moe_grouped_gemm(x, weights, *blocks, 32, 2))
""",
}


@pytest.mark.toolchain
@pytest.mark.parametrize("source", SCRIPTS)
def test_a_source_matches_its_reference(source):
    path = f"{triton_toolchain(load_matrix().triton).path}:{ROOT / 'triton_aot'}"
    environment = {**os.environ, "PYTHONPATH": path, "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-B", "-c", PRELUDE + SCRIPTS[source]]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
