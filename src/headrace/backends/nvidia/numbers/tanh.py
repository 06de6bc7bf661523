"""A short cut through libdevice's `tanh`, which gives the same bits.

The library computes a polynomial and a quotient of exponentials for every argument, and then picks one. A soft cap,
`c * tanh(x / c)`, seldom has a large argument, so a warp whose arguments are all small skips the exponentials.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from headrace.backends.nvidia.numbers.packing import instruction
from headrace.ir import F32, Binary, Dot, Extern, is_splat
from headrace.lower.context import Lowering
from headrace.lower.ops.elementwise import in_packs
from headrace.thread import Kind, Operand
from headrace.thread.floats import encode

_SMALL = encode(0.6, F32)
_COEFFICIENTS = 0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0  # of (tanh(x) - x) / x, in powers of x * x
_PACK = 8  # elements that share a branch


def is_worth_a_branch(cx: Lowering, op: Extern) -> bool:
    """Branches cost registers, so only a soft cap gets them. Around dots they would also prevent any overlap."""
    products = (user for user in cx.kernel.find(Binary) if user.kind == "mul" and op.result in user.operands)
    is_cap = any(is_splat(factor) for product in products for factor in product.operands)
    plain = op.result.dtype is F32 and op.operands[0].dtype is F32 and not cx.divergent
    return plain and is_cap and len(cx[op.operands[0]]) >= _PACK and not cx.kernel.find(Dot)


def lower(cx: Lowering, op: Extern, library: Callable[[Operand], Operand]) -> None:
    b, suffix = cx.b, ".ftz.f32" if cx.machine.options.enable_reflect_ftz else ".f32"

    def polynomial(x: Operand) -> Operand:
        square = instruction(b, f"mul.rn{suffix}", [x, x])
        total: Operand = _COEFFICIENTS[0]
        for coefficient in _COEFFICIENTS[1:]:
            total = instruction(b, f"fma.rn{suffix}", [total, square, coefficient])
        return instruction(b, f"fma.rn{suffix}", [total, x, x])

    def compute(packs: list[Sequence[Operand]]) -> list[Sequence[Operand]]:
        (pack,) = packs
        largest = reduce(lambda a, c: b.compute("max", F32, a, c), (b.compute("abs", F32, x) for x in pack))
        small = b.compare("lt", F32, largest, _SMALL)
        (all_small,) = b.asm("vote.sync.all.pred $0, $1, 0xffffffff;", [small], [1], kind=Kind.READ)
        arms = (lambda: [polynomial(x) for x in pack]), (lambda: [library(x) for x in pack])
        return [b.branch(all_small, *arms, [32] * _PACK, brief=True)]

    in_packs(cx, op, _PACK, compute)
