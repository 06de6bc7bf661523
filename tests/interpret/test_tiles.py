"""Ops on whole tiles, and the regions that they run."""

import numpy as np
import pytest
from ir_runner import evaluate

from headrace.simulate.errors import OutOfBoundsError

CUBE = np.random.default_rng(0).integers(-9, 10, (4, 8, 2))

ADD = "combine(%p: i32, %q: i32) {\n%r = binary add, %p, %q\nyield %r\n}"
BRANCHING_MAX = """combine(%p: i32, %q: i32) {
    %less = compare lt, %p, %q
    %r = if %less then { yield %q } otherwise { yield %p }
    yield %r
}"""
LOOPING_GCD = """combine(%p: i32, %q: i32) {
    %g, %z = while (%p, %q) test(%m: i32, %n: i32) {
        %on = cast %n, i1
        yield %on
    } body(%m: i32, %n: i32) {
        %r = binary rem, %m, %n
        yield %n, %r
    }
    %size = unary abs, %g
    yield %size
}"""


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("combine", "ufunc"), [(ADD, np.add), (BRANCHING_MAX, np.maximum), (LOOPING_GCD, np.gcd)])
def test_reductions_and_scans(axis, combine, ufunc):
    a = abs(CUBE) * 6
    assert (evaluate(f"%out = reduce (%a), {axis} {combine}", a=("i32", a)) == ufunc.reduce(a, axis)).all()
    assert (evaluate(f"%out = scan (%a), {axis} {combine}", a=("i32", a)) == ufunc.accumulate(a, axis)).all()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_keeps_the_order_of_its_operands(reverse):
    scales, terms = [2, -1, 3, 1, 2, -2, 1, 3], [1, 5, -2, 7, 0, 3, 4, -6]
    text = f"""%s, %out = scan (%a, %b), 0, {str(reverse).lower()} combine(%a1: i32, %b1: i32, %a2: i32, %b2: i32) {{
        %scale = binary mul, %a1, %a2
        %kept = binary mul, %b1, %a2
        %term = binary add, %kept, %b2
        yield %scale, %term
    }}"""
    wanted, state = [0] * 8, 0
    for i in reversed(range(8)) if reverse else range(8):
        wanted[i] = state = state * scales[i] + terms[i]

    assert evaluate(text, a=("i32", scales), b=("i32", terms)).tolist() == wanted


def test_a_broadcast_tile_counts_each_of_its_elements():
    text = f"%wide = broadcast %a, (2, 16)\n%out = reduce (%wide), 1 {ADD}"
    assert evaluate(text, a=("i32", [[1], [3]])).tolist() == [16, 48]
    assert evaluate(f"%ones = constant 1, i32, (8)\n%out = scan (%ones), 0 {ADD}").tolist() == [*range(1, 9)]


def test_a_map_sees_packs_of_neighbours():
    text = """%out = map (%a, %b), pack=2 body(%a0: i32, %a1: i32, %b0: i32, %b1: i32) {
        %sum = binary add, %a0, %b0
        %seven = constant 7, i32
        yield %sum, %seven
    }"""
    assert evaluate(text, a=("i32", [1, 2, 3, 4]), b=("i32", [10, 20, 30, 40])).tolist() == [11, 7, 33, 7]
    assert evaluate(text, a=("i32", 1), b=("i32", 10)).item() == 11


def test_rearrangements():
    text = "%p = permute %a, (1, 2, 0)\n%r = reshape %p, (32, 2)\n%x, %y = split %r\n%out = join %y, %x"
    assert (evaluate(text, a=("i32", CUBE)) == CUBE.transpose(1, 2, 0).reshape(32, 2)[:, ::-1]).all()


def test_gather():
    index = abs(CUBE[:, :4]) % 8
    got = evaluate("%out = gather %a, %i, 1", a=("i32", CUBE), i=("u8", index))
    assert (got == np.take_along_axis(CUBE, index, 1)).all()
    with pytest.raises(OutOfBoundsError, match="element -1 along an axis of 2"):
        evaluate("%out = gather %a, %i, 0", a=("i32", [1, 2]), i=("i32", [0, -1]))


def test_a_histogram_leaves_out_what_is_masked_or_out_of_range():
    got = evaluate("%out = histogram %a, 4, %m", a=("i32", [0, 3, 3, 3, -1, 4, 1, 1]), m=("i1", [1, 1, 0] + [1] * 5))
    assert got.tolist() == [1, 2, 0, 2]


@pytest.mark.parametrize(("inputs", "sums"), [("fp16", "fp32"), ("fp16", "fp16"), ("bf16", "fp32"), ("i8", "i32")])
def test_a_batch_of_dots(inputs, sums):
    a, b, c = CUBE, CUBE.reshape(4, 2, 8), np.full((4, 8, 8), 3)
    assert (evaluate("%out = dot %a, %b, %c", a=(inputs, a), b=(inputs, b), c=(sums, c)) == a @ b + c).all()


def test_an_integer_dot_wraps():
    assert evaluate("%out = dot %a, %a, %c", a=("i8", [[1]]), c=("i32", [[2**31 - 1]])).item() == -(2**31)


@pytest.mark.parametrize(("tf32", "wanted"), [("true", 1 + 2**-10), ("false", 1 + 2**-9 - 2**-23)])
def test_tf32_truncates(tf32, wanted):
    inputs = {"a": ("fp32", [[1 + 2**-9 - 2**-23]]), "b": ("fp32", [[1]]), "c": ("fp32", [[0]])}
    assert evaluate(f"%out = dot %a, %b, %c, tf32={tf32}", **inputs).item() == wanted


def test_a_dot_that_does_not_accumulate_ignores_even_a_nan():
    inputs = {"a": ("fp32", [[3]]), "c": ("fp32", [[np.nan]]), "on": ("i1", False)}
    assert evaluate("%out = dot %a, %a, %c, accumulate=%on", **inputs).item() == 9
