"""The PTX for each instruction that is no arithmetic."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from headrace.ir.plan import LaunchPlan
from headrace.thread import Instr

_AXES = dict(enumerate("xyz"))
_FENCES = {None: "", "shared": "fence.proxy.async.shared::cta;\n\t", "global": "fence.proxy.async;\n\t"}
_SCRATCH = """{{
\t.reg .b32 t<6>;
\t.reg .b64 block, base;
\tmov.u32 t0, %ctaid.z; mov.u32 t1, %nctaid.y; mov.u32 t2, %ctaid.y; mov.u32 t3, %nctaid.x; mov.u32 t4, %ctaid.x;
\tmad.lo.u32 t5, t0, t1, t2; cvt.u64.u32 block, t4; mad.wide.u32 block, t5, t3, block;
\tld.param.u64 base, [scratch]; mad.lo.u64 {0}, block, BYTES, base;
\t}}"""

# {0}, {1} and so on are the results, and then the arguments.
_FORMS = {
    "thread_id": "mov.u32 {0}, %tid.x;",
    "cta_id": "mov.u32 {0}, %ctaid.{axis};",
    "num_ctas": "mov.u32 {0}, %nctaid.{axis};",
    "cluster_size": "mov.u32 {0}, %cluster_nctarank;",
    "program_id": "mov.u32 {0}, %ctaid.{axis};",
    "num_programs": "mov.u32 {0}, %nctaid.{axis};",
    "param": "ld.param.b{instr.results[0].bits} {0}, [param_{instr.detail}];",
    "tensor_map": "cvta.param.u64 {0}, map_{instr.detail};",
    "region": "mov.u32 {0}, smem;\n\tadd.u32 {0}, {0}, {instr.detail.start};",
    "add_shared": "red.shared.add.u32 [{0}+{instr.detail}], {1};",
    "shuffle": "shfl.sync.idx.b32 {0}, {1}, {2}, 31, 0xffffffff;",
    "shuffle_xor": "shfl.sync.bfly.b32 {0}, {1}, {2}, 31, 0xffffffff;",
    "warp_barrier": "bar.warp.sync 0xffffffff;",
    "barrier": "{fence}bar.sync {team};",
    "cluster_barrier": "{fence}barrier.cluster.arrive.aligned;\n\tbarrier.cluster.wait.aligned;",
}
_IN_CLUSTERS = {"program_id": "mov.u32 {0}, %clusterid.{axis};", "num_programs": "mov.u32 {0}, %nclusterid.{axis};"}
_IF_PERSISTENT = {"num_programs": "ld.param.b32 {0}, [grid_{instr.detail}];"}

_IF_SHARED = _IF_PERSISTENT | {"thread_id": "mov.u32 {0}, %laneid;", "barrier": _FORMS["warp_barrier"]}
_FIND_PROGRAM = """\t.reg .b32 %program, %warp, %count;
\t.reg .pred %surplus;
\tmov.u32 %warp, %tid.x; shr.u32 %warp, %warp, 5; mov.u32 %program, %ctaid.x; mad.lo.u32 %program, %program, {}, %warp;
\tld.param.b32 %count, [grid_0]; setp.ge.u32 %surplus, %program, %count; @%surplus ret;"""


class Statements:
    def __init__(self, plan: LaunchPlan) -> None:
        self._forms = _FORMS | {"scratch": _SCRATCH.replace("BYTES", str(plan.scratch_bytes))}
        self._forms |= _IN_CLUSTERS if plan.cluster > 1 else {}
        self._forms |= _IF_PERSISTENT if plan.resident else {}
        self._forms |= _IF_SHARED if plan.sharers > 1 else {}
        self.prologue = [_FIND_PROGRAM.format(plan.sharers)] * (plan.sharers > 1)

    def __contains__(self, op: str) -> bool:
        return op in self._forms or op in ("asm", "load_shared", "store_shared")

    def spell(self, instr: Instr, operands: Sequence[str], team: str) -> str:
        """`team` is the operands of a barrier among the threads that run this code."""
        match instr.op:
            case "program_id" if self.prologue and instr.detail == 0:
                return f"mov.u32 {operands[0]}, %program;"
            case "asm":
                return _template(instr.detail).format(*operands)
            case "load_shared":
                suffix, values = _vector(instr, operands[:-1])
                return f"ld.shared{suffix} {values}, [{operands[-1]}+{instr.detail}];"
            case "store_shared":
                suffix, values = _vector(instr, operands[1:])
                return f"st.shared{suffix} [{operands[0]}+{instr.detail}], {values};"
        axis, fence = _AXES.get(instr.detail), _FENCES.get(instr.detail)
        return self._forms[instr.op].format(*operands, instr=instr, axis=axis, fence=fence, team=team)


def _vector(instr: Instr, names: Sequence[str]) -> tuple[str, str]:
    """The qualifiers of an access to these registers, and its operand."""
    assert instr.dtype is not None
    word = f".b{instr.dtype.bits}"
    return (f".v{len(names)}{word}", f"{{{', '.join(names)}}}") if len(names) > 1 else (word, names[0])


@lru_cache(maxsize=4096)
def _template(text: str) -> str:
    return re.sub(r"\$(\d+)", r"{\1}", text.replace("{", "{{").replace("}", "}}"))
