"""One kernel, launched twice. To see why only one launch is pipelined: headrace explain examples/stalled_loop.py"""

import numpy as np

import headrace as triton
import headrace.language as tl


@triton.jit
def transform(x, weights, out, count, N: tl.constexpr):
    cells = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    w = tl.load(weights + cells)
    for i in range(count):
        tile = tl.load(x + i * N * N + cells)
        tl.store(out + i * N * N + cells, tl.dot(tile, w))


random = np.random.default_rng(0)
x, weights = (random.standard_normal(shape).astype(np.float16) for shape in ((4, 64, 64), (64, 64)))
expected = x.astype(np.float32) @ weights.astype(np.float32)
for out in (np.empty_like(x), x):  # the second is in place
    transform[(1,)](x, weights, out, len(x), N=64)
    np.testing.assert_allclose(out, expected, rtol=2e-3, atol=2e-2)
print("Both results match NumPy's.")
