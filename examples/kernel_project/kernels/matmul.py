import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def matmul(
    c: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """c[m, n] = a[m, k] @ b[k, n], all dense and by rows."""
    rows = tl.program_id(0).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    steps = tl.arange(0, TILE_K)
    a += rows * k + steps[None, :]
    b += steps[:, None].to(tl.int64) * n + columns
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, k, TILE_K):
        left = tl.load(a, (rows < m) & (steps[None, :] < k - done), 0)
        right = tl.load(b, (steps[:, None] < k - done) & (columns < n), 0)
        total = tl.dot(left, right, total)
        a += TILE_K
        b += TILE_K * n
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))
