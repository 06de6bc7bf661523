"""The matrix cores, and the read of LDS that transposes for them.

For an MFMA with a side of `s`, the wave is `64 / s` groups of `s` lanes. Lane `i` of a group holds row `i` of A and
column `i` of B and of the result. The groups share out the depth of the operands, and the rows of the result.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from ..engine import floats
from ..engine.block import Block
from ..engine.code import whole_warps
from ..engine.lanes import Lanes
from .access import shared_rows
from .arithmetic import fp8_format
from .decoder import INTRINSICS, Decoder, Value, decodes, put_rows, rows_of
from .syntax import Malformed, Type
from .waves import LANES

Reader = Callable[[np.ndarray], np.ndarray]
"""From the bytes of each thread to its numbers."""

_NAME = re.compile(
    r"amdgcn\.mfma\.(?:scale\.)?[fi]\d\d\.(16|32)x\1x(\d+)\.?([a-z]+\d+|f8f6f4)(?:\.([fb][pf]8))?(?:\..*)?"
)
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_READERS: dict[str, Reader] = {
    "f16": floats.F16.widen,
    "bf16": floats.BF16.widen,
    "f32": floats.F32.widen,
    "f64": floats.F64.widen,
    "xf32": lambda rows: (rows.view(np.uint32) & 0xFFFF_E000).view(np.float32),
    "i8": lambda rows: rows.view(np.int8),
}
_SCALED_READERS: dict[int, Reader] = {
    0: floats.E4M3.widen,
    1: floats.E5M2.widen,
    4: lambda rows: _FP4[np.stack([rows[:, :16] & 15, rows[:, :16] >> 4], axis=2)].reshape(-1, 32),
}
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)


def _matrix(numbers: np.ndarray, side: int, runs: int = 1) -> np.ndarray:
    """An operand as [wave, row, depth]. A lane's numbers are `runs` stretches of the depth."""
    groups = LANES // side
    by_lane = numbers.reshape(-1, groups, side, runs, numbers.shape[1] // runs)
    return by_lane.transpose(0, 2, 3, 1, 4).astype(np.float64, order="C").reshape(len(by_lane), side, -1)


def _plain(value: Value, read: Reader, side: int, block: Block) -> np.ndarray:
    return _matrix(read(rows_of(block, value.registers)), side)


def _scaled(value: Value, code: int, scale: int | None, side: int, block: Block) -> np.ndarray:
    """Group `g` gives the scales of the `g`-th 32 of the depth. It holds just those of a 4-bit operand, but two
    stretches of sixteen of an 8-bit one."""
    matrix = _matrix(_SCALED_READERS[code](rows_of(block, value.registers)), side, 1 if code == 4 else 2)
    if scale is None:
        return matrix
    return matrix * _matrix(_SCALES[block.registers[scale].view(np.uint8)][:, None], side).repeat(32, axis=2)


@decodes(INTRINSICS, "amdgcn.mfma")
def _mfma(d: Decoder, name: str, type: Type, a: Value, b: Value, c: Value, *rest: Value) -> Value:
    if not (form := _NAME.fullmatch(name)):
        raise Malformed(f"the simulator does not model `{name}`")
    side, kinds = int(form[1]), (form[3], form[4] or form[3])
    if form[3] == "f8f6f4":
        codes, scales = [d.immediate(code) for code in rest[:2]], (rest[2:4], rest[4:6])
        if not set(codes) <= set(_SCALED_READERS):
            raise Malformed("the simulator does not model 6-bit floats")
        unscaled = all(d.known.get(word.registers[0]) == 0 for _, word in scales)  # LLVM's way to ask for no scales
        chosen = [None if unscaled else d.elements(word, 8)[d.immediate(byte)] for byte, word in scales]
        left, right = (partial(_scaled, *operand, side) for operand in zip((a, b), codes, chosen, strict=True))
    elif any(map(d.immediate, rest)) or not set(kinds) <= {*_READERS, "fp8", "bf8"}:
        raise Malformed(f"the simulator does not model this form of `{name}`")
    else:
        readers = [_READERS.get(kind) or fp8_format(d, kind).widen for kind in kinds]
        left, right = (partial(_plain, value, read, side) for value, read in zip((a, b), readers, strict=True))
    result, addends, run_length = d.blank(type), d.elements(c), 1 if type.bits == 64 else 4
    dtype = np.dtype(f"{'f' if type.is_float else 'i'}{type.bits // 8}")

    def run(block: Block, lanes: Lanes) -> None:
        products = left(block) @ right(block).transpose(0, 2, 1)
        by_lane = products.reshape(len(products), -1, LANES // side, run_length, side).transpose(1, 3, 0, 2, 4)
        sums = by_lane.reshape(len(addends), -1) + block.stack(addends, dtype)
        block.unstack(result.registers, (sums if type.is_float else sums.astype(np.int64)).astype(dtype), lanes)

    d.emit(run, whole_warps)
    return result


@decodes(INTRINSICS, "amdgcn.ds.read.tr16.b64", "amdgcn.ds.read.tr8.b64")
def _read_transposed(d: Decoder, name: str, type: Type, pointer: Value) -> Value:
    """Each sixteen lanes read rows of sixteen elements, 8 bytes to a lane, and each lane gets a column."""
    if d.chip != "gfx950":
        raise Malformed(f"{d.chip} has no transposing reads")
    read, result = shared_rows(d, pointer, 8), d.blank(type, 32)
    dtype, rows = (np.uint16, 4) if "tr16" in name else (np.uint8, 8)

    def run(block: Block, lanes: Lanes) -> None:
        columns = read(block, lanes).view(dtype).reshape(-1, rows, 16).transpose(0, 2, 1)
        put_rows(block, result.registers, np.ascontiguousarray(columns).reshape(-1, rows), lanes)

    d.emit(run, whole_warps)
    return result
