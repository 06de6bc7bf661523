"""Every form of the instructions that work on registers, and a kernel that runs a list of them on awkward operands.

A form is an instruction, or a few with operands `$0`, `$1`..., and a letter for its result and for each operand:

    h r l   integers of 16, 32 and 64 bits        f d   float32, float64         p   predicate
    n m     a count below 70, below 32            e b   float16, bfloat16        E B  pairs of them
    z Z     32 and 64-bit divisors (not zero)     a     float32 within ±4        k   an integer below 4
"""

import functools
import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from ptx_launch import Job, kernel

THREADS, BLOCK = 4096, 512
FLOATS = {"f": np.float32, "a": np.float32, "d": np.float64, "e": np.float16, "b": ml_dtypes.bfloat16}
FLOATS |= {"E": np.float16, "B": ml_dtypes.bfloat16}
WIDTHS = dict.fromkeys("heb", 16) | dict.fromkeys("rnmzkfaEB", 32) | dict.fromkeys("lZd", 64) | {"p": 32}
LETTERS = {"f32": "f", "f64": "d", "f16": "e", "bf16": "b", "f16x2": "E", "bf16x2": "B"}
LETTERS |= {f"{sign}{bits}": letter for sign in "bus" for bits, letter in ((8, "h"), (16, "h"), (32, "r"), (64, "l"))}


@dataclass(frozen=True)
class Form:
    text: str
    letters: str
    ulps: int = 0
    """How far from the simulator's correctly rounded result an approximation may be, or else..."""
    absolute: float = 0.0


def forms(template, letters, *choices, **tolerance):
    """Every way to fill the template. In `letters`, a digit stands for the letter of that choice's type."""
    found = []
    for words in itertools.product(*(choice.split("|") for choice in choices)):
        spelled = "".join(LETTERS[words[int(c)]] if c.isdigit() else c for c in letters)
        found.append(Form(template.format(*words), spelled, **tolerance))
    return found


INTS, WORDS, BITS = "u16|s16|u32|s32|u64|s64", "u32|s32|u64|s64", "b16|b32|b64"
ROUND, WHOLE, HALVES = "rn|rz|rm|rp", "rni|rzi|rmi|rpi", "f16|f16x2|bf16|bf16x2"
TESTS = "eq|ne|lt|le|gt|ge"
FLOAT_TESTS = TESTS + "|equ|neu|ltu|leu|gtu|geu|num|nan"
ATOMIC = "st.{3}.b{0} [%{3}], $1; atom.{3}.{1}.{2} $0, [%{3}], $2; ld.{3}.b{0} $0, [%{3}];"
SPACES = "global|shared"

FAMILIES = {
    "integer": [
        *forms("{1}.{0}", "000", INTS, "add|sub|mul.lo|mul.hi|min|max"),
        *forms("{1}.{0}", "0000", INTS, "mad.lo|mad.hi|sad"),
        *forms("{}.sat.s32", "rrr", "add|sub"),
        *forms("{}.{}", "rrr", "add|min|max", "u16x2|s16x2"),
        *forms("{}.relu.{}", "rrr", "min|max", "s32|s16x2"),
        *forms("mul.wide.{}", "rhh", "u16|s16"),
        *forms("mul.wide.{}", "lrr", "u32|s32"),
        *forms("mad.wide.{}", "lrrl", "u32|s32"),
        *forms("mul24.{}.{}", "rrr", "lo|hi", "u32|s32"),
        *forms("{}", "rrrr", "mad24.lo.s32|mad24.hi.u32|mad.hi.sat.s32"),
        *forms("{}.{}", "rrz", "div|rem", "u32|s32"),
        *forms("{}.{}", "llZ", "div|rem", "u64|s64"),
        *forms("{1}.{0}", "00", "s16|s32|s64", "abs|neg"),
        *forms("v{0}{1}.{2}.{2}.{2}", "rrrr", "add|sub|avrg|absdiff|min|max", "2|4", "u32|s32"),
        *forms("v{}.s32.u32.s32.{}", "rrrr", "add4|sub2|absdiff4", "sat|add"),
        *forms("{}.{}.{}", "rrrr", "dp4a|dp2a.lo|dp2a.hi", "u32|s32", "u32|s32"),
        *forms("{1}.cc.{0} $0, $1, $2; {1}c.cc.{0} $0, $0, $3; {1}c.{0} $0, $0, 0;", "0000", WORDS, "add|sub"),
        *forms("mad.lo.cc.{0} $0, $1, $2, $3; madc.hi.cc.{0} $0, $1, $2, $0; addc.{0} $0, $0, 0;", "0000", WORDS),
    ],
    "logic": [
        *forms("{1}.{0}", "000", BITS, "and|or|xor"),
        *forms("{}.pred", "ppp", "and|or|xor"),
        *forms("{1}.{0}", "00", BITS, "not|cnot"),
        *forms("shl.{}", "00n", BITS),
        *forms("shr.{}", "00n", INTS),
        *forms("{}", "rrr", "shl.b32|shr.u32|shr.s32"),
        *forms("shf.{}.{}.b32", "rrrn", "l|r", "clamp|wrap"),
        *forms("lop3.b32 $0, $1, $2, $3, {};", "rrrr", "0|255|0x96|0xE8|0x1B|0xCA|0x55|(0xF0 & 0xCC) ^ 0xAA"),
        *forms("{1}.{0}", "r0", "b32|b64", "popc|clz"),
        *forms("{1}.{0}", "r0", WORDS, "bfind|bfind.shiftamt"),
        Form("sub.s32 %r0, $3, 16; fns.b32 $0, $1, $2, %r0;", "rrmm"),
        *forms("brev.{}", "00", "b32|b64"),
        *forms("bfe.{}", "00nn", WORDS),
        *forms("bfi.{}", "000nn", "b32|b64"),
        *forms("szext.{}.{}", "rrn", "clamp|wrap", "u32|s32"),
        *forms("bmsk.{}.b32", "rnn", "clamp|wrap"),
        *forms("prmt.b32{}", "rrrr", "|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16"),
        Form("mov.b32 $0, {$1, $2};", "rhh"),
        Form("mov.b64 {%h0, %h1, %h2, %h3}, $1; mov.b64 $0, {%h2, %h0, %h3, %h1};", "ll"),
        Form("mov.b64 {_, $0}, $1;", "rl"),
    ],
    "compare": [
        *forms("setp.{1}.{0}", "p00", INTS, TESTS),
        *forms("setp.{}.u32", "prr", "lo|ls|hi|hs"),
        *forms("setp.{1}.{0}", "p00", "f32|f64|f16|bf16", FLOAT_TESTS),
        *forms("setp.{}.ftz.f32", "pff", "eq|lt"),
        *forms("setp.lt.{}.s32 %p0|$0, $1, $2, !$3;", "prrp", "and|or|xor"),
        *forms("setp.ltu.{} %p0|$0, $1, $2;", "p00", "f16x2|bf16x2"),
        *forms("set.le.{}.{}", "011", "u32|s32|f32", "s32|f32|f64"),
        *forms("set.gtu.{0}.{0}", "000", "f16|f16x2|bf16x2"),
        *forms("set.gt.u32.{}", "r00", "f16x2|bf16x2"),
        *forms("selp.{}", "000p", BITS),
        *forms("slct.b32.{}", "rrr0", "s32|f32"),
        *forms("testp.{1}.{0}", "p0", "f32|f64", "finite|infinite|number|notanumber|normal|subnormal"),
    ],
    "float": [
        *forms("{}.{}{}.f32", "fff", "add|sub|mul", ROUND, "|.ftz|.sat"),
        *forms("fma.{}{}.f32", "ffff", ROUND, "|.ftz|.sat"),
        *forms("div.{}{}.f32", "fff", ROUND, "|.ftz"),
        *forms("{}.{}{}.f32", "ff", "rcp|sqrt", ROUND, "|.ftz"),
        *forms("{}{}.f32", "fff", "min|max", "|.ftz|.NaN|.xorsign.abs|.NaN.xorsign.abs"),
        *forms("{}{}.f32", "ff", "abs|neg", "|.ftz"),
        Form("copysign.f32", "fff"),
        *forms("mul.rn.f32 %r0, $1, 0f3F7FFFFE; mul.{}.ftz.f32 $0, %r0, 0f00800001;", "ff", ROUND),  # just under normal
    ],
    "double": [
        *forms("{}.{}.f64", "ddd", "add|sub|mul|div", ROUND),
        *forms("fma.{}.f64", "dddd", ROUND),
        *forms("{}.{}.f64", "dd", "rcp|sqrt", ROUND),
        *forms("{}.f64", "ddd", "min|max|copysign"),
        *forms("{}.f64", "dd", "abs|neg"),
    ],
    "half": [
        *forms("{1}.{0}", "000", HALVES, "add.rn|sub.rn|mul.rn|min|max|min.NaN|max.NaN|max.xorsign.abs"),
        *forms("{1}.{0}", "0000", HALVES, "fma.rn|fma.rn.relu"),
        *forms("{1}.{0}", "00", HALVES, "abs|neg"),
        *forms("{1}.rn.{2}.{0}", "000", "f16|f16x2", "add|mul", "ftz|sat"),
    ],
    "approximate": [
        *forms("{}.approx{}.f32", "ff", "ex2|rcp|sqrt|rsqrt", "|.ftz", ulps=2),
        *forms("lg2.approx{}.f32", "ff", "|.ftz", ulps=4, absolute=2**-21),
        *forms("{}.approx.f32", "fa", "sin|cos", absolute=2**-19),
        *forms("div.{}{}.f32", "fff", "full|approx", "|.ftz", ulps=2),
        Form("tanh.approx.f32", "ff", ulps=2**13),
        *forms("tanh.approx.{}", "00", HALVES, ulps=1),
        *forms("ex2.approx.{}", "00", "f16|f16x2", ulps=1),
        *forms("ex2.approx.ftz.{}", "00", "bf16|bf16x2", ulps=1),
        *forms("{}.approx.ftz.f64", "dd", "rcp|rsqrt", ulps=2**33),
        Form("rsqrt.approx.f64", "dd", ulps=2),
    ],
    "convert": [
        *forms("cvt.{}.{}", "01", "u8|s8|u16|s32|u32|s64|u64", "u8|s8|s16|u32|s32|u64"),
        *forms("cvt.sat.{}.{}", "01", "u8|s8|u16|s16", "s32|u32|s64"),
        *forms("cvt.sat.{}.{}", "01", "u32|s32", "s64|u64"),
        *forms("cvt.{2}.{0}.{1}", "01", "f32|f64|f16|bf16", "s16|u32|s32|u64|s64", "rn|rz|rm"),
        *forms("cvt.{2}.{0}.{1}", "01", "u16|s16|u32|s32|u64|s64", "f32|f64|f16|bf16", "rni|rzi"),
        *forms("cvt.{2}.{0}.{1}", "01", "u8|s8", "f32|f64|f16", "rzi"),
        *forms("cvt.{}{}.s32.f32", "rf", "rmi|rpi", "|.ftz"),
        *forms("cvt.{1}.{0}.{0}", "00", "f32|f64|f16|bf16", WHOLE),
        *forms("cvt.{2}.{0}.{1}", "01", "f16|bf16", "f32|f64", ROUND),
        *forms("cvt.{}.f32.f64", "fd", ROUND + "|rn.ftz|rn.sat"),
        *forms("cvt.{}.{}", "01", "f32|f64", "f16|bf16|f32"),
        *forms("{}", "ff", "cvt.sat.f32.f32|cvt.ftz.f32.f32"),
        Form("cvt.rn.f16.bf16", "eb"),
        Form("cvt.rn.bf16.f16", "be"),
        *forms("cvt.{1}{2}.{0}.f32", "0f", "f16|bf16", "rn|rz", ".relu|.satfinite"),
        *forms("cvt.{1}{2}.{0}.f32", "0ff", "f16x2|bf16x2", "rn|rz", "|.relu|.satfinite"),
        *forms("cvt.{}.tf32.f32", "ff", "rna|rn|rz|rna.satfinite|rn.relu"),
        *forms("cvt.rn.satfinite{}.{}.f32", "hff", "|.relu", "e4m3x2|e5m2x2"),
        *forms("cvt.rn.satfinite.{}.f16x2", "hE", "e4m3x2|e5m2x2"),
        *forms("cvt.rn{}.f16x2.{}", "Eh", "|.relu", "e4m3x2|e5m2x2"),
        *forms("cvt.pack.sat.{}.s32", "rrr", "u16|s16"),
        *forms("cvt.pack.sat.{}.s32.b32", "rrrr", "u8|s8|u4|s4"),
    ],
    "warp": [
        *forms("shfl.sync.{}.b32 $0, $1, $2, {}, -1;", "rrn", "up|down|bfly|idx", "0|31|0x1807|0x1800|0x101F|5"),
        *forms("shfl.sync.{}.b32 %r0|$0, $1, $2, {}, -1;", "prm", "up|down|bfly|idx", "0|0x181F"),
        *forms("setp.ne.u32 %p0, $1, 0; vote.sync.{}.pred $0, {}%p0, -1;", "pn", "all|any|uni", "|!"),
        Form("vote.sync.ballot.b32 $0, $1, -1;", "rp"),
        Form("match.any.sync.b32 $0, $1, -1;", "rk"),
        Form("setp.ne.u32 %p0, $1, 0; selp.b32 %r0, 1, 0, %p0; match.all.sync.b32 $0, %r0, -1;", "rn"),
        *forms("redux.sync.{}.{} $0, $1, -1;", "rr", "add|min|max", "u32|s32"),
        *forms("redux.sync.{}.b32 $0, $1, -1;", "rr", "and|or|xor"),
        Form("match.any.sync.b32 %r0, $2, -1; redux.sync.add.u32 $0, $1, %r0;", "rrk"),
        Form("elect.sync $0|%p0, -1;", "r"),
        Form("elect.sync _|$0, -1;", "p"),
        Form("movmatrix.sync.aligned.m8n8.trans.b16", "rr"),
        *forms("mov.u32 $0, %{};", "r", "laneid|ntid.x|nctaid.y|ctaid.x|lanemask_lt|lanemask_ge|dynamic_smem_size"),
        Form("mov.u32 $0, smem;", "r"),
        Form("bar.red.popc.u32 $0, 1, $1;", "rp"),
        *forms("setp.ne.u32 %p0, %t, 77; bar.red.{}.pred $0, 1, %p0;", "p", "and|or"),
    ],
    "memory": [
        *forms("st.{1}.b64 [%{1}], $1; ld.{1}.{0} $0, [%{1}+4];", "ll", "u8|s8|u16|s16|u32|s32", SPACES),
        *forms("st.{1}.b64 [%{1}], $1; st.{1}.{0} [%{1}+4], $2; ld.{1}.b64 $0, [%{1}];", "llr", "b8|b16", SPACES),
        Form("cvta.shared.u64 %d9, %shared; st.v2.b32 [%d9], {$1, $2}; ld.shared.b64 $0, [%shared];", "lrr"),
        *forms(ATOMIC, "rrr", "32", "add|min|max", "u32|s32", SPACES),
        *forms(ATOMIC, "rnn", "32", "inc|dec", "u32", SPACES),
        *forms(ATOMIC, "rrr", "32", "and|or|xor|exch", "b32", SPACES),
        *forms(ATOMIC, "lll", "64", "min|max", "u64|s64", "global"),
        *forms(ATOMIC, "222", "32", "add", "f32", SPACES),
        *forms(ATOMIC, "222", "64", "add", "f64", SPACES),
        *forms(ATOMIC, "222", "16", "add.noftz", "f16|bf16", SPACES),
        *forms(ATOMIC, "222", "32", "add.noftz", "f16x2|bf16x2", "global"),
        Form("st.global.b32 [%global], $1; atom.global.cas.b32 $0, [%global], $2, $3; ld.b32 $0, [%global];", "rkkr"),
        *forms(
            "st.v2.b32 [%global], {{$1, $2}}; red.global.{1}.noftz.v2.{0} [%global], {{$2, $1}};"
            "ld.b32 $0, [%global+4];",
            "000",
            "f16x2|bf16x2",
            "add|min|max",
        ),
        Form("st.v2.b32 [%global], {$1, $2}; atom.global.add.v2.f32 {%r0, $0}, [%global], {$1, $1};", "fff"),
    ],
}


def _special_floats(dtype):
    info = ml_dtypes.finfo(dtype)
    tiny, least, most, eps = (float(x) for x in (info.tiny, info.smallest_subnormal, info.max, info.eps))
    values = [0, 1, 0.5, 1.5, 2.5, 1 + eps, 1 - eps / 2, eps / 2, tiny, tiny - least, least, most, 464, 2**31, 65520]
    return np.array([sign * value for value in values for sign in (1.0, -1.0)] + [math.inf, -math.inf, math.nan])


@functools.cache
def operand(letter, position):
    """A value for each thread, as uint64. The first two operands begin with every pair of special values."""
    random, bits = np.random.default_rng([ord(letter), position]), WIDTHS[letter]
    if letter in "EB":
        return operand(letter.lower(), position) | operand(letter.lower(), position + 4) << 16
    if letter in "nmkp":
        return random.integers(0, {"n": 70, "m": 32, "k": 4, "p": 2}[letter], THREADS, np.uint64)
    if letter == "a":
        return random.uniform(-4, 4, THREADS).astype(np.float32).view(np.uint32).astype(np.uint64)
    values = random.integers(0, 2**bits, THREADS, np.uint64)
    with np.errstate(all="ignore"):
        if letter in FLOATS:
            ordinary = random.normal(size=THREADS // 2) * 2.0 ** random.integers(-12, 12, THREADS // 2)
            ordinary[::4] = np.round(ordinary[::4] * 16) / 16  # ties
            values[THREADS // 2 :] = ordinary.astype(FLOATS[letter]).view(f"u{bits // 8}")
            special = _special_floats(FLOATS[letter]).astype(FLOATS[letter]).view(f"u{bits // 8}")
        else:
            values[THREADS // 2 :] >>= random.integers(0, bits, THREADS // 2, np.uint64)
            edges = [0, 1, 2, 127, 128, 255, 256, 2 ** (bits // 2), 2 ** (bits - 1) - 1, 2 ** (bits - 1)]
            special = np.array([sign * edge % 2**bits for edge in edges for sign in (1, -1)], np.uint64)
    pairs = len(special) ** 2
    values[:pairs] = [special.repeat(len(special)), np.resize(special, pairs), random.choice(special, pairs)][
        min(position, 2)
    ]
    return np.where(values == 0, 3, values) if letter in "zZ" else values


def job_for(family):
    """Its second buffer gets a row of results for each form."""
    used = sorted({(letter, position) for form in family for position, letter in enumerate(form.letters[1:])})
    lines = [
        f".reg .b64 %global, %shared; mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, {BLOCK}, %t;",
        "mad.wide.u32 %in, %r0, 8, %in; mad.wide.u32 %out, %r0, 8, %out; mad.wide.u32 %global, %r0, 8, %cells;",
        "mov.u64 %shared, smem; mad.wide.u32 %shared, %t, 8, %shared;",
    ]
    for row, form in enumerate(family):
        names = [f"%x{i}" for i in range(len(form.letters))]
        text = form.text if "$" in form.text else f"{form.text} {', '.join(names)};"
        lines.append("{")
        for i, (name, letter) in enumerate(zip(names, form.letters, strict=True)):
            text, kind = text.replace(f"${i}", name), f"b{WIDTHS[letter]}"
            lines.append(f".reg .{'pred' if letter == 'p' else kind} {name};")
            if i:
                cell = f"[%in+{8 * THREADS * used.index((letter, i - 1))}]"
                by_word = f"ld.global.b32 %r1, {cell}; setp.ne.b32 {name}, %r1, 0;"
                lines.append(by_word if letter == "p" else f"ld.global.{kind} {name}, {cell};")
        cell, letter = f"[%out+{8 * THREADS * row}]", form.letters[0]
        by_word = f"selp.b32 %r1, 1, 0, %x0; st.global.b32 {cell}, %r1;"
        lines += [text, by_word if letter == "p" else f"st.global.b{WIDTHS[letter]} {cell}, %x0;", "}"]
    buffers = [np.stack([operand(*key) for key in used]), np.zeros((len(family), THREADS), np.uint64)]
    ptx = kernel("\n".join(lines), "in out cells", BLOCK)
    return Job(ptx, [*buffers, np.zeros(THREADS, np.uint64)], grid=THREADS // BLOCK, shared=8 * BLOCK)


def disagreements(form, got, want):
    """The threads whose results differ by more than the form allows. All NaNs count as the same."""
    letter = form.letters[0]
    if letter not in FLOATS:
        return np.flatnonzero(got != want)
    size = np.dtype(FLOATS[letter]).itemsize
    a, b = (x.astype(f"u{WIDTHS[letter] // 8}").view(f"u{size}") for x in (got, want))
    with np.errstate(all="ignore"):
        x, y = (bits.view(FLOATS[letter]).astype(np.float64) for bits in (a, b))
        near = (np.maximum(a, b) - np.minimum(a, b) <= form.ulps) | (np.abs(x - y) < form.absolute)
    agree = np.where(np.isnan(x) | np.isnan(y), np.isnan(x) & np.isnan(y), near)
    return np.flatnonzero(~agree.reshape(THREADS, -1).all(axis=1))
