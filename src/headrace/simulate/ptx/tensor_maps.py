"""Tensor maps: the 128 bytes that tell the copy engine which boxes of a tensor to move, and how to lay them out.

The hardware's encoding is secret, so this one is the simulator's own. It has a plain field for each that
`tensormap.replace` can write, in that instruction's numbering.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import IllegalInstructionError, LaunchError
from .types import TYPES, Type

SIZE = 128
LAYOUT = np.dtype(
    [
        ("global_address", "u8", (1,)),
        ("global_stride", "u8", (4,)),
        ("global_dim", "u4", (5,)),
        ("box_dim", "u4", (5,)),
        ("element_stride", "u4", (5,)),
        ("rank", "u4", (1,)),  # less one
        ("elemtype", "u4", (1,)),
        ("interleave_layout", "u4", (1,)),
        ("swizzle_mode", "u4", (1,)),
        ("fill_mode", "u4", (1,)),
        ("swizzle_atomicity", "u4", (2,)),
    ]
)
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32")
_FROM_DRIVER_CODE = {8: 9, 9: 10, 10: 8}  # the driver numbers these element types differently


@dataclass(frozen=True)
class TensorMap:
    """Extents and strides go outermost first, and the innermost axis is counted in bytes."""

    address: int
    element: Type
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    """Its width in bytes; 16 is no swizzle."""
    fills_with_nan: bool

    @functools.cached_property
    def pieces(self) -> np.ndarray:
        """The offsets in shared memory, before swizzling, of the 16-byte pieces of a box."""
        row, piece = np.ogrid[: math.prod(self.box[:-1]), : self.box[-1] // 16]
        return (row * max(self.box[-1], self.swizzle) + piece * 16).ravel()


def encode_tensor_map(
    dtype_code: int,
    address: int,
    dims: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    swizzle_code: int,
    oob_nan: bool,
) -> bytes:
    """The simulator's `cuTensorMapEncodeTiled`. Axes go innermost first, and the innermost has no stride."""
    rank = len(dims)
    if not 1 <= rank <= 5 or len(box) != rank or len(strides_bytes) < rank - 1:
        raise LaunchError(
            f"a tensor map cannot have {rank} extents, {len(strides_bytes)} strides and a {len(box)}-d box"
        )
    fields: dict[str, Sequence[int]] = {
        "global_address": [address],
        "global_stride": strides_bytes[: rank - 1],
        "global_dim": dims,
        "box_dim": box,
        "element_stride": [1] * rank,
        "rank": [rank - 1],
        "elemtype": [_FROM_DRIVER_CODE.get(dtype_code, dtype_code)],
        "swizzle_mode": [swizzle_code],
        "fill_mode": [oob_nan],
    }
    record = np.zeros((), LAYOUT)
    try:
        for name, values in fields.items():
            record[name][: len(values)] = [int(value) for value in values]
        decode_tensor_map(record.tobytes())
    except OverflowError:
        raise LaunchError(f"a tensor map's {name} cannot be {list(values)}") from None
    except IllegalInstructionError as error:
        raise LaunchError(error.message) from None
    return record.tobytes()


@functools.lru_cache(maxsize=256)
def decode_tensor_map(data: bytes) -> TensorMap:
    record = np.frombuffer(data, LAYOUT)[0]
    scalars = ("global_address", "rank", "elemtype", "swizzle_mode", "fill_mode", "interleave_layout")
    address, rank, code, swizzle, fill, interleave = (int(record[name][0]) for name in scalars)
    dims, box, steps = (record[name][: rank + 1].tolist() for name in ("global_dim", "box_dim", "element_stride"))
    strides = record["global_stride"][:rank].tolist()
    _require(rank < 5 and code < len(_ELEMENTS) and swizzle < 4 and fill < 2, "holds codes that mean nothing")
    element, width = TYPES[_ELEMENTS[code]], 16 << swizzle
    row = box[0] * element.size
    _require(address % 16 == 0, f"needs an address that is a multiple of 16, not {address:#x}")
    _require(all(dims), f"needs extents of at least 1, not {dims}")
    _require(all(s % 16 == 0 and s < 2**40 for s in strides), f"needs strides of 16n bytes below 2**40, not {strides}")
    _require(all(1 <= extent <= 256 for extent in box), f"needs a box with extents from 1 to 256, not {box}")
    _require(row % 16 == 0, f"needs a box whose rows are a multiple of 16 bytes, not {row}")
    _require(not swizzle or row <= width, f"with a swizzle of {width} bytes cannot have rows of {row}")
    _require(not fill or bool(element.float_format), f"of .{element.name} cannot fill with NaN")
    _require(not interleave and set(steps) == {1}, "that interleaves or skips elements is not modelled")
    extents = (*dims[:0:-1], dims[0] * element.size)
    return TensorMap(address, element, extents, (*strides[::-1], 1), (*box[:0:-1], row), width, bool(fill))


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise IllegalInstructionError(f"a tensor map {complaint}")
