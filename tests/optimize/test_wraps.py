"""Loads whose indices wrap become TMA copies at any size, but only if what wraps is never seen."""

import pytest

import headrace as triton
import headrace.language as tl
from headrace.ir.plan import Round
from tests.support.compiling import blank, check, tile, whole

INFERRED = {"infer_boxes": True, "specialize": True}


@triton.jit
def kept_in_bounds(rows, M, HOW: tl.constexpr):
    if HOW == "rem":
        rows = rows % M
    if HOW == "where":
        rows = tl.where(rows < M, rows, 0)
    if HOW == "minimum":
        rows = tl.minimum(rows, M - 1)
    if HOW == "shifted":  # these two change rows that are stored
        rows = tl.where(rows < M, rows + 1, 0) % M
    if HOW == "early":
        rows = tl.minimum(rows, M - 2)
    return rows


@triton.jit
def product(x, w, table, out, M, first, HOW: tl.constexpr = "rem", THEN: tl.constexpr = ""):
    rows, ks = (first + tl.program_id(0)) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    x, out = x - first * 64 * 128, out - first * 64 * 64
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, 128, 64):
        left = tl.load(x + kept_in_bounds(rows, M, HOW)[:, None] * 128 + k + ks)
        acc = tl.dot(left, tl.load(w + k * 64 + tile(64, 64)), acc)
    inside, mask = kept_in_bounds(rows, M, HOW), (rows < M)[:, None]
    if THEN == "scale":
        acc *= tl.load(table + inside)[:, None]
    if THEN == "sum each row":
        acc += tl.sum(acc, 1)[:, None]
    if THEN == "multiply on the left":
        acc = tl.dot(acc.to(tl.float16), tl.load(w + tile(64, 64)))
    if THEN == "store under a loaded mask too":
        mask &= tl.load(table + ks) > 0
    if THEN == "sum each column":
        acc += tl.sum(acc, 0)
    if THEN == "multiply on the right":
        acc = tl.dot(tl.load(w + tile(64, 64)), acc.to(tl.float16))
    if THEN == "transpose":
        acc += acc.T
    if THEN == "reshape":
        acc = acc.reshape(2, 32, 64).permute(1, 0, 2).reshape(64, 64)
    if THEN == "scan":
        acc = tl.cumsum(acc, 0, reverse=True)
    if THEN == "gather":
        acc += tl.load(table + (tl.max(acc, 1).to(tl.int32) & 3))[:, None]
    if THEN == "store a row more":
        mask = (rows <= M)[:, None]
    if THEN == "store either":
        mask |= ks == 0
    if THEN == "store twice":
        tl.store(out + (128 + rows[:, None]) * 64 + ks, acc)
    tl.store(out + rows[:, None] * 64 + ks, acc, mask)


def run(rows=100, **keywords):
    arrays = whole(rows, 128), whole(128, 64), whole(128, dtype="int32", low=0, high=3), blank(256, 64)
    return check(product, *arrays, rows, 0, grid=(2,), **INFERRED, **keywords)


@pytest.mark.parametrize("how", ["rem", "where", "minimum"])
@pytest.mark.parametrize("rows", [100, 112, 128, 5])
def test_any_number_of_rows_is_copied_by_the_same_code(how, rows):
    code = run(rows, HOW=how)

    assert code.done("clipped wrap") and not code.instructions(r"cp\.async\.c[ag]|ld\.global")
    assert not code.refused and not any(isinstance(guard, Round) for guard in code.plan.guards)


@pytest.mark.parametrize("then", ["scale", "sum each row", "multiply on the left", "store under a loaded mask too"])
def test_the_surplus_may_go_wherever_it_stays_in_its_rows(then):
    assert run(THEN=then).done("clipped wrap")


@pytest.mark.parametrize(
    "then",
    [
        *("sum each column", "multiply on the right", "transpose", "reshape", "scan", "gather"),
        *("store a row more", "store either", "store twice"),
    ],
)
def test_a_surplus_that_could_be_seen_is_loaded(then):
    assert not run(THEN=then).done("clipped wrap")


@pytest.mark.parametrize("how", ["shifted", "early"])
def test_an_index_that_differs_within_bounds_is_kept(how):
    assert not run(HOW=how).done("clipped wrap")


@pytest.mark.parametrize(("rows", "is_round"), [(64, True), (128, True), (80, False)])
def test_then_a_remainder_is_copied_only_if_it_wraps_between_tiles(rows, is_round):
    code = run(rows, THEN="store twice")

    assert any(entry.name == "x" for entry in code.plan.tensor_maps) == is_round
    assert any(isinstance(guard, Round) for guard in code.refused) != is_round


def test_a_negative_index_has_another_remainder():
    arrays = whole(128, 128), whole(128, 64), whole(128, dtype="int32"), blank(128, 64)

    assert not check(product, *arrays, 40, -1, grid=(2,), **INFERRED).done("clipped wrap")


@triton.jit
def running_total(x, w, out, M):
    ks, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for back in range(2):
        rows = (1 - back) * 64 + tl.arange(0, 64)
        acc = tl.dot(tl.load(x + (rows % M)[:, None] * 64 + ks), tl.load(w + tile(64, 64)), acc)
        tl.store(out + rows[:, None] * 64 + ks, acc, (rows < M)[:, None])


def test_a_surplus_that_is_carried_to_other_rows_is_loaded():
    code = check(running_total, whole(100, 64), whole(64, 64), blank(128, 64), 100, **INFERRED)

    assert not code.done("clipped wrap")
