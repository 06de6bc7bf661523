"""What the language's functions compute, on each engine."""

import numpy as np
import pytest
import torch
from snippets import define

import headrace as triton
import headrace.language as tl

NAN, INF = float("nan"), float("inf")


def compute(engine, expression, like, **operands):
    """`expression` over whole tensors, as a tensor with the shape and type of `like`."""

    def cells(name, tensor):
        return f"{name}_at + tl.arange(0, {tensor.numel()}).reshape({list(tensor.shape)})"

    lines = [f"{name} = tl.load({cells(name, tensor)})" for name, tensor in operands.items()]
    lines += [f"out = {expression}", f"tl.static_assert(out.shape == {list(like.shape)})"]
    lines += [f"tl.store({cells('out', like)}, out)"]
    head = f"@jit\ndef kernel(out_at, {', '.join(name + '_at' for name in operands)}):"
    kernel = define("\n    ".join([head, *lines]), jit=triton.jit, first=first, collatz=collatz)["kernel"]
    out = torch.zeros(like.shape, dtype=like.dtype, device=engine.device)
    kernel[(1,)](out, *(tensor.contiguous().to(engine.device) for tensor in operands.values()))
    return out.cpu()


def check(engine, expression, wanted, **operands):
    torch.testing.assert_close(compute(engine, expression, wanted, **operands), wanted, rtol=0, atol=0, equal_nan=True)


def whole(*shape, low=-9, high=9, dtype=torch.int32, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@triton.jit
def first(a, b):
    return a


@triton.jit
def collatz(x):
    if x % 2 == 0:
        return x // 2
    return 3 * x + 1


X, Y = whole(4, 8), whole(4, 8, seed=1)


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("x // 2 * 100 + x % 2", X.div(2, rounding_mode="trunc") * 100 + X.fmod(2)),
        ("x >> (y & 3).to(tl.uint32)", X >> (Y & 3)),
        ("x.to(tl.uint8) >> 1", (X & 255) >> 1),
        ("(x > 0 and y > 0) or not x", ((X > 0) & (Y > 0) | (X == 0)).int()),
        ("tl.load(x_at + 31 - tl.arange(0, 32).to(tl.uint32))", X.flatten().flip(0)),
        ("tl.load(x_at + tl.arange(0, 32), tl.arange(0, 32) < 3)", X.flatten() * (torch.arange(32) < 3)),
        ("tl.sort(x)", X.sort().values),
        ("x.sort(0, descending=True)", X.sort(0, descending=True).values),
        ("tl.topk(x, 2)", X.topk(2).values),
        ("tl.topk(x, 1, dim=0)", X.topk(1, 0).values),
        ("tl.bitonic_merge(tl.cat(x.ravel().sort(), y.ravel().sort(descending=True)))",
         torch.cat([X, Y]).flatten().sort().values),
        ("x.flip(0) - tl.flip(y)", X.flip(0) - Y.flip(1)),
        ("tl.interleave(x, y)", torch.stack([X, Y], -1).reshape(4, 16)),
        ("x.reshape(16, 2).split()[1]", X.reshape(16, 2)[:, 1]),
        ("x.reshape(2, 2, 8).permute(2, 0, 1)", X.reshape(2, 2, 8).permute(2, 0, 1)),
        ("x.gather(y & 3, 0)", X.gather(0, (Y & 3).long())),
        ("tl.histogram(x.ravel() & 7, 8, y.ravel() > 0)", torch.bincount(X[Y > 0] & 7, minlength=8).int()),
        ("tl.argmax(x // 4, 1)", X.div(4, rounding_mode="trunc").argmax(1).int()),
        ("x.argmin(None, keep_dims=True)", X.argmin().reshape(1, 1).int()),
        ("tl.cumsum(x, 1, reverse=True)", X.flip(1).cumsum(1).flip(1).int()),
        ("tl.associative_scan(x, 1, first)", X[:, :1].expand(4, 8)),
        ("tl.map_elementwise(collatz, x)", torch.where(X % 2 == 0, X // 2, 3 * X + 1)),
        ("tl.swizzle2d(tl.arange(0, 4)[:, None], tl.arange(0, 2)[None, :], 4, 2, 3)[0]",
         torch.tensor([[0, 1], [2, 0], [1, 2], [3, 3]])),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)  # fmt: skip
def test_integers(engine, expression, wanted):
    check(engine, expression, wanted, x=X, y=Y)


def test_nan_is_dropped_unless_it_is_asked_for(engine):
    x = torch.tensor([NAN, 1.0, 3.0, NAN])
    check(engine, "tl.maximum(x, 2.0)", torch.tensor([2.0, 2.0, 3.0, 2.0]), x=x)
    check(engine, "tl.clamp(x, 0.0, 2.0, tl.PropagateNan.ALL)", torch.tensor([NAN, 1.0, 2.0, NAN]), x=x)
    check(engine, "tl.join(tl.argmax(x, 0), tl.argmin(x, 0))", torch.tensor([2, 1]), x=x)


def test_sorting_loses_no_element(engine):
    x = torch.tensor([0.0, NAN, -0.0, 2.0, -INF, NAN, 2.0, 1.0])
    bits = compute(engine, "tl.sort(x)", x, x=x).view(torch.int32)
    assert sorted(bits.tolist()) == sorted(x.view(torch.int32).tolist())


def test_softmax_works_along_any_axis(engine):
    x = normal(8, 8)
    for expression, axis in (("tl.softmax(x)", 0), ("x.softmax(1)", 1)):
        torch.testing.assert_close(compute(engine, expression, x, x=x), x.softmax(axis))


@pytest.mark.parametrize(("precision", "error"), [("tf32x3", 1e-5), ("bf16x3", 2e-4), ("bf16x6", 1e-5)])
def test_split_precisions_are_accurate_and_keep_infinities(engine, precision, error):
    a, b = normal(16, 32), normal(32, 16, seed=1)
    a[3, 5] = INF
    got = compute(engine, f"tl.dot(a, b, input_precision='{precision}')", a @ b, a=a, b=b)
    torch.testing.assert_close(got.double(), a.double() @ b.double(), rtol=0, atol=error)


@pytest.mark.parametrize("along_k", [True, False])
def test_scaled_dot_decodes_every_fp4_value(engine, along_k):
    codes, b = whole(16, 64, low=0, high=16, dtype=torch.uint8), whole(64, 16, dtype=torch.bfloat16)
    scale = whole(16, 2, low=125, high=130, dtype=torch.uint8)
    scale[2, 1] = 255
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    factors = torch.where(scale == 255, NAN, 2.0 ** (scale.float() - 127)).repeat_interleave(32, 1)
    wanted = (torch.cat([magnitudes, -magnitudes])[codes.long()] * factors) @ b.float()
    a = codes[:, ::2] | codes[:, 1::2] << 4 if along_k else codes[::2] | codes[1::2] << 4
    check(engine, f"tl.dot_scaled(a, s, 'e2m1', b, None, 'bf16', lhs_k_pack={along_k})", wanted, a=a, b=b, s=scale)


def test_philox_gives_the_published_answers(engine):
    """Two of the known-answer vectors of Random123, for Philox 4x32 with 10 rounds."""
    words = "tl.cat(tl.join(*{0}[:2]), tl.join(*{0}[2:]))".format
    zeros = torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    check(engine, words("tl.randint4x(0, 0)"), zeros)
    pi = torch.tensor([0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1])
    check(engine, words("tl.philox(0x299F31D0A4093822, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)"), pi)


def test_wide_seeds_and_offsets_give_the_bits_that_triton_gives(engine):
    check(engine, "tl.rand(-5, 2**40 + 3)", torch.tensor(float.fromhex("0x1.f2269cp-4")))
    counters = ", ".join(f"tl.cast({word}, tl.uint64)" for word in (0, 0, 0, 1))
    check(engine, " ^ ".join(f"tl.philox(7, {counters})[{i}]" for i in range(4)), torch.tensor(0x7F1E4F1D3079AA27))


def test_random_floats_have_their_distributions(engine):
    uniform, bell = (
        compute(engine, f"tl.{kind}(7, tl.arange(0, 2048))", torch.zeros(2048)) for kind in ("rand", "randn")
    )
    assert 0 <= uniform.min() < uniform.max() < 1
    np.testing.assert_allclose([uniform.mean(), uniform.var(), bell.mean(), bell.std()], [0.5, 1 / 12, 0, 1], atol=0.05)


@triton.jit
def shifted_copy(x, out, rows, cols):
    source = tl.make_block_ptr(x, (rows, cols), (cols, 1), (-1, 0), (4, 8), (1, 0))
    target = tl.make_block_ptr(out, (8, 7), (8, 1), (0, 0), (4, 8), (1, 0))
    for _ in range(2):
        tl.store(target, tl.load(source, boundary_check=(0, 1), padding_option="nan"), boundary_check=(1,))
        source, target = tl.advance(source, (4, 0)), target.advance((4, 0))


def test_block_pointers_pad_and_clip(engine):
    x, out, wanted = normal(5, 6), torch.zeros(8, 8, device=engine.device), torch.full((8, 8), NAN)
    shifted_copy[(1,)](x.to(engine.device), out, 5, 6)
    wanted[1:6, :6], wanted[:, 7] = x, 0
    torch.testing.assert_close(out.cpu(), wanted, equal_nan=True)
