"""One record of facts for each chip. Passes ask it questions; they never compare chip names."""

from __future__ import annotations

from dataclasses import dataclass, replace

from headrace.targets.options import Options


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str  # as Triton spells it
    arch: int  # compute capability, times ten
    assembler_name: str
    lanes: int = 32
    max_warps: int = 32
    shared_bytes: int = 0  # the most that one program may have
    registers: int = 65536  # 32-bit registers of a multiprocessor
    thread_registers: int = 255
    warpgroup_dots: bool = False  # wgmma
    bulk_copies: bool = False  # TMA and the barriers that count its bytes
    max_cluster: int = 1
    matrix_stores: bool = False  # stmatrix
    fp8_casts: bool = False
    bf16_arithmetic: bool = False  # add, mul, compare and atomic add; fma is everywhere
    vector_atomics: bool = False


SM80 = Target("sm_80", "cuda", 80, "sm_80", shared_bytes=166912)
SM86 = replace(SM80, name="sm_86", arch=86, assembler_name="sm_86", shared_bytes=101376)
SM89 = replace(SM86, name="sm_89", arch=89, assembler_name="sm_89", fp8_casts=True)
SM90 = Target(
    "sm_90",
    "cuda",
    90,
    "sm_90a",
    shared_bytes=232448,
    warpgroup_dots=True,
    bulk_copies=True,
    max_cluster=8,
    matrix_stores=True,
    fp8_casts=True,
    bf16_arithmetic=True,
    vector_atomics=True,
)

TARGETS = {target.name: target for target in (SM80, SM86, SM89, SM90)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"Headrace has no target {name!r}; it has {', '.join(TARGETS)}")
    return TARGETS[name]
