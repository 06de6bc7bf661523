"""Attention with an online softmax, through tensor descriptors. The kernel explains itself at the end."""

import numpy as np
from headrace.tools.tensor_descriptor import TensorDescriptor

import headrace as triton
import headrace.language as tl


@triton.jit
def attention(Q, K, V, Out, scale, length, BLOCK: tl.constexpr, D: tl.constexpr):
    top = tl.program_id(0) * BLOCK
    q = Q.load([top, 0])
    peak, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    out = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(q, K.load([start, 0]).T) * scale
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        out = tl.dot(weights.to(tl.float16), V.load([start, 0]), out * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    Out.store([top, 0], out / total[:, None])


LENGTH, BLOCK, D = 256, 128, 64
q, k, v, out = np.random.default_rng(0).standard_normal((4, LENGTH, D)).astype(np.float16)
descriptors = [TensorDescriptor.from_tensor(each, [BLOCK, D]) for each in (q, k, v, out)]
kernel = attention[(LENGTH // BLOCK,)](*descriptors, D**-0.5, LENGTH, BLOCK, D, num_warps=8)

weights = np.exp(q.astype(np.float32) @ k.T.astype(np.float32) * D**-0.5)
np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)
print("The output matches NumPy's.\n")
print(kernel.explain())
