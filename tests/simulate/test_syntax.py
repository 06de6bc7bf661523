"""Bad text gets an error that names its line, and no text makes the simulator fail in any other way."""

import random
import re

import hopper_gemm
import numpy as np
import pytest
from instruction_forms import FAMILIES, job_for
from ptx_launch import Job, kernel, run_in_simulator

from headrace.simulate import PtxSyntaxError, SimulationError, load

FUNCTIONS = """
.file 1 "a // b.py"
.global .align 4 .u32 table[4] = {1, 2, 0x10, 010};
.const .f32 half = 0.5;
.global .u64 pointers[] = {generic(table)};
.func (.param .b32 result) twice(.param .b32 x)
{ .reg .b32 %a; ld.param.b32 %a, [x]; add.s32 %a, %a, %a; st.param.b32 [result+0], %a; ret; }
.func (.reg .b32 %y) clamp(.reg .b32 %x)
{ .reg .pred %q; mov.b32 %y, 9; setp.gt.u32 %q, %x, 9; @%q ret; mov.b32 %y, %x; }
"""
CALLS = """.loc 1 5 0
/* a comment; over
   two lines */ .shared .align 8 .b8 fixed[256];
.reg .v2 .b32 pair; and.b32 %r0, %t, 3; mov.u64 %d0, pointers; ld.global.u64 %d0, [%d0];
mad.wide.u32 %d0, %r0, 4, %d0; ld.u32 %r1, [%d0];
{ .param .b32 argument; .param .b32 answer; st.param.b32 [argument], %r1;
  call.uni (answer), twice, (argument); ld.param.b32 %r1, [answer]; }
setp.lt.u32 %p0, %t, 4; @!%p0 call (%r1), clamp, (%r1);
cases: .branchtargets even, odd;
and.b32 %r2, %t, 1; brx.idx %r2, cases;
odd: add.u32 %r1, %r1, (1 << 4) * 25 / 4;
even: ld.const.f32 pair.y, [half]; mov.b32 pair.x, %r1; mov.u32 %r3, fixed; mad.lo.u32 %r3, %t, 8, %r3;
st.shared.v2.b32 [%r3], pair; ld.shared.b64 %d1, [%r3]; mad.wide.u32 %d0, %t, 8, %out; st.global.b64 [%d0], %d1;
"""


def calls_job():
    return Job(kernel(CALLS, header=FUNCTIONS), [np.zeros((32, 2), np.uint32)])


def test_variables_calls_vectors_and_branch_tables():
    (out,) = run_in_simulator(calls_job())

    assert out[:8, 0].tolist() == [2, 104, 32, 116, 2, 104, 9, 109]
    assert (out[:, 1].view(np.float32) == 0.5).all()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("frobnicate.b32 %r0;", "does not know the instruction frobnicate"),
        ("add.fast.s32 %r0, %r1, %r2;", r"with \.fast"),
        ("add %r0, %r1, %r2;", "needs one of"),
        ("add.s32 %r0, %r1;", "takes 3 operands, not 2"),
        ("add.s32 %r0, %r160, 1;", "`%r160` is not a declared register"),
        ("add.s32 %r0, %d1, 1;", "`%d1` is 64 bits wide"),
        ("add.s32 7, %r0, 1;", "expected a declared register"),
        ("add.s32 %r0, %r0, 1 +;", "expected an integer"),
        ("add.s32 %r0, %r0, __import__('os');", "expected an integer"),
        ("mov.b16 %h0, 1.5;", "not a literal"),
        ("@%r0 ret;", "not a declared predicate"),
        ("bra nowhere;", "not a label"),
        ("{ inner: } bra inner;", "not a label"),
        ("twin: twin:", "defined twice"),
        ("ld.global.v2.b32 {%r0}, [%out];", "vector of 2"),
        ("ld.global.b32 %r0, [%out;", "bracket"),
        ("ld.param.b64 %d0, [out+4];", "outside the parameter"),
        (".reg .b33 %x;", "declaration"),
        (".local .b8 huge[99999999];", "more local memory"),
        ("call missing;", "not a declared function"),
        ("mma.sync.aligned.m16n8k64.row.col.f32.f16.f16.f32 {%r0}, {%r0}, {%r0}, {%r0};", "no m16n8k64"),
        ("?", "expected a directive"),
    ],
)
def test_a_fault_is_located(statement, message):
    ptx = kernel(f"/* two\nlines */\n{statement}")
    with pytest.raises(PtxSyntaxError, match=message) as caught:
        load(ptx)

    assert ptx.splitlines()[caught.value.line - 1] == statement


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        ("", "one kernel"),
        (kernel("")[:-3], "closing brace"),
        (kernel("}"), "inside a function"),
        (kernel("{" * 5000), "nested"),
        (kernel("call again;", header=".func again() { call again; }"), "recursion"),
    ],
)
def test_a_faulty_module_is_refused(ptx, message):
    with pytest.raises(PtxSyntaxError, match=message):
        load(ptx)


def damaged(ptx, chance):
    """The text with a few of its tokens dropped, doubled, swapped or replaced."""
    tokens = re.findall(r"\s+|[%.]?[\w:]+|.", ptx)
    oddities = [
        *"{}[](),;:|!@-+<>=\"'\\\0²",
        "_",
        "",
        "0",
        "-1",
        "9" * 30,
        "0f7F",
        "1e999",
        ".b8",
        ".pred",
        ".v4",
        "/*",
    ]
    solid = [at for at, token in enumerate(tokens) if not token.isspace()]
    for at in chance.sample(solid, chance.randint(1, 2)):
        alike = [token for token in chance.sample(tokens, 60) if token[:1] == tokens[at][:1]] or tokens
        tokens[at] = chance.choice(
            [chance.choice(oddities), chance.choice(alike), chance.choice(alike), tokens[at] * 2]
        )
    return "".join(tokens)


def fuzz(seed):
    chance = random.Random(seed)
    if seed % 10 == 0:
        job = hopper_gemm.problem(hopper_gemm.Config(chance.choice("ae"), stages=3), 128, 256, 64)[0]
    elif seed % 2:
        job = calls_job()
    else:
        job = job_for(chance.sample([form for family in FAMILIES.values() for form in family if form.letters[1:]], 6))
        job.grid = 1
    job.ptx = damaged(job.ptx, chance)
    try:
        run_in_simulator(job, step_limit=3000)
    except PtxSyntaxError as error:
        assert 1 <= error.line <= job.ptx.count("\n") + 1
        return "refused"
    except SimulationError:
        return "faulted"
    return "ran"


def test_damaged_text_is_refused_or_run_but_never_crashes():
    assert {fuzz(seed) for seed in range(600)} == {"refused", "faulted", "ran"}
