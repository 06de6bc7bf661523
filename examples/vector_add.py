"""The smallest kernel. NumPy arrays live on the host, so this runs in the simulator and needs no GPU."""

import numpy as np

import headrace as triton
import headrace.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


x, y = np.random.default_rng(0).standard_normal((2, 3008), np.float32)
out = np.empty_like(x)
add[(triton.cdiv(x.size, 1024),)](x, y, out, x.size, BLOCK=1024)
np.testing.assert_array_equal(out, x + y)
print("The sums match NumPy's.")
