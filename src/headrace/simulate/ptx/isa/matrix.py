"""Matrix instructions of one warp: `mma`, and the loads, stores and transposes that feed it.

In every fragment, lane `4g + t` holds pieces of row `g` (of a column, for B), and `t` picks the piece. Products are
exact and sums are made in float32, in no particular order; hardware keeps a few bits more or less.
"""

from __future__ import annotations

import functools
import re

import numpy as np

from ...engine.block import Block
from ...engine.code import Run, require_whole_warps, whole_warps
from ...engine.lanes import Lanes
from ...engine.memory import Access
from ..addresses import WINDOW_SHIFT, WINDOWS
from ..instruction import Instruction, handles
from ..syntax import Malformed
from ..types import F64, S32, U32, Type
from .integer import saturate

Vector = np.ndarray
FACTOR_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")


def shape_of(instruction: Instruction) -> tuple[int, int, int]:
    for modifier in instruction.modifiers:
        if match := re.fullmatch(r"m(\d{1,3})n(\d{1,3})k(\d{1,3})", modifier):
            instruction.ignore(modifier, "sync", "aligned")
            return int(match[1]), int(match[2]), int(match[3])
    raise Malformed(f"{instruction.opcode} needs a shape such as .m16n8k16")


def check_types(a: Type, b: Type, accumulator: Type) -> None:
    sums = {"f16": "f16 f32", "e4m3": "f16 f32", "e5m2": "f16 f32", "s8": "s32", "u8": "s32", "f64": "f64"}
    if (a is not b and (a.size, b.size) != (1, 1)) or any(
        accumulator.name not in sums.get(factor.name, "f32").split() for factor in (a, b)
    ):
        raise Malformed(f"products of .{a.name} and .{b.name} cannot be summed in .{accumulator.name}")


def numbers(stored: Vector, kind: Type) -> Vector:
    """Stored factors as floating-point numbers. Sums of up to 32 products of bytes are exact in float32."""
    if kind.name == "tf32":
        return (stored.view(np.uint32) & 0xFFFF_E000).view(np.float32)
    return kind.format.widen(stored) if kind.float_format else stored.view(kind.dtype).astype(np.float32)


@functools.cache
def _factor_order(registers: int, threads: int, halves: int, elements: int) -> Vector:
    """Where in a stack of registers each element of each warp's matrix is. Registers alternate between halves."""
    places = np.arange(registers * threads * elements).reshape(-1, halves, threads // 32, 8, 4 * elements)
    return places.transpose(2, 1, 3, 0, 4).reshape(threads // 32, 8 * halves, -1)


def factor(block: Block, registers: list[int], kind: Type, rows: int) -> Vector:
    """The matrix of each warp, with K along its last axis."""
    order = _factor_order(len(registers), block.shape.size, rows // 8, max(4 // kind.size, 1))
    return numbers(block.stack(registers, kind.dtype).take(order), kind)


@functools.cache
def accumulator_order(warps: int, rows: int, columns: int, packed: bool) -> Vector:
    """Where in the warps' matrices each element of a stack of accumulator registers is."""
    places = np.arange(warps * rows * columns).reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    if packed:
        return places.transpose(3, 1, 0, 2, 4, 5).reshape(-1, 64 * warps)
    return places.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * warps)


def accumulate(product: Vector, before: Vector | None, kind: Type, clamp: bool) -> Vector:
    """The new elements of accumulators, from a product in the same order."""
    if kind is S32:
        total = product.astype(np.int64) + (0 if before is None else before)
        return saturate(total, S32) if clamp else total.astype(np.int32)
    if before is not None:
        product += kind.format.widen(before)
    return product.astype(kind.format.dtype, copy=False).view(kind.dtype)


@handles("mma")
def _multiply(instruction: Instruction) -> Run:
    m, n, k = shape_of(instruction)
    instruction.require("row", "col")
    clamp, result = instruction.flag("satfinite"), instruction.type("f16", "f32", "s32", "f64")
    a_type, b_type = instruction.type(*FACTOR_TYPES, "f64"), instruction.type(*FACTOR_TYPES, "f64")
    instruction.type(result.name)
    instruction.ignore("rn")
    check_types(a_type, b_type, result)
    word = F64 if result is F64 else U32
    step = 4 * word.size // a_type.size  # how much of K one register of each thread covers
    depths = {16: (1, 2, 4) if word is F64 else (1, 2), 8: (1,) if a_type.size in (1, 8) else ()}.get(m, ())
    if n != 8 or k not in [depth * step for depth in depths]:
        raise Malformed(f"the simulator knows no m{m}n{n}k{k} product of .{a_type.name}")
    texts, sums = instruction.expect(4), m * result.size // (4 * word.size)
    a, b = instruction.sources(texts[1], word, k // step * m // 8), instruction.sources(texts[2], word, k // step)
    c, d = instruction.sources(texts[3], word, sums), instruction.targets(texts[0], word, sums)
    instruction.gather = whole_warps

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(block, lanes)
        product = factor(block, a, a_type, m) @ factor(block, b, b_type, n).transpose(0, 2, 1)
        product = product.take(accumulator_order(block.shape.warp_count, m, n, result.size == 2))
        block.unstack(d, accumulate(product, block.stack(c, result.dtype), result, clamp).view(word.dtype), lanes)

    return run


def _transposed(words: Vector) -> Vector:
    """Transposes the 8 x 8 matrix of 16-bit elements in each 32 consecutive words."""
    return np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy().view(np.uint32)


def _load_rows(block: Block, threads: Vector, at: Vector) -> Vector:
    """A row counts as read by the lane that names it. But once lanes have written single words, each may be getting
    back just its own, and so a word counts as read by the lane that gets it."""
    memory = block.shared
    if not memory.shadow or memory.shadow.cell_size > 4:
        return memory.load(block, threads, at, 16, Access.READ)
    memory.check_alignment(threads, at, 16)
    getters = (threads // 32 * 32 + threads % 8 * 4)[:, None] + np.arange(4)
    return memory.load(block, getters.ravel(), (at[:, None] + np.arange(0, 16, 4)).ravel(), 4, Access.READ)


@handles("ldmatrix", "stmatrix")
def _transfer(instruction: Instruction) -> Run:
    instruction.ignore("sync", "aligned")
    instruction.require("m8n8", "b16")
    count, transposes = int(instruction.choice("x1", "x2", "x4")[1]), instruction.flag("trans")
    loads = instruction.opcode == "ldmatrix"
    vector, address = instruction.expect(2)[:: 1 if loads else -1]
    pointer = instruction.pointer(address, instruction.space())
    window = WINDOWS["shared"] << WINDOW_SHIFT if pointer.space == "generic" else 0
    registers = (instruction.targets if loads else instruction.sources)(vector, U32, count)
    instruction.gather = whole_warps

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(block, lanes)
        rows = lanes if count == 4 else lanes.where(block.shape.lane < 8 * count)  # the threads that give addresses
        memory, at = block.shared, rows.pick(pointer.addresses(block)) - window
        if loads:
            words = _load_rows(block, rows.threads, at).view(np.uint32)
            words = (_transposed(words) if transposes else words).reshape(-1, count, 32)
            block.unstack(registers, lanes.spread(words.transpose(0, 2, 1).reshape(-1, count)).T, lanes)
        else:
            words = block.stack(registers, U32.dtype).reshape(count, -1, 32)[:, lanes.warps].transpose(1, 0, 2)
            words = _transposed(words) if transposes else np.ascontiguousarray(words)
            memory.store(block, rows.threads, at, words.view(np.uint8).reshape(-1, 16), Access.WRITE)

    return run


@handles("movmatrix")
def _transpose(instruction: Instruction) -> Run:
    instruction.ignore("sync", "aligned")
    instruction.require("m8n8", "trans", "b16")
    result, text = instruction.expect(2)
    source, target = instruction.source(text, U32), instruction.target(result, U32)
    instruction.gather = whole_warps

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(block, lanes)
        block.write(target, _transposed(block.registers[source]).reshape(-1), lanes)

    return run
