"""Only the `tcgen05` waits and fences that order something are emitted. The simulator checks that those suffice."""

import re

import pytest
from blackwell_kernels import attention, attention_arguments, check, gemm, gemm_arguments, slots
from compiling import blank, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir


def test_an_accumulator_that_is_rescaled_shares_its_operands_signal_and_fences():
    code = check(attention, *attention_arguments(5), tolerance=2e-3)
    softmax, _, issuer = (team.body.find(ir.For)[-1].body for team in code.expanded.find(ir.Team))
    for_tmem = [wait for wait in issuer.find(ir.MbarrierWait) if isinstance(wait.buffers[0].type, ir.TmemBuffer)]

    assert len(softmax.find(ir.MbarrierArrive)) == len(for_tmem) == 1
    assert len(code.instructions("tcgen05.fence::before")) == 2  # in the loop, and after it


def test_tensor_memory_is_freed_after_one_wait():
    code = check(gemm, *gemm_arguments(3))
    end = code.ptx[code.ptx.rindex("tcgen05.commit") : code.ptx.index("tcgen05.dealloc")]

    assert len(re.findall("mbarrier.try_wait", end)) == 1


@triton.jit
def masked_scores(q, k, out, steps):
    total = tl.zeros((128, 32), tl.float32)
    for i in range(steps):
        scores = tl.dot(tl.load(q + tile(128, 32)), tl.load(k + i * 1024 + tile(32, 32)))
        if i % 2 == 1:
            scores = tl.where(tl.arange(0, 32) < i, scores, 0)
        total = tl.maximum(total, scores)
    tl.store(out + tile(128, 32), total)


@pytest.mark.parametrize("specialize", [False, True])
def test_a_result_that_a_branch_changes_is_not_written_back(specialize):
    code = check(masked_scores, whole(128, 32), whole(4, 32, 32), blank(128, 32), 4, specialize=specialize)

    assert code.expanded.find(ir.Mma)
    assert not code.expanded.find(ir.WriteTmem)


@triton.jit
def doubled_operands(a, b, c, steps):
    acc = tl.zeros((128, 32), tl.float32)
    for i in range(steps):
        acc = tl.dot(tl.load(a + i * 4096 + tile(128, 32)) * 2, tl.load(b + i * 1024 + tile(32, 32)), acc)
    tl.store(c + tl.program_id(0) * 4096 + tile(128, 32), acc)


def test_an_mma_that_waits_for_its_reader_anyway_gets_no_second_accumulator_and_no_release():
    fed = check(doubled_operands, *gemm_arguments(3, tiles=2), grid=(2,))

    assert slots(fed.expanded) == [1]
    assert len([op for op in fed.expanded.find(ir.AllocMbarriers) if op.passes_tmem]) == 2  # the operand's; the end
    assert slots(check(gemm, *gemm_arguments(3)).expanded) == [2]
