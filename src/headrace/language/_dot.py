"""Matrix products. Every precision becomes plain `Dot` ops here, and so does the meaning of a scaled product."""

from __future__ import annotations

import math
from typing import Any

from headrace import ir
from headrace.ir import CompileError
from headrace.language import _dtypes as types
from headrace.language._constants import describe
from headrace.language._dtypes import checked_dtype, checked_shape, dtype
from headrace.language._elementwise import add, mul, where
from headrace.language._shapes import cat, join, trans
from headrace.language._tensor import (
    as_tensor,
    constant,
    convert,
    emit,
    reinterpret,
    reshaped,
    static_int,
    stretched,
    tensor,
)
from headrace.language._trace import choose, primitive, trace

_PRECISIONS = {name: name for name in ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")}
_HARDWARE_FP8 = types.float8e4nv, types.float8e5
_FORMATS = {
    "e2m1": types.uint8,
    "e4m3": types.float8e4nv,
    "e5m2": types.float8e5,
    "bf16": types.bfloat16,
    "fp16": types.float16,
}


@primitive
def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: dtype | None = None,
) -> tensor:
    """`acc + input @ other`, for matrices or batches of them. `input_precision` says how fp32 is multiplied."""
    a, b = as_tensor(input), as_tensor(other)
    shape = _product_shape(a, b)
    precision = _precision(input_precision, allow_tf32)
    acc = None if acc is None else as_tensor(acc)
    if out_dtype is None:
        out_dtype = types.float16 if acc is not None and acc.dtype.is_fp16() else types.float32
    element = _result_type(a.dtype, b.dtype, checked_dtype(out_dtype, "out_dtype"))
    if acc is not None and (acc.shape, acc.dtype) != (shape, element):
        raise CompileError(f"this product is {element}{list(shape)}, but its accumulator is {acc}")
    a, b = _deep_enough(a, b)

    run = None
    if a.dtype.is_fp8():
        if max_num_imprecise_acc is not None:
            run = static_int(max_num_imprecise_acc, "max_num_imprecise_acc")
            if run > a.shape[-1]:
                raise CompileError(f"max_num_imprecise_acc ({run}) must be <= K ({a.shape[-1]})")
        if a.dtype not in _HARDWARE_FP8 or b.dtype not in _HARDWARE_FP8:
            a, b, run = convert(a, types.float16), convert(b, types.float16), None

    if not a.dtype.is_fp32() or precision in ("tf32", "ieee"):
        start = constant(0, element, shape) if acc is None else acc
        return _product(a, b, start, tf32=a.dtype.is_fp32() and precision == "tf32", imprecise_run=run)
    product = _compensated(a, b, shape, precision)
    return product if acc is None else product + acc


def _product_shape(a: tensor, b: tensor) -> ir.Shape:
    if len(a.shape) < 2 or len(a.shape) != len(b.shape) or a.shape[:-2] != b.shape[:-2]:
        raise CompileError(f"tl.dot needs two matrices, or equal batches of them, but got {a} and {b}")
    if a.shape[-1] != b.shape[-2]:
        turned = [*b.shape[:-2], b.shape[-1], b.shape[-2]]
        raise CompileError(
            f"tl.dot needs equal inner sizes, but {_called(a, 'the left operand')} and {_called(b, 'the right one')}",
            hint=f"tl.trans({b.handle.name or '...'}) is {turned}" if a.shape[-1] == b.shape[-1] else None,
        )
    least = least_depth(a.dtype, getattr(trace().settings.target, "backend", None))
    if a.shape[-1] < least:
        raise CompileError(f"tl.dot of {a.dtype} needs an inner size of at least {least}, but it is {a.shape[-1]}")
    return checked_shape((*a.shape[:-1], b.shape[-1]))


def least_depth(element: dtype, backend: str | None = None) -> int:
    """The least inner size that Triton takes: 32 bytes on NVIDIA's chips, and any on AMD's."""
    return 1 if backend == "hip" else 256 // max(element.primitive_bitwidth, 8)


def _deep_enough(a: tensor, b: tensor) -> tuple[tensor, tensor]:
    """The operands, with zeros added along K up to the least that the passes expect."""
    while a.shape[-1] < (32 if a.dtype.primitive_bitwidth == 8 else 16):
        a = cat(a, constant(0, a.dtype, a.shape), dim=-1)
        b = cat(b, constant(0, b.dtype, b.shape), dim=-2)
    return a, b


def _called(value: tensor, otherwise: str) -> str:
    return f"{value.handle.name or otherwise} is {list(value.shape)}"


def _precision(input_precision: object, allow_tf32: object) -> str:
    if input_precision is None:
        input_precision = trace().settings.fp32_precision if allow_tf32 or allow_tf32 is None else "ieee"
    elif allow_tf32 is not None:
        raise CompileError("tl.dot takes input_precision or allow_tf32, but not both")
    spelling = input_precision.lower() if isinstance(input_precision, str) else input_precision
    return choose("input_precision", spelling, _PRECISIONS)


def _result_type(a: dtype, b: dtype, wanted: dtype) -> dtype:
    if a != b and not (a.is_fp8() and b.is_fp8()):
        raise CompileError(f"tl.dot needs operands of one type, but got {a} and {b}", hint="cast one with .to()")
    if a.is_int8():
        return types.int32
    if not a.is_floating():
        raise CompileError(f"tl.dot multiplies floats or int8, not {a}")
    if a.is_fp64():
        return a
    if wanted not in (types.float16, types.float32):
        raise CompileError(f"out_dtype must be tl.float32 or tl.float16, not {wanted}", hint="cast the result instead")
    return types.float32 if a.is_fp32() or a.is_bf16() else wanted


def _product(a: tensor, b: tensor, acc: tensor, **how: Any) -> tensor:
    """One `Dot`, with any batch axes made into one."""
    batch = (math.prod(acc.shape[:-2]),) if acc.shape[:-2] else ()
    left, right, start = (reshaped(each, batch + each.shape[-2:]).handle for each in (a, b, acc))
    return reshaped(emit(ir.Dot(left, right, start, **how)), acc.shape)


def _compensated(a: tensor, b: tensor, shape: ir.Shape, precision: str) -> tensor:
    """Write each fp32 operand as a sum of narrower terms, and add up the products that matter, smallest first."""
    tf32 = precision == "tf32x3"
    count = 3 if precision == "bf16x6" else 2
    left, right = (_tf32_terms(each) if tf32 else _bf16_terms(each, count) for each in (a, b))
    total = constant(0, types.float32, shape)
    for order in range(count - 1, 0, -1):
        for i in range(order + 1):
            total = _product(left[i], right[order - i], total, tf32=tf32)
    # The small terms of an infinity are NaN. The leading product alone says what the result should then be.
    return _product(left[0], right[0], where(total == total, total, 0.0), tf32=tf32)


def _tf32_terms(value: tensor) -> list[tensor]:
    rounded = add(reinterpret(value, types.uint32), 0x1000, sanitize_overflow=False) & 0xFFFFE000
    leading = where(value == value, reinterpret(rounded, types.float32), value)
    return [leading, value - leading]


def _bf16_terms(value: tensor, count: int) -> list[tensor]:
    terms = [convert(value, types.bfloat16)]
    while len(terms) < count:
        value = value - convert(terms[-1], types.float32)
        terms.append(convert(value, types.bfloat16))
    return terms


@primitive
def dot_scaled(
    lhs: tensor,
    lhs_scale: tensor | None,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: tensor | None,
    rhs_format: str,
    acc: tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: dtype = types.float32,
) -> tensor:
    """A product of operands in which each group along K shares a scale. The scales are [M or N, groups]."""
    if out_dtype != types.float32:
        raise CompileError(f"tl.dot_scaled gives tl.float32, but out_dtype is {describe(out_dtype)}")
    wide = types.float16 if "fp16" in (lhs_format, rhs_format) else types.bfloat16
    lhs, rhs = as_tensor(lhs), as_tensor(rhs)
    lhs_scale, rhs_scale, acc = (None if each is None else as_tensor(each) for each in (lhs_scale, rhs_scale, acc))
    with trace().inside(ir.Block()) as plain:
        a = _decoded(lhs, lhs_format, wide, packed_axis=-1 if lhs_k_pack else -2)
        b = _decoded(rhs, rhs_format, wide, packed_axis=-2 if rhs_k_pack else -1)
        if lhs_scale is not None:
            a = a * _factors(lhs_scale, a.shape, wide, fast_math)
        if rhs_scale is not None:
            b = b * trans(_factors(rhs_scale, (*b.shape[:-2], b.shape[-1], b.shape[-2]), wide, fast_math))
        plain.yields = [dot(a, b, acc).handle]
    if any(each is not None and a.shape[-1] != each.shape[-1] * _usual_group(each) for each in (lhs_scale, rhs_scale)):
        trace().ops += plain.ops  # no chip applies such scales itself
        return tensor(plain.yields[0])
    start = constant(0, types.float32, plain.yields[0].shape) if acc is None else acc
    left, right = (None if each is None else each.handle for each in (lhs_scale, rhs_scale))
    formats, along_depth = (lhs_format, rhs_format), bool(lhs_k_pack and rhs_k_pack)
    return emit(ir.ScaledDot(lhs.handle, rhs.handle, start.handle, left, right, formats, along_depth, plain))


def _decoded(data: tensor, format: str, wide: dtype, packed_axis: int) -> tensor:
    stored = choose("the format of a scaled operand", format, _FORMATS)
    if data.dtype not in (stored, types.get_int_dtype(stored.primitive_bitwidth, False)) or len(data.shape) < 2:
        raise CompileError(f"an operand in the format {format} must be a matrix of {stored} or of its bits, not {data}")
    if format != "e2m1":
        return convert(reinterpret(data, stored), wide)
    # Placed at the low end of the exponent, an e2m1 number is a float too small by a power of two, subnormals included.
    # The two of a byte are placed together, in the halves of a word.
    byte, place = convert(data, types.uint32), wide.fp_mantissa_width - 1
    magnitudes, signs = (mul(byte, 0x1001 << shift, sanitize_overflow=False) for shift in (place, 12))
    both = magnitudes & (0x7_0007 << place) | signs & 0x8000_8000
    low, high = (reinterpret(convert(each, types.uint16), wide) for each in (both, both >> 16))
    pairs = join(low, high) * 2.0 ** (wide.exponent_bias - 1)
    shape = list(data.shape)
    shape[packed_axis] *= 2
    return reshaped(pairs if packed_axis == -1 else trans(pairs), tuple(shape))


def _usual_group(scale: tensor) -> int:
    return 16 if scale.dtype.is_fp8e4nv() else 32


def _factors(scale: tensor, shape: ir.Shape, wide: dtype, fast_math: bool) -> tensor:
    """The factor of each element of a [rows, K] operand. A scale is e4m3, or else a bare exponent with 255 for NaN."""
    group = next((size for size in (16, 32) if scale.shape[-1:] == (shape[-1] // size,)), _usual_group(scale))
    wanted = (*shape[:-1], shape[-1] // group)
    if scale.shape != wanted or scale.dtype not in (types.uint8, types.int8, types.float8e4nv):
        raise CompileError(f"this operand needs a scale of uint8{list(wanted)}, but got {scale}")
    if scale.dtype.is_int():
        exponent = convert(reinterpret(scale, types.uint8), types.uint32)
        scale = reinterpret(exponent << 23, types.float32)
        if not fast_math:
            scale = where(exponent == 255, float("nan"), scale)
    return reshaped(stretched(reshaped(convert(scale, wide), (*wanted, 1)), (*wanted, group)), shape)
