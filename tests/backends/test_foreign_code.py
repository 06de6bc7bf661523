"""Code that the compiler passes on: libdevice, the user's inline assembly, printf and assertions."""

import ctypes
import math
import re

import numpy as np
import pytest
import torch
from laid_out import Program, on_chips, on_one_chip

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.backends.nvidia.numbers import libdevice
from headrace.interpret.numbers import held_as
from headrace.language.extra.libdevice import _TYPES, _listed
from headrace.simulate import TrapError

OVERLOADS = list(_listed())
REFERENCES = {
    **{name: getattr(math, name) for name in ("acos", "atan2", "cbrt", "cos", "erf", "expm1", "fmod", "hypot")},
    **{name: getattr(math, name) for name in ("lgamma", "log1p", "pow", "remainder", "sin", "tan", "tanh")},
    "tgamma": math.gamma,
    "j0": lambda x: torch.special.bessel_j0(torch.tensor(x, dtype=torch.float64)).item(),
    "normcdf": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "ilogb": lambda x: math.frexp(x)[1] - 1,
    "ldexp": math.ldexp,
    "popc": int.bit_count,
    "llround": lambda x: math.floor(x + 0.5),
}


@on_one_chip
@pytest.mark.parametrize("part", range(4))
def test_every_libdevice_function_assembles_and_runs(engine, part):
    """Pasted into a kernel, each gives what the function itself does; and some are also known independently."""
    p, rng, known = Program(1), np.random.default_rng(0), {}
    for name, signature, symbol in OVERLOADS[part::4]:
        *takes, gives = (_TYPES[code].ir for code in signature.replace(":", ""))
        arrays = [
            (rng.uniform(0.1, 0.9, 32) if t.is_float else rng.integers(0, 5, 32)).astype(held_as(t)) for t in takes
        ]
        p.store(p.add(ir.Extern(f"__nv_{symbol}", tuple(map(p.load, arrays, takes)), gives)), symbol)
        if name in REFERENCES:
            known[len(p.arrays) - 1] = list(map(REFERENCES[name], *(array.tolist() for array in arrays)))
    p.assemble("sm_80")
    results = p.check(engine, rtol=1e-4, atol=1e-6)
    for index, expected in known.items():
        np.testing.assert_allclose(results[index], expected, rtol=1e-5, atol=1e-7, err_msg=p.labels[index])


@on_one_chip
@pytest.mark.parametrize(("size", "is_called"), [(64, False), (2048, True)])
def test_a_long_function_on_many_elements_is_called(engine, size, is_called):
    p = Program(1)
    p.store(p.add(ir.Unary("sin", p.load(np.geomspace(0.1, 1e30, size), ir.F32))))
    ptx = p.compile("sm_90")[1]
    assert ("call " in ptx) == is_called and ptx.count(";") < 2000
    p.assemble("sm_90")
    p.check(engine, rtol=1e-6)


@on_one_chip
@pytest.mark.parametrize("flush", [False, True])
def test_libdevice_flushes_subnormals_if_asked(engine, flush):
    p = Program(1, enable_reflect_ftz=flush)
    p.store(p.add(ir.Unary("log2", p.load([2.0**-140] * 32, ir.F32))))
    assert p.results(engine)[1][0] == (-np.inf if flush else -140)


def test_a_warm_cache_needs_no_nvrtc_and_a_damaged_one_is_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    compiled, compile_with_nvrtc = [], libdevice._compile
    monkeypatch.setattr(libdevice, "_compile", lambda *args: compiled.append(args) or compile_with_nvrtc(*args))

    def in_a_new_process():
        libdevice._function.cache_clear()
        return libdevice.library("__nv_tanhf", [ir.F32], ir.F32)

    first = in_a_new_process()
    assert in_a_new_process() == first and len(compiled) == 1
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-40])
    assert in_a_new_process() == first and len(compiled) == 2


@pytest.mark.parametrize("symbol", ["__nv_no_such_function", "my_own", "__nv_sinf(); int x"])
def test_an_unknown_function_is_refused(symbol):
    p = Program(1)
    p.store(p.add(ir.Extern(symbol, (p.load([1.0] * 32, ir.F32),), ir.F32)))
    with pytest.raises(ir.CompileError, match="libdevice has no function"):
        p.compile("sm_90")


def assembly(text, constraints, sources, dtypes, pack=1, size=128):
    p, rng = Program(1, 4), np.random.default_rng(0)
    args = tuple(p.load(rng.integers(0, 100, size), dtype) for dtype in sources)
    results = p.add(ir.InlineAsm(text, constraints, args, tuple(dtypes), pack=pack))
    for result in results if len(dtypes) > 1 else [results]:
        p.store(result)
    return p


@on_chips
@pytest.mark.parametrize(
    ("text", "constraints", "sources", "dtypes", "pack", "expected"),
    [
        ("mad.lo.s32 $0, $1, ${2}, 1;", "=r,r,r", [ir.I32] * 2, [ir.I32], 1, lambda x, y: [x * y + 1]),
        ("shl.b32 $0, $1, 1;", "=r,r", [ir.U8], [ir.U8], 4, lambda x: [2 * x]),
        ("neg.f16x2 $0, $1;", "=r,r", [ir.F16], [ir.F16], 2, lambda x: [-x]),
        ("add.s16 $0, $1, 3;", "=h,h", [ir.I8], [ir.I8], 1, lambda x: [x + 3]),
        ("add.f64 $0, $0, $2;", "=d,0,d,~{memory}", [ir.F64] * 2, [ir.F64], 1, lambda x, y: [x + y]),
        ("setp.gt.f32 $0, $2, 9.0; mov.b32 $1, $2;", "=b,=f,f", [ir.F32], [ir.I1, ir.F32], 1, lambda x: [x > 9, x]),
        (
            "{ .reg .b8 t<4>; mov.b32 {t0, t1, t2, t3}, $4; "
            "cvt.u32.u8 $0, t0; cvt.u32.u8 $1, t1; cvt.u32.u8 $2, t2; cvt.u32.u8 $3, t3; }",
            "=r,=r,=r,=r,r", [ir.U8], [ir.I32], 4, lambda x: [x],
        ),
        (  # its registers may have the names of the kernel's, and its labels come once for each element
            ".reg .b32 %r<99>; .reg .pred %p<9>; mov.b32 $0, 0; mov.b32 %r1, $1;\n"
            "again: add.s32 $0, $0, 2; sub.s32 %r1, %r1, 1; setp.ge.s32 %p1, %r1, 0; @%p1 bra again; // done",
            "=r,r", [ir.I32], [ir.I32], 1, lambda x: [2 * x + 2],
        ),
    ],
)  # fmt: skip
def test_inline_assembly(engine, text, constraints, sources, dtypes, pack, expected):
    for size in (32, 128):  # a thread holds less than a pack, and enough
        p = assembly(text, constraints, sources, dtypes, pack, size)
        results = p.results(engine)
        np.testing.assert_array_equal(results[len(sources) :], expected(*results[: len(sources)]))
    if engine.name == "sm_80":
        p.assemble("sm_80")


@pytest.mark.parametrize(
    ("text", "constraints", "complaint"),
    [
        ("mov.b32 $0, $1;", "=r,r,r", "has 1 inputs, but '=r,r,r' names 2"),
        ("mov.b32 $0, $1;", "r,r", "has 1 outputs"),
        ("mov.b32 $0, $1;", "=r,z", "no constraint 'z'"),
        ("mov.b32 $0, $1;", "=r,n", "needs a constant"),
        ("mov.b32 $0, $2;", "=r,r", r"names \$2"),
    ],
)
def test_assembly_that_does_not_fit_its_operands_is_refused(text, constraints, complaint):
    with pytest.raises(ir.CompileError, match=complaint):
        assembly(text, constraints, [ir.I32], [ir.I32]).compile("sm_90")


@triton.jit
def printer(values):
    at = tl.arange(0, 2)[:, None] * 16 + tl.arange(0, 16)
    x = tl.load(values + at)
    tl.device_print('100% $0 "é"', x, x.to(tl.bfloat16), x.to(tl.int8), at.to(tl.int64) << 33, x > 0)
    tl.device_print("bits", tl.sum(x).to(tl.float16), hex=True)
    tl.device_print("nothing")


@on_chips
def test_each_element_is_printed_once(engine, capfd, monkeypatch):
    def lines(device):
        printer[(2,)](torch.arange(32.0, device=device) - 3.5)
        if device != "cpu":
            torch.cuda.synchronize()
            ctypes.CDLL(None).fflush(None)
        return sorted(capfd.readouterr().out.splitlines())

    printed = lines(engine.device)
    monkeypatch.setenv("HEADRACE_INTERPRET", "1")
    assert printed == lines("cpu") and len(printed) == 2 * (5 * 32 + 2)
    assert 'pid (1, 0, 0) idx (0,  1) 100% $0 "é": (operand 0) -2.500000' in printed


@triton.jit(debug=True)
def positive(values):
    x = tl.load(values + tl.arange(0, 256))
    tl.device_assert(x > 0, "must be positive")
    tl.device_print("passed")


@pytest.mark.parametrize("engine", ["sm_90"], indirect=True)  # on a GPU, a failed assertion ruins the context
def test_one_false_element_fails_an_assertion(engine, capsys):
    values = torch.ones(256)
    assert positive[(1,)](values).asm["cubin"] and "passed" in capsys.readouterr().out
    values[200] = 0
    with pytest.raises(TrapError, match=re.compile("test_foreign_code.py.*must be positive", re.DOTALL)):
        positive[(1,)](values)
    assert "passed" not in capsys.readouterr().out
