"""Eight liger-kernel ops, forward and backward: an ordinary Triton program to record.

pip install liger-kernel
sgl-prebuilt record -o kernels.lock -- python examples/liger_step.py
"""

import hashlib
import json
import time

import torch
from liger_kernel import ops

TOKENS, HIDDEN, VOCABULARY = 512, 2048, 32000


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def main() -> None:
    torch.manual_seed(0)
    x, gate, logits = random(TOKENS, HIDDEN), random(TOKENS, HIDDEN), random(TOKENS, VOCABULARY)
    weight, bias, alpha = random(HIDDEN), random(HIDDEN), random(1)
    query, key = random(1, 16, TOKENS, 128), random(1, 4, TOKENS, 128)
    cos, sin = random(1, TOKENS, 128).detach(), random(1, TOKENS, 128).detach()
    labels = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    inputs = [x, gate, logits, weight, bias, alpha, query, key]
    gradients = [torch.randn_like(tensor) for tensor in (x, query, key)]
    torch.cuda.synchronize()

    start = time.perf_counter()
    hidden = ops.LigerRMSNormFunction.apply(x, weight, 1e-6)
    hidden = ops.LigerSiLUMulFunction.apply(hidden, gate.clone())
    hidden = ops.LigerLayerNormFunction.apply(hidden, weight, bias, 1e-6)
    hidden = ops.LigerGELUMulFunction.apply(hidden, gate.clone())
    hidden = ops.LigerDyTFunction.apply(hidden, alpha, weight, bias)  # autotuned
    hidden = ops.LigerSoftmaxFunction.apply(hidden)
    rotated = ops.LigerRopeFunction.apply(query, key, cos, sin)
    loss = ops.LigerCrossEntropyFunction.apply(logits, labels, None)[0]
    outputs = [hidden, *rotated, loss]
    results = [*outputs, *torch.autograd.grad(outputs, inputs, [*gradients, torch.ones_like(loss)])]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    data = b"".join(r.detach().float().cpu().contiguous().numpy().tobytes() for r in results)
    finite = all(bool(result.isfinite().all()) for result in results)
    digest = hashlib.sha256(data).hexdigest()
    print(json.dumps({"seconds": round(seconds, 3), "finite": finite, "sha256": digest}))


if __name__ == "__main__":
    main()
