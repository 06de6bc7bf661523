"""Inline assembly and the math library."""

import math

import numpy as np
import pytest
from ir_runner import evaluate, run

from headrace import ir
from headrace.backends.nvidia.numbers.libdevice import library
from headrace.interpret import foreign
from headrace.simulate.errors import PtxSyntaxError

LINKED = {"library": library}


def test_assembly_with_two_results():
    text = '%low, %out = asm "mul.lo.s32 $0, $2, $3; add.s32 $1, $0, 1;", "=r,=r,r,r", (%a, %b), (i32, i32)'
    assert evaluate(text, a=("i32", [2, -3]), b=("i32", [5, 7])).tolist() == [11, -20]


def test_narrow_elements_share_a_register():
    text = '%out = asm "prmt.b32 $0, $1, 0, 0x0123;", "=r,r", (%a), (i8), pack=4'
    assert evaluate(text, a=("i8", [1, 2, 3, -4, 5, 6, 7, 8])).tolist() == [-4, 3, 2, 1, 8, 7, 6, 5]
    text = '%out = asm "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }", "=f,=f,r"'
    assert evaluate(text + ", (%a), (fp32), pack=2", a=("fp16", [1.5, -2, 3, 4])).tolist() == [1.5, -2, 3, 4]


def test_assembly_reaches_memory():
    x = np.array([5], np.int32)
    run('kernel k(%x: *i32) {\nasm "red.global.add.s32 [$0], 2;", "l", (%x), (), pure=false\n}', x)
    assert x[0] == 7


def test_bad_assembly_names_the_line():
    with pytest.raises(ir.CompileError, match="has 2 inputs, but '=r,r' names 1"):
        evaluate('%out = asm "", "=r,r", (%a, %a), (i32)', a=("i32", [1]))
    with pytest.raises(PtxSyntaxError, match=r"(?s)fails in inline assembly.*user\.py:3"):
        evaluate('%out = asm "frob $0;", "=r,r", (%a), (i32) at Location("user.py", 3)', a=("i32", [1]))


def test_functions_that_numpy_lacks_run_as_ptx():
    assert evaluate("%out = extern __nv_popc, (%a), i32", LINKED, a=("i32", [-1, 5])).tolist() == [32, 2]
    assert evaluate("%out = extern __nv_isnanf, (%a), i1", LINKED, a=("fp32", [np.nan, 5])).tolist() == [True, False]
    got = evaluate("%out = extern __nv_tgamma, (%a), fp64", LINKED, a=("fp64", [0.5, 6]))
    np.testing.assert_allclose(got, [math.sqrt(math.pi), 120], rtol=1e-14)
    with pytest.raises(ir.CompileError, match="no library"):
        evaluate("%out = extern __nv_popc, (%a), i32", a=("i32", [1]))


@pytest.mark.parametrize("name", sorted(foreign._IN_NUMPY))
def test_numpys_functions_are_libdevices(name, monkeypatch):
    points = [0.0, -0.0, 0.3, -0.7, 1, -1, 2.5, -3, 40, np.inf, -np.inf, np.nan]
    inputs = {"a": ("fp32", np.repeat(points, len(points))), "b": ("fp32", np.tile(points, len(points)))}
    text = f"%out = extern __nv_{name}f, (%a{', %b' * (getattr(foreign._IN_NUMPY[name], 'nin', 1) - 1)}), fp32"

    quick = evaluate(text, **inputs)
    monkeypatch.setattr(foreign, "_SYMBOLS", {})

    np.testing.assert_allclose(quick, evaluate(text, LINKED, **inputs), rtol=1e-6, atol=1e-37)
