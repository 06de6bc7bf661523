"""A matrix product with masked pointer loads. To see how it is pipelined: headrace explain examples/matmul.py"""

import numpy as np

import headrace as triton
import headrace.language as tl


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        ks = k + tl.arange(0, BK)
        x = tl.load(a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K))
        y = tl.load(b + ks[:, None] * N + cols, (ks[:, None] < K) & (cols < N))
        total = tl.dot(x, y, total)
    tl.store(c + rows * N + cols, total.to(tl.float16), (rows < M) & (cols < N))


M, N, K = 200, 128, 256
random = np.random.default_rng(0)
a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((M, K), (K, N)))
c = np.empty((M, N), np.float16)
matmul[triton.cdiv(M, 128), triton.cdiv(N, 128)](a, b, c, M, N, K, BM=128, BN=128, BK=64, num_warps=8, num_stages=4)
np.testing.assert_allclose(c, a.astype(np.float32) @ b.astype(np.float32), rtol=2e-3, atol=2e-2)
print("The product matches NumPy's.")
