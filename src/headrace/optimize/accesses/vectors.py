"""Recording on each memory access how wide it may be, so that later passes need no analysis."""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Alignment, Guards, LaunchExpressions
from headrace.ir import Kernel, Remarks, Vector


def prove_vectors(kernel: Kernel, guards: Guards, remarks: Remarks) -> Alignment:
    """Fill in every access's `vector`, and drop the promises, but for those on parameters, which lowering can use."""
    accesses = kernel.find(ir.Access)
    alignment = Alignment(kernel, lambda value: not value.dtype.is_signed)
    vectors = [alignment.vector(access) for access in accesses]
    if any(op.kind in ("div", "rem") and op.result.shape for op in kernel.find(ir.Binary)):
        vectors = _with_guards(kernel, accesses, vectors, guards)
    for access, vector in zip(accesses, vectors, strict=True):
        access.vector = vector
        itemsize = ir.pointee_of(access.pointer).itemsize
        if vector and vector.width < vector.run and vector.width * itemsize < 16:
            remarks.missed(
                access.location,
                "16-byte access",
                f"the elements are neighbours, but address or mask is aligned only to {vector.width * itemsize} bytes",
                "make pointers, strides and bounds multiples of 16, or say so with tl.multiple_of",
            )
    for block in kernel.body.blocks():
        kept = kernel.params if block is kernel.body else []
        block.ops = [op for op in block.ops if not isinstance(op, ir.Promise) or op.subject in kept]
    return alignment


def _with_guards(
    kernel: Kernel, accesses: list[ir.Access], plain: list[Vector | None], guards: Guards
) -> list[Vector | None]:
    """The vectors that follow if launches check that dividends are not negative, provided that any is better."""
    trial, launch = Guards(guards.refused, guards.checked), LaunchExpressions(kernel)
    alignment = Alignment(kernel, lambda value: launch.is_natural(value, trial))
    vectors = [alignment.vector(access) for access in accesses]
    return vectors if vectors != plain and guards.assume(*trial.assumed) else plain
