"""The types that a kernel can name: numbers, pointers and blocks of them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, ClassVar

from headrace import ir
from headrace.ir import CompileError
from headrace.language._constants import base_type, constexpr_type, describe, plain

TRITON_MAX_TENSOR_NUMEL = 1 << 20

_FLOAT_FORMATS = {  # bits of mantissa, and the exponent's bias
    "fp8e4b15": (3, 15), "fp8e4nv": (3, 7), "fp8e4b8": (3, 8), "fp8e5": (2, 15), "fp8e5b16": (2, 16),
    "fp16": (10, 15), "bf16": (7, 127), "fp32": (23, 127), "fp64": (52, 1023),
}  # fmt: skip


def _is_one_of(*names: str) -> Any:
    return lambda self: self.name in names


class dtype(base_type):
    """The type of an element. `ir` is the same type in the tile IR."""

    SINT_TYPES: ClassVar = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar = ["int1", "uint8", "uint16", "uint32", "uint64"]
    FP_TYPES: ClassVar = list(_FLOAT_FORMATS)
    STANDARD_FP_TYPES: ClassVar = ["fp16", "bf16", "fp32", "fp64"]
    OTHER_TYPES: ClassVar = ["void"]

    class SIGNEDNESS(enum.Enum):
        SIGNED = 0
        UNSIGNED = 1

    class KIND(enum.Enum):
        BOOLEAN = 0
        INTEGRAL = 1
        FLOATING = 2

    ir: ir.DType
    element_ty: dtype  # of pointers and blocks only

    def __init__(self, name: str) -> None:
        self.name: str = plain(name)
        if not self.is_dtype(self.name):
            raise CompileError(f"there is no type named {self.name!r}")
        if self.name != "void":
            self.ir = ir.dtype_named(self.name.replace("uint", "u").replace("int", "i"))
        self.primitive_bitwidth = 0 if self.name == "void" else self.ir.bits
        self.itemsize = self.primitive_bitwidth // 8
        if self.is_int():
            self.int_bitwidth = self.primitive_bitwidth
            self.int_signedness = self.SIGNEDNESS.SIGNED if self.is_int_signed() else self.SIGNEDNESS.UNSIGNED
        elif self.is_floating():
            self.fp_mantissa_width, self.exponent_bias = _FLOAT_FORMATS[self.name]

    is_int1, is_bool, is_void = _is_one_of("int1"), _is_one_of("int1"), _is_one_of("void")
    is_int8, is_int16, is_int32, is_int64 = map(_is_one_of, SINT_TYPES)
    is_uint8, is_uint16, is_uint32, is_uint64 = map(_is_one_of, UINT_TYPES[1:])
    is_fp8e4b15, is_fp8e4nv, is_fp8e4b8, is_fp8e5, is_fp8e5b16 = map(_is_one_of, FP_TYPES[:5])
    is_fp16, is_bf16, is_fp32, is_fp64 = map(_is_one_of, STANDARD_FP_TYPES)
    is_int = _is_one_of(*SINT_TYPES, *UINT_TYPES)
    is_int_signed, is_int_unsigned = _is_one_of(*SINT_TYPES), _is_one_of(*UINT_TYPES)
    is_floating, is_standard_floating = _is_one_of(*FP_TYPES), _is_one_of(*STANDARD_FP_TYPES)
    is_fp8 = _is_one_of(*FP_TYPES[:5])
    is_block = is_ptr = is_const = _is_one_of()

    @staticmethod
    def is_dtype(type_str: str) -> bool:
        return type_str in dtype.SINT_TYPES + dtype.UINT_TYPES + dtype.FP_TYPES + dtype.OTHER_TYPES

    @property
    def scalar(self) -> dtype:
        return self

    @property
    def cache_key_part(self) -> str:
        return self.name

    def kind(self) -> dtype.KIND:
        return self.KIND.BOOLEAN if self.is_bool() else self.KIND.INTEGRAL if self.is_int() else self.KIND.FLOATING

    def get_int_min_value(self) -> int:
        return -(1 << self.int_bitwidth - 1) if self.is_int_signed() else 0

    def get_int_max_value(self) -> int:
        return self.get_int_min_value() + (1 << self.int_bitwidth) - 1

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return element_ty

    def codegen_name(self) -> str:
        return self.name.replace("fp", "float").replace("bf", "bfloat")

    def mangle(self) -> str:
        return "u1" if self.is_bool() else self.ir.name

    def __eq__(self, other: object) -> bool:
        other = other if isinstance(other, dtype) else plain(other)
        return isinstance(other, dtype) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        """Generators of kernels paste this into source that imports `triton`."""
        return f"triton.language.{self.codegen_name()}"


class pointer_type(dtype):
    """An address in global memory. Nothing can be stored through a `const` one."""

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        self.element_ty = checked_dtype(element_ty, "tl.pointer_type")
        self.address_space, self.const = plain(address_space), plain(const)
        self.name = f"{'const_' * self.const}pointer<{self.element_ty}>"
        self.ir = ir.pointer_to(self.element_ty.scalar.ir)
        self.primitive_bitwidth, self.itemsize = 64, 8

    def is_ptr(self) -> bool:
        return True

    def is_const(self) -> bool:
        return self.const

    def __repr__(self) -> str:
        return self.name


class block_type(dtype):
    """The type of a tensor that is not a scalar."""

    def __init__(self, element_ty: dtype, shape: Iterable[int]) -> None:
        self.element_ty, self.shape = checked_dtype(element_ty, "tl.block_type"), checked_shape(plain(shape))
        self.numel = math.prod(self.shape)
        self.name = f"<{list(self.shape)}, {self.element_ty}>"

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * self.element_ty.itemsize

    def is_block(self) -> bool:
        return True

    def get_block_shapes(self) -> ir.Shape:
        return self.shape

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape)

    def __repr__(self) -> str:
        return self.name


class tuple_type(base_type):
    def __init__(self, types: Iterable[Any], fields: Iterable[str] | None = None) -> None:
        self.types = list(types)
        self.fields = list(fields or [""] * len(self.types))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.types)

    def __getitem__(self, index: int) -> Any:
        return self.types[index]

    def __repr__(self) -> str:
        return "[" + ",".join(f"{field}:{type}" for field, type in zip(self.fields, self.types, strict=True)) + "]"


class const:
    """Annotates a pointer parameter through which the kernel must not store."""


def checked_dtype(candidate: object, user: str) -> dtype:
    candidate = plain(candidate)
    if not isinstance(candidate, dtype) or candidate.is_void():
        raise CompileError(f"{user} needs a type such as tl.float32, but got {describe(candidate)}")
    return candidate


def checked_shape(shape: object) -> ir.Shape:
    """`shape`, if a block can have it."""
    if not isinstance(shape, tuple):
        raise CompileError(f"a shape is a tuple or list of sizes, but got {describe(shape)}")
    for axis, side in enumerate(shape):
        if not isinstance(side, int):
            raise CompileError(
                f"a shape needs integers known at compile time, but size {axis} is {describe(side)}",
                hint=CONSTEXPR_HINT,
            )
        if side <= 0 or side & (side - 1):
            raise CompileError(
                f"each size of a block must be a power of 2, but size {axis} of {list(shape)} is {side}",
                hint="round it up with triton.next_power_of_2, and mask the rest",
            )
    if math.prod(shape) > TRITON_MAX_TENSOR_NUMEL:
        raise CompileError(
            f"a block of {list(shape)} has {math.prod(shape)} elements, but the limit is {TRITON_MAX_TENSOR_NUMEL}",
            hint="loop over smaller blocks",
        )
    return tuple(map(int, shape))


CONSTEXPR_HINT = "a parameter or variable is known at compile time only if it is annotated `: tl.constexpr`"

void = dtype("void")
int8, int16, int32, int64 = map(dtype, dtype.SINT_TYPES)
int1, uint8, uint16, uint32, uint64 = map(dtype, dtype.UINT_TYPES)
float8e4b15, float8e4nv, float8e4b8, float8e5, float8e5b16 = map(dtype, dtype.FP_TYPES[:5])
float16, bfloat16, float32, float64 = map(dtype, dtype.STANDARD_FP_TYPES)
pi32_t = pointer_type(int32)

_NUMBERS = {each.ir: each for each in list(globals().values()) if type(each) is dtype and each is not void}


@cache
def dtype_from_ir(element: ir.DType) -> dtype:
    return pointer_type(dtype_from_ir(element.pointee)) if element.pointee else _NUMBERS[element]


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    if plain(bitwidth) not in (1, 8, 16, 32, 64):
        raise CompileError(f"there is no integer type of {plain(bitwidth)} bits")
    return _NUMBERS[ir.integer(plain(bitwidth), plain(signed))]


def str_to_ty(name: Any, c: object = None) -> Any:
    """The type that a signature spells as `name`, such as "*fp16". A "constexpr" has the value `c`."""
    if isinstance(name, tuple):
        return tuple_type([str_to_ty(each, c) for each in name], getattr(name, "_fields", None))
    if name.startswith("*"):
        return pointer_type(str_to_ty(name[1:].removeprefix("k")), const=name.startswith("*k"))
    if name.startswith("constexpr"):
        return constexpr_type(c)
    return int1 if name in ("u1", "B") else dtype_from_ir(ir.dtype_named(name))
