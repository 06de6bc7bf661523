"""A forgotten mask. On a GPU it would quietly overwrite a neighbour; the simulator names the line and the array."""

import numpy as np

import headrace as triton
import headrace.language as tl


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n))


x = np.ones(1000, np.float32)
try:
    double[(4,)](x, np.empty_like(x), x.size, BLOCK=256)
except Exception as error:
    print(f"Caught {type(error).__name__}: {error}")
else:
    raise SystemExit("The stray store went unnoticed.")
