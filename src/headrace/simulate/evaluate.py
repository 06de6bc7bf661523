"""Runs a piece of PTX over arrays: one thread for each element, and a warp for each 32 in a row."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from .checks import Checks
from .engine.block import Block
from .engine.grid import Launch
from .engine.memory import Allocation, GlobalMemory
from .errors import LaunchError, PtxSyntaxError
from .program import block_shape
from .ptx.decoder import Decoder
from .ptx.registers import Arguments
from .ptx.syntax import Module, parse_body, parse_module
from .ptx.types import raw

_THREADS = 4096  # at a time: more than a real block has, which makes each instruction cheaper
_SIZES = {"b": 0, "c": 2, "h": 2, "r": 4, "f": 4, "n": 4, "i": 4, "l": 8, "d": 8, "N": 8}
_OPERAND = re.compile(r"\$(?:(\d{1,4})|\{(\d{1,4})(?::\w*)?\}|(\$)|\{:uid\})", re.ASCII)


def evaluate_asm(
    asm: str, constraints: str, inputs: Sequence[np.ndarray], memory: Sequence[Allocation] = (), length: int = 1
) -> list[np.ndarray]:
    """The outputs of inline assembly, as the raw bits of registers: unsigned integers, or booleans for predicates.

    `constraints` is in LLVM's style, such as "=r,r,f". An input holds the bits of a register, in any type that is no
    wider; inputs are broadcast together. `length` counts only if there are none.
    """
    return _assemble(asm, constraints).run(inputs, memory, length)


def evaluate_function(ptx: str, name: str, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The raw bits of what a `.func` of a module returns for each element of its arguments."""
    return _caller(ptx, name).run(inputs, (), 1)[0]


class _Snippet:
    """Statements whose operands are the registers `%operand0` and on: the outputs, then the inputs."""

    def __init__(self, module: Module, name: str, text: str, outputs: list[int], inputs: list[int | str]) -> None:
        """Operands are given by their sizes, or an input by the number, as text, of the output that it starts off."""
        self._name, self._decoder = name, Decoder(module)
        scope, new = self._decoder.new_scope(), self._decoder.file.new
        self._outputs = [new(size) for size in outputs]
        self._inputs = [self._outputs[int(size)] if isinstance(size, str) else new(size) for size in inputs]
        scope.names.update({f"%operand{i}": register for i, register in enumerate(self._outputs + self._inputs)})
        self._decoder.decode_kernel(parse_body(text), scope, 1)

    def run(self, inputs: Sequence[np.ndarray], memory: Sequence[Allocation], length: int) -> list[np.ndarray]:
        if len(inputs) != len(self._inputs):
            raise LaunchError(f"{self._name} takes {len(self._inputs)} inputs, but is given {len(inputs)}")
        arrays = np.broadcast_arrays(*inputs)
        shape, total = (arrays[0].shape, arrays[0].size) if arrays else ((length,), length)
        columns = [self._bits(array, register.size) for array, register in zip(arrays, self._inputs, strict=True)]
        results = [np.empty(total, raw(register.size)) for register in self._outputs]
        space = GlobalMemory([*memory, *self._decoder.globals])
        for start in range(0, total, _THREADS):
            count = min(_THREADS, total - start)
            registers = self._run_block([column[start : start + count] for column in columns], count, space)
            for result, register in zip(results, self._outputs, strict=True):
                result[start : start + count] = registers[register.number].view(result.dtype)[:count]
        return [result.reshape(shape) for result in results]

    def _bits(self, array: np.ndarray, size: int) -> np.ndarray:
        if array.itemsize > size > 0:
            raise LaunchError(f"{self._name} is given {array.dtype} for a register of {8 * size} bits")
        return array.ravel().view(raw(array.itemsize)).astype(raw(size), copy=False)

    def _run_block(self, columns: list[np.ndarray], count: int, space: GlobalMemory) -> list[np.ndarray]:
        shape, registers = block_shape(count), list[np.ndarray]()
        blank = self._decoder.file.starter(Arguments(np.empty(0, np.uint8), (count, 1, 1), 0))

        def start(block: Block) -> list[np.ndarray]:
            registers.extend(blank(block))
            for register, column in zip(self._inputs, columns, strict=True):
                registers[register.number] = shape.everyone.spread(column)
            return registers

        kernel = self._decoder.kernel(self._name, start, shape.warp_count, 0)
        Launch(kernel, (1, 1, 1), (1, 1, 1), shape, space, Checks()).run()
        return registers


@functools.lru_cache(maxsize=256)
def _assemble(asm: str, constraints: str) -> _Snippet:
    outputs: list[int] = []
    inputs: list[int | str] = []
    for constraint in filter(None, (part.strip() for part in constraints.split(","))):
        letter = constraint.lstrip("=&")
        if constraint.startswith("=") and letter in _SIZES and not inputs:
            outputs.append(_SIZES[letter])
        elif constraint in _SIZES or constraint in map(str, range(len(outputs))):
            inputs.append(_SIZES.get(constraint, constraint))
        elif not constraint.startswith("~"):
            raise PtxSyntaxError(f"cannot use the constraint `{constraint}` here", 1, constraints)
    text = _OPERAND.sub(lambda m: f"%operand{int(m[1] or m[2])}" if m[1] or m[2] else m[3] or "0", asm)
    return _Snippet(Module(), "inline assembly", text, outputs, inputs)


_parse = functools.lru_cache(maxsize=32)(parse_module)


@functools.lru_cache(maxsize=256)
def _caller(ptx: str, name: str) -> _Snippet:
    module = _parse(ptx)
    function = module.functions.get(name)
    if not function or not function.body or function.is_entry or len(function.results) != 1:
        raise LaunchError(f"the module defines no function `{name}` with one result")
    formals = function.results + function.parameters
    if any(formal.size not in (1, 2, 4, 8) for formal in formals):
        raise LaunchError(f"`{name}` takes or returns a structure")
    names = [f"%operand{i}" if formal.space == "reg" else f"value{i}" for i, formal in enumerate(formals)]
    before, after = [], []
    for i, formal in enumerate(formals):
        if formal.space != "reg":
            kind = f"b{8 * formal.size}"
            before.append(f".param .{kind} value{i};" + (f"st.param.{kind} [value{i}], %operand{i};" if i else ""))
            after.append("" if i else f"ld.param.{kind} %operand0, [value0];")
    text = "".join([*before, f"call ({names[0]}), {name}, ({', '.join(names[1:])});", *after])
    return _Snippet(module, name, text, [formals[0].size], [formal.size for formal in formals[1:]])
