import triton
import triton.language as tl


@triton.jit
def double_tile(out, x):
    # A descriptor that is made on the device lies in the launch's scratch memory.
    tile = tl.make_tensor_descriptor(x, [8, 32], [32, 1], [8, 32]).load([0, 0])
    tl.store(out + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32), 2 * tile)


@triton.jit
def scale(x, half, brain):
    at = x + tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(at, tl.load(at) * half * brain)
