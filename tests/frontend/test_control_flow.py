"""Loops, branches and returns: their shape in the IR, and that they mean what they do in Python."""

import random
import textwrap

import pytest
import torch
from snippets import define, lift, value_of

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.frontend import Aggregate, Constexpr, Descriptor, Scalar


def depth(block):
    return max((1 + depth(region) for op in block.ops for region in op.regions), default=0)


def test_a_loop_carries_only_what_changes():
    kernel = lift(
        """
        kept, moved, same = n, (n, n), 7
        for i in range(n):
            if FLAG:
                kept += 1
            moved, same, inner = (moved[0], moved[1] + i), 7, i
        """,
        n="i32",
        FLAG=False,
    )
    (loop,) = kernel.find(ir.For)
    assert [value.name for value in loop.body.args] == ["i", "moved"]


@pytest.mark.parametrize("header", ["for _ in range(n)", "while d.shape[0] < n", "if n > 0"])
def test_a_descriptor_carries_only_the_parts_that_change(header):
    make = "d = tl.make_tensor_descriptor(p, [{}, n], [64, 1], [8, 64])"
    kernel = lift(f"{make.format('n')}\n{header}:\n    {make.format('n + 1')}\nd.load([0, 0])", p="*fp16", n="i32")
    (control,) = [op for op in kernel.body.ops if op.regions]
    (load,) = kernel.find(ir.LoadBox)
    assert control.results == load.extents[:1]
    assert (load.base, ir.constant_of(load.strides[0])) == (kernel.params[0], 64)


def test_range_hints_are_recorded_and_nothing_is_unrolled():
    body = "for i in tl.range(n, num_stages=5, loop_unroll_factor=4, flatten=True, warp_specialize=True):\n  p.store(i)"
    kernel = lift(body, p="*i32", n="i64")
    (loop,) = kernel.find(ir.For)
    assert (loop.num_stages, loop.unroll, loop.flatten, loop.warp_specialize) == (5, 4, True, True)
    assert (loop.index.dtype, len(kernel.find(ir.Store))) == (ir.I64, 1)


def test_a_static_range_has_a_constant_index():
    assert value_of(
        "sizes", "sizes: tl.constexpr = ()\nfor i in tl.static_range(3, 0, -1):\n  sizes += (tl.arange(0, 1 << i),)"
    )[2].shape == (2,)


def test_an_early_return_needs_no_flag():
    kernel = lift("if n < 0:\n    return\ntl.store(p, n)", p="*i32", n="i32")
    (branch,) = kernel.find(ir.If)
    assert (branch.results, branch.then.ops, len(branch.otherwise.find(ir.Store))) == ((), [], 1)


@pytest.mark.parametrize("step", ["if n == i:\n  return", "if n > i:\n  if n % 7 == i:\n    return"])
def test_many_early_returns_neither_copy_code_nor_nest_deeply(step):
    body = f"for i in tl.static_range(300):\n{textwrap.indent(step, '  ')}\n  tl.store(p, i)"
    kernel = lift(body, p="*i32", n="i32")
    assert len(kernel.find(ir.Store)) == 300
    assert depth(kernel.body) < 20


def test_deeply_nested_loops_are_built_once_each():
    visits = []
    body = "".join(f"{' ' * level}for i{level} in range(n):\n" for level in range(18)) + " " * 18 + "n += visit()"
    lift(body, n="i32", names={"visit": tl.core.builtin(lambda: visits.append(1) or 1)})
    assert len(visits) == 1


def test_a_sum_of_thousands_of_terms():
    assert len(lift("tl.store(p, " + " + ".join(["n"] * 800) + ")", p="*i32", n="i32").find(ir.Binary)) == 799


def test_tuples_become_parameters_in_order():
    pair = Aggregate((Scalar(ir.I32, 16), Constexpr(3), Aggregate((Descriptor(ir.F32, (4,)),))), ("n", "k", "rest"))
    kernel = lift("tl.static_assert(t.k == 3)\nt.rest[0].load([t.n])", t=pair)
    assert [param.name for param in kernel.params] == ["t.0", "t.2.0", "t.2.0.extent0"]
    assert kernel.find(ir.Promise)[0].amounts == (16,)


def test_locations_chain_through_calls():
    around = "@jit\ndef outer(x):\n    return inner(x)\n@jit\ndef inner(x, k=2):\n    return 1 + x * k"
    at = lift("outer(n)", n="i32", around=around).find(ir.Binary)[0].location
    assert at.excerpt() == ["return 1 + x * k", "           ^^^^^"]
    assert [at.function, at.caller.function, at.caller.caller.function] == ["inner", "outer", "kernel"]


def random_statements(rng, level, in_loop=False):
    """Statements over `a`, `b` and `x` that mean the same in Python and in a kernel."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        this, that = rng.sample("ab", 2)
        test = f"(x >> {rng.randrange(5)}) & 1 == {that} & 1"
        kind = rng.choice(["set", "if", "if", "else", "for", "while"] if level else ["set"])
        if kind == "set":
            lines.append(f"{this} = ({this} * 3 + {that} + {rng.randrange(9)}) & 255")
            continue
        head = {"for": f"for i in range({that} & 3, 0, -1):", "while": f"while n{level} < 2:"}.get(kind, f"if {test}:")
        inner = random_statements(rng, level - 1, in_loop or kind in ("for", "while"))
        lines += [f"n{level} = x & 1", head, *(f"  {line}" for line in [f"n{level} += 1", *inner])]
        if kind == "else":
            lines += ["else:", *(f"  {line}" for line in random_statements(rng, level - 1, in_loop))]
    return lines + [f"return a + 1000 * {rng.randrange(9)}, b"] * (not in_loop and level < 3 and rng.random() < 0.4)


@pytest.mark.parametrize("seed", range(12))
def test_random_control_flow_means_what_it_does_in_python(engine, seed):
    body = "\n  ".join(["def f(x):", "a, b = x, 5", *random_statements(random.Random(seed), 3), "return b, a"])
    python = define(body + "\n")["f"]
    text = "@jit\ndef kernel(out):\n  x = tl.program_id(0)\n  tl.store(out + 2 * x + tl.arange(0, 2), tl.join(*f(x)))\n"
    out = torch.zeros(32, 2, dtype=torch.int32, device=engine.device)
    define(text, jit=triton.jit, f=triton.jit(python))["kernel"][(32,)](out)
    assert out.tolist() == [list(python(x)) for x in range(32)]


@triton.jit
def count(out, start: tl.uint32, stop, step):
    trips, last = 0, tl.cast(0, tl.int64)
    for i in range(start, stop, step):
        trips, last = trips + 1, i.to(tl.int64)
        stop += 1  # The bounds were read once; and this may start as the constant 1.
    tl.store(out + tl.arange(0, 2), tl.join(trips.to(tl.int64), last))


@pytest.mark.parametrize("bounds", [(9, 1, -3), (0, 1, 1), (2, 9, -1), (2, 9, 4)])
def test_range_is_pythons_even_with_an_unsigned_start(engine, bounds):
    out = torch.zeros(2, dtype=torch.int64, device=engine.device)
    count[(1,)](out, *bounds)
    assert out.tolist() == [len(range(*bounds)), [0, *range(*bounds)][-1]]


@tl.core._aggregate
class Running:
    total: tl.tensor
    weight: tl.constexpr

    @triton.constexpr_function
    def __init__(self, total, weight):
        self.total, self.weight = total, tl.constexpr(weight)

    @triton.jit
    def plus(self, x):
        return Running(self.total + self.weight * x, self.weight)


@triton.jit
def weighted_sum(out, n):
    running = Running(tl.zeros((), tl.int32), 3)
    for i in range(n):
        running = running.plus(i) if i != 2 else running
    tl.store(out, running.total)


def test_a_users_class_goes_through_loops_and_branches(engine):
    out = torch.zeros(1, dtype=torch.int32, device=engine.device)
    weighted_sum[(1,)](out, 5)
    assert out.item() == 3 * (1 + 3 + 4)
