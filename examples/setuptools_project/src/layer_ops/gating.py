import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 2048})], key=["count"])
@triton.jit
def _swish_gate(
    out: tl.tensor, gate: tl.tensor, value: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wide = tl.load(gate + at, at < count).to(tl.float32)
    tl.store(out + at, wide * tl.sigmoid(wide) * tl.load(value + at, at < count), at < count)


def swish_gate(gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    gate, value = (tensor.contiguous() for tensor in torch.broadcast_tensors(gate, value))
    out, count = torch.empty_like(gate), gate.numel()
    _swish_gate[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](out, gate, value, count)
    return out
