"""Kernels in other styles, which show whether the compiler's gains come from its analyses or from the other workloads.

python yardstick.py --modules styles
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from attention import LOG2E
from gemm import pointers
from streaming import BLOCKS, gate, moving, norm, normal, softmax
from workload import Problem, add, configs


@triton.jit
def batched_kernel(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Block pointers, and a grid of three axes."""
    top, left, batch = tl.program_id(0) * BM, tl.program_id(1) * BN, tl.program_id(2).to(tl.int64)
    a = tl.make_block_ptr(A + batch * M * K, (M, K), (K, 1), (top, 0), (BM, BK), (1, 0))
    b = tl.make_block_ptr(B + batch * K * N, (K, N), (N, 1), (0, left), (BK, BN), (1, 0))
    c = tl.make_block_ptr(C + batch * M * N, (M, N), (N, 1), (top, left), (BM, BN), (1, 0))
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        acc += tl.dot(tl.load(a, boundary_check=(0, 1)), tl.load(b, boundary_check=(0, 1)))
        a, b = tl.advance(a, (0, BK)), tl.advance(b, (BK, 0))
    tl.store(c, acc.to(tl.bfloat16), boundary_check=(0, 1))


@triton.jit
def tile_of(matrix, rows, cols, height, width):
    return matrix + cols[None, :] + width * rows[:, None], (height > rows)[:, None] & (cols < width)[None, :]


@triton.jit
def gated_kernel(X, Gate, Up, Y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Two products of one left operand, addressed through a helper, and a gate between them."""
    rows, cols = tl.arange(0, BM) + BM * tl.program_id(0), tl.arange(0, BN) + BN * tl.program_id(1)
    gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        ks = tl.arange(0, BK) + k
        x = tl.load(*tile_of(X, rows, ks, M, K))
        gate = tl.dot(x, tl.load(*tile_of(Gate, cols, ks, N, K)).T, gate)
        up = tl.dot(x, tl.load(*tile_of(Up, cols, ks, N, K)).T, up)
    pointers, inside = tile_of(Y, rows, cols, M, N)
    tl.store(pointers, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def scaled_kernel(A, B, ScaleA, ScaleB, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """fp8, with a scale for every BK elements of a row of A, and for every BN x BK block of B."""
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    ks, steps = tl.arange(0, BK), K // BK
    a, b = A + rows[:, None] * K + ks[None, :], B + cols[None, :] * K + ks[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        scale = tl.load(ScaleA + step * M + rows) * tl.load(ScaleB + tl.program_id(1) * steps + step)
        acc += tl.dot(tl.load(a), tl.load(b)) * scale[:, None]
        a += BK
        b += BK
    tl.store(C + rows[:, None] * N + cols[None, :], acc.to(tl.bfloat16))


@triton.jit
def window_kernel(
    Q,
    K,
    V,
    O,
    slopes,
    scale,
    S,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Attention over a sliding window, with heads that share keys, and a bias that grows with distance."""
    head, top = tl.program_id(1), tl.program_id(0) * BM
    rows, ds = top + tl.arange(0, BM), tl.arange(0, D)
    q = tl.load(Q + head * S * D + rows[:, None] * D + ds, rows[:, None] < S)
    keys, slope = head // GROUP * S * D, tl.load(slopes + head)
    out, peak, total = tl.zeros((BM, D), tl.float32), tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    for n in range(max(top - WINDOW, 0), top + BM, BN):
        cols = n + tl.arange(0, BN)
        k = tl.load(K + keys + cols[None, :] * D + ds[:, None], cols[None, :] < S)
        distance = rows[:, None] - cols[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), tl.dot(q, k) * scale - slope * distance, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        v = tl.load(V + keys + cols[:, None] * D + ds, cols[:, None] < S)
        out = out * fade[:, None] + tl.dot(weights.to(tl.bfloat16), v)
        peak = higher
    tl.store(O + head * S * D + rows[:, None] * D + ds, out / total[:, None], rows[:, None] < S)


@triton.jit
def probabilities_kernel(logits, out, log_totals, n, BLOCK: tl.constexpr):
    """The second pass of a cross entropy, over rows that start anywhere."""
    row = tl.program_id(0).to(tl.int64) * n
    log_total = tl.load(log_totals + tl.program_id(0))
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        tl.store(out + row + cols, tl.exp(tl.load(logits + row + cols, cols < n) - log_total), cols < n)


def probabilities(device, rows, n):
    x, out = normal(device, rows, n), normal(device, rows, n)
    log_totals = x.float().logsumexp(1)
    return moving(lambda **o: probabilities_kernel[(rows,)](x, out, log_totals, n, **o),
                  out, lambda: x.float().softmax(1), x)


def batched(device, count, M, N, K):
    a, b, c = normal(device, count, M, K), normal(device, count, K, N), normal(device, count, M, N)

    def run(BM, BN, **options):
        batched_kernel[triton.cdiv(M, BM), triton.cdiv(N, BN), count](a, b, c, M, N, K, BM, BN, **options)

    return Problem(run, [c], lambda: [a.float() @ b.float()], lambda: torch.bmm(a, b), 2 * count * M * N * K)


def gated(device, M, N, K):
    x, weights, y = normal(device, M, K), normal(device, 2 * N, K) * K**-0.5, normal(device, M, N)
    gate, up = (half.clone() for half in weights.split(N))

    def run(BM, BN, **options):
        gated_kernel[triton.cdiv(M, BM), triton.cdiv(N, BN)](x, gate, up, y, M, N, K, BM, BN, **options)

    def reference():
        return [F.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)]

    return Problem(run, [y], reference, lambda: x @ weights.T, 4 * M * N * K)


def scaled(device, M, N, K):
    a, b = (normal(device, rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
    scale_a, scale_b = torch.rand(K // 128, M, device=device), torch.rand(N // 128, K // 128, device=device)
    c, one = normal(device, M, N), torch.ones((), device=device)

    def run(BM, **options):
        scaled_kernel[M // BM, N // 128](a, b, scale_a, scale_b, c, M, N, K, BM, **options)

    def reference():
        whole_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return [(a.float() * scale_a.T.repeat_interleave(128, 1)) @ (b.float() * whole_b).T]

    return Problem(run, [c], reference, lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=c.dtype), 2 * M * N * K)


def window(device, heads, group, S, width):
    D = 128
    q, o, k, v = (normal(device, count, S, D) for count in (heads, heads, heads // group, heads // group))
    slopes = torch.rand(heads, device=device) / 64
    keys, values = (t.repeat_interleave(group, 0)[None, :, :width].contiguous() for t in (k, v))

    def run(BM, **options):
        window_kernel[triton.cdiv(S, BM), heads](q, k, v, o, slopes, LOG2E * D**-0.5, S, width, group, D, BM, **options)

    def reference():
        distance = torch.arange(S, device=device)[:, None] - torch.arange(S, device=device)
        hidden = torch.where((distance >= 0) & (distance < width), 0.0, -torch.inf)
        scores = (q[h].float() @ k[h // group].float().T * D**-0.5 - slopes[h] / LOG2E * distance for h in range(heads))
        return [torch.stack([(s + hidden).softmax(1) @ v[h // group].float() for h, s in enumerate(scores)])]

    # The library has no such attention: it is timed on plain attention with as many keys to a query.
    return Problem(
        run, [o], reference, lambda: F.scaled_dot_product_attention(q[None], keys, values), 4 * heads * S * width * D
    )


TILE = "BM BN BK num_warps num_stages"
add(
    "styles/batched",
    batched,
    (32, 1000, 1024, 1024),
    (2, 130, 272, 80),
    configs(TILE, (128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (128, 128, 64, 4, 3)),
)
add(
    "styles/gated",
    gated,
    (4096, 7168, 4096),
    (136, 144, 208),
    configs(TILE, (128, 128, 64, 8, 3), (128, 128, 64, 8, 4), (128, 64, 64, 4, 3)),
)
add(
    "styles/block scales",
    scaled,
    (4096, 7168, 4096),
    (256, 256, 384),
    configs(TILE, (128, 128, 128, 8, 4), (64, 128, 128, 4, 4), (64, 128, 128, 4, 3)),
)
add(
    "styles/sliding window",
    window,
    (64, 8, 8000, 1024),
    (2, 2, 300, 128),
    configs("BM BN num_warps num_stages", (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)),
)
add(
    "styles/long rows",
    softmax,
    (1024, 100000),
    (2, 40000),
    configs("WAVES STAGES num_warps", (256, 1, 32), (256, 1, 16), (256, 1, 8)),
    "TB/s",
)
add("styles/small tiles", pointers, (8192,) * 3, (144, 272, 208), configs(TILE, (128, 128, 64, 4, 3)))
add("styles/few rows, tall tile", pointers, (16, 14336, 8192, torch.bfloat16, True, False),
    (5, 80, 528, torch.bfloat16, True, False), configs(TILE, (64, 64, 64, 4, 5), (128, 128, 64, 4, 4)))
add("styles/wrapped edges", pointers, (4100, 4000, 4096), (130, 272, 208),
    configs(TILE, (128, 256, 64, 8, 3), (128, 128, 64, 4, 4)))
add("styles/odd depth", pointers, (4096, 4096, 1025, torch.bfloat16, True), (144, 144, 99, torch.bfloat16, True),
    configs(TILE, (128, 128, 64, 8, 3), (128, 128, 32, 4, 4)))
add("styles/odd length", gate, ((1 << 27) + 1,), (5001,), configs(BLOCKS, (1024, 4), (4096, 8)), "TB/s")
add("styles/odd rows", probabilities, (4096, 50257), (3, 9001),
    configs(BLOCKS, (2048, 4), (4096, 8), (32768, 32)), "TB/s")
add("styles/rows of 5000", norm, (32768, 5000), (5, 1000), configs("num_warps", (4,), (8,), (16,)), "TB/s")
add("styles/rows of 5001", norm, (32768, 5001), (5, 1001), configs("num_warps", (4,), (8,), (16,)), "TB/s")
