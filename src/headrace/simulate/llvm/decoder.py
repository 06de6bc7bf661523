"""From statements to the engine's steps.

A value is a list of registers that hold its bits, lowest first, in parts of any one width. So building a vector, taking
one apart and most casts are done as they are decoded, and cost nothing when the kernel runs.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import Any, TypeVar

import numpy as np

from ..engine.block import Block
from ..engine.code import Gather, Jump, Outcome, Run, Signal, Step
from ..engine.lanes import Lanes
from ..engine.memory import POISON, Allocation
from ..errors import IllegalInstructionError
from .syntax import LlvmSyntaxError, Malformed, Module, Statement, Tokens, Type


@dataclass(frozen=True)
class Value:
    type: Type
    registers: Sequence[int]


Handler = Callable[..., Value | None]
HandlerT = TypeVar("HandlerT", bound=Handler)
STATEMENTS: dict[str, Handler] = {}
"""By opcode. Each is given the decoder, the opcode and the tokens after it."""
INTRINSICS: dict[str, Handler] = {}
"""By the start of a name, after "llvm.". Each is given the decoder, the name, the type returned and the arguments."""

_CONSTANT_CASTS = ("ptrtoint", "inttoptr", "bitcast", "addrspacecast")
_WORDS = {"true": 1, "false": 0, "null": 0, "zeroinitializer": 0, "poison": POISON, "undef": POISON}


def decodes(table: dict[str, Handler], *names: str) -> Callable[[HandlerT], HandlerT]:
    def register(handler: HandlerT) -> HandlerT:
        table.update(dict.fromkeys(names, handler))
        return handler

    return register


@cache
def raw(bits: int, signed: bool = False) -> np.dtype:
    if bits not in (1, 8, 16, 32, 64):
        raise Malformed(f"the simulator has no registers of {bits} bits")
    return np.dtype(bool if bits == 1 else f"{'i' if signed else 'u'}{bits // 8}")


class Decoder:
    def __init__(self, module: Module, chip: str) -> None:
        self.chip = chip
        self.saturates = False  # whether the kernel has set the mode in which conversions do
        self.steps: list[Step] = []
        self.widths: list[int] = []  # of each register
        self.known: dict[int, int] = {}  # the registers that are constants
        self.hidden = self.new(64)  # the address of the arguments that the runtime adds
        self.data: list[tuple[Allocation, np.ndarray]] = []
        self.parameters: list[int] = []
        self._values: dict[str, Value] = {}
        self._constants: dict[tuple[int, int], int] = {}
        self._repacked: dict[tuple[int, ...], Sequence[int]] = {}  # within the current block
        self._labels: dict[str, Jump] = {}
        self._phis: dict[str, list[tuple[Value, dict[str, Tokens]]]] = {}
        assert module.header
        self.statement = module.header
        try:
            self._decode(module, module.header)
        except Malformed as fault:
            raise LlvmSyntaxError(str(fault), ("at", self.statement.site)) from None

    # What handlers use.

    def new(self, bits: int) -> int:
        raw(bits)
        self.widths.append(bits)
        return len(self.widths) - 1

    def constant(self, value: int, bits: int) -> int:
        key = value & ((1 << bits) - 1), bits
        if key not in self._constants:
            self._constants[key] = self.new(bits)
            self.known[self._constants[key]] = key[0]
        return self._constants[key]

    def immediate(self, value: Value) -> int:
        if value.registers[0] not in self.known:
            raise Malformed("an operand that must be a constant is not one")
        return self.known[value.registers[0]]

    def blank(self, type: Type, bits: int = 0) -> Value:
        """New registers for a value: one for each element, or else of `bits` each."""
        bits = bits or min(type.bits, 64)
        return Value(type, [self.new(bits) for _ in range(type.bits * type.count // bits)])

    def emit(self, run: Run, gather: Gather | None = None) -> Step:
        self.steps.append(Step(run, self.statement.site, gather=gather))
        return self.steps[-1]

    def elements(self, value: Value, bits: int = 0) -> Sequence[int]:
        """A register for each element of `value`, or else for each `bits` of it."""
        bits, old, sources = bits or min(value.type.bits, 64), self.widths[value.registers[0]], value.registers
        if old == bits:
            return sources
        if (key := (bits, *sources)) not in self._repacked:
            targets = self._repacked[key] = [self.new(bits) for _ in range(old * len(sources) // bits)]
            if 1 in (old, bits):
                raise Malformed("the simulator does not pack booleans")
            self.emit(lambda block, lanes: put_rows(block, targets, rows_of(block, sources).view(raw(bits)), lanes))
        return self._repacked[key]

    def map(self, function: Callable[..., np.ndarray], type: Type, *operands: tuple[Value, np.dtype]) -> Value:
        """A function of each element, which sees each operand as the NumPy type beside it."""
        result, dtypes = self.blank(type), [dtype for _, dtype in operands]
        columns = [list(self.elements(value)) * (type.count // value.type.count) for value, _ in operands]
        if any(len(column) != len(result.registers) for column in columns):
            raise Malformed("the operands do not fit the result")
        for target, *sources in zip(result.registers, *columns, strict=True):
            self.emit(_mapping(function, target, list(zip(sources, dtypes, strict=True))))
        return result

    def typed(self, tokens: Tokens) -> Value:
        return self.value(tokens, tokens.type())

    def value(self, tokens: Tokens, type: Type) -> Value:
        while tokens.next.isalpha() and tokens.next not in (*_WORDS, *_CONSTANT_CASTS, "getelementptr", "splat"):
            tokens.skip_attribute()
        token = tokens.take()
        if token[0] in "%@":
            if token not in self._values:
                raise Malformed(f"`{token}` is not defined before this")
            if (found := self._values[token]).type != type:
                raise Malformed(f"`{token}` is not of the type that it is used as")
            return found
        if token in ("<", "["):
            parts = [self.typed(tokens)]
            while tokens.take() == ",":
                parts.append(self.typed(tokens))
            return Value(type, [register for part in parts for register in part.registers])
        if token in ("splat", "getelementptr", *_CONSTANT_CASTS):
            return self._constant_expression(token, tokens, type)
        part = self.constant(_WORDS[token] if token in _WORDS else _literal(token, type), min(type.bits, 64))
        return Value(type, [part] * type.count * max(type.bits // 64, 1))

    # Decoding.

    def _constant_expression(self, kind: str, tokens: Tokens, type: Type) -> Value:
        while tokens.take() != "(":
            pass
        stride = tokens.type().size if kind == "getelementptr" else 0
        tokens.accept(",")
        number = self.immediate(self.typed(tokens))
        if tokens.accept("to"):
            tokens.type()
        elif tokens.accept(","):
            number += stride * self.immediate(self.typed(tokens))
        tokens.expect(")")
        return Value(type, [self.constant(number, type.bits)] * type.count)

    def _decode(self, module: Module, header: Statement) -> None:
        for self.statement in module.globals:
            self._declare(self.statement)
        self.statement, tokens = header, Tokens(header.text)
        while tokens.take() != ")" and tokens.next != ")":
            parameter = self.blank(tokens.type())
            while not tokens.next.startswith("%"):
                tokens.skip_attribute()
            self._values[tokens.take()] = parameter
            self.parameters += parameter.registers
        unnamed = f"%{sum(name[1:].isdecimal() for name in self._values)}"
        blocks = {label or unnamed: block for label, block in module.blocks.items()}
        for label, block in blocks.items():
            self._labels[label], self._phis[label] = Jump(), []
            for self.statement in (statement for statement in block if statement.text.startswith("phi ")):
                self._declare_phi(label, self.statement)
        order = _in_running_order(blocks)
        for label, following in zip(order, [*order[1:], ""], strict=True):
            self._labels[label].target, self._repacked = len(self.steps), {}
            self._decode_block(blocks[label], label, following)

    def _declare(self, statement: Statement) -> None:
        """Shared memory starts at zero. Any other variable is a constant in global memory."""
        tokens, space = Tokens(statement.text), 3 if "addrspace(3)" in statement.text else 1
        tokens.flags()
        type, address = tokens.type(), 0
        if space == 1:
            numbers = [self.known[register] for register in self.value(tokens, type).registers]
            room = np.zeros(type.size + 16, np.uint8)
            data = room[-room.ctypes.data % 16 :][: type.size]
            data[:], address = np.array(numbers, raw(type.bits)).view(np.uint8), data.ctypes.data
            self.data.append((Allocation(statement.result, address, type.size, writable=False), data))
        elif type.count:
            raise Malformed("the simulator takes only dynamic shared memory")
        pointer = Tokens(f"ptr addrspace({space})").type()
        self._values[statement.result] = Value(pointer, [self.constant(address, pointer.bits)])

    def _declare_phi(self, label: str, statement: Statement) -> None:
        head, *entries = statement.text.split("[")
        tokens = Tokens(head)
        tokens.flags()
        phi = self._values[statement.result] = self.blank(tokens.type())
        pairs = (entry.rstrip("], ").rpartition(",") for entry in entries)
        self._phis[label].append((phi, {source.strip(): Tokens(value) for value, _, source in pairs}))

    def _decode_block(self, block: list[Statement], label: str, following: str) -> None:
        for self.statement in block:
            tokens = Tokens(self.statement.text)
            tokens.accept("tail", "notail")
            opcode = tokens.take()
            if opcode == "br":
                return self._branch(tokens, label, following)
            if opcode in ("ret", "unreachable"):
                self.emit(_unreachable if opcode == "unreachable" else lambda block, lanes: Signal.EXIT)
                return None
            if opcode != "phi" and opcode not in STATEMENTS:
                raise Malformed(f"the simulator does not model `{opcode}`")
            if opcode != "phi" and (result := STATEMENTS[opcode](self, opcode, tokens)):
                self._values[self.statement.result] = result
        raise Malformed("the block does not end in a branch or a return")

    def _branch(self, tokens: Tokens, label: str, following: str) -> None:
        condition = None if tokens.next == "label" else self.typed(tokens).registers[0]
        targets = [token for token in tokens.items[tokens.at :] if token.startswith("%")]
        if len(targets) != 1 + (condition is not None) or any(target not in self._labels for target in targets):
            raise Malformed("a branch needs its labels")
        edges = [self._edge(label, target, target == following == targets[-1]) for target in targets]
        if negated := condition is not None and targets[0] == following != targets[1]:
            edges = [edges[1], self._edge(label, following, True)]
        if condition is not None:
            step = self.emit(edges[0])
            step.guard, step.guard_negated = condition, negated
        self.emit(edges[-1])

    def _edge(self, label: str, target: str, falls_through: bool) -> Run:
        """The phis of `target` take their values all at once."""
        moves: list[tuple[int, int]] = []
        for phi, entries in self._phis[target]:
            if label not in entries:
                raise Malformed(f"a phi of {target} has no value for {label}")
            entries[label].at = 0
            moves += zip(phi.registers, self.elements(self.value(entries[label], phi.type)), strict=True)
        outcome = None if falls_through else self._labels[target]

        def run(block: Block, lanes: Lanes) -> Outcome:
            for register, value in [(to, block.registers[source]) for to, source in moves]:
                block.write(register, value, lanes)
            return outcome

        return run


@decodes(STATEMENTS, "call")
def _call(d: Decoder, opcode: str, tokens: Tokens) -> Value | None:
    tokens.flags()
    type, name, args = tokens.type(), tokens.take().removeprefix("@llvm."), []
    if name.startswith(("dbg.", "experimental.noalias")):
        return None
    while tokens.take() != ")" and tokens.next != ")":
        args.append(d.typed(tokens))
    stem = name
    while stem and stem not in INTRINSICS:
        stem = stem.rpartition(".")[0]
    if not stem:
        raise Malformed(f"the simulator does not model `{name}`")
    try:
        return INTRINSICS[stem](d, name, type, *args)
    except TypeError:
        raise Malformed(f"`{name}` does not take {len(args)} arguments") from None


def rows_of(block: Block, registers: Sequence[int]) -> np.ndarray:
    """The bytes of these registers, with a row for each thread."""
    dtype = raw(8 * block.registers[registers[0]].itemsize)
    return np.ascontiguousarray(block.stack(registers, dtype).T).view(np.uint8)


def put_rows(block: Block, registers: Sequence[int], rows: np.ndarray, lanes: Lanes) -> None:
    """The inverse of `rows_of`."""
    block.unstack(registers, rows.view(raw(8 * rows[0].nbytes // len(registers))).T, lanes)


def _mapping(function: Callable[..., Any], target: int, sources: list[tuple[int, np.dtype]]) -> Run:
    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        block.write(target, function(*[registers[source].view(dtype) for source, dtype in sources]), lanes)

    return run


def _unreachable(block: Block, lanes: Lanes) -> None:
    raise IllegalInstructionError(f"{lanes} came to a statement that is said to be unreachable")


def _literal(token: str, type: Type) -> int:
    if not re.fullmatch(r"0x[HR]?[0-9A-F]{1,16}|-?\d{1,40}(\.\d*(e[-+]\d+)?)?", token):
        raise Malformed(f"`{token}` is no value")
    if not type.is_float or token.startswith(("0xH", "0xR")):
        return int(token[3:], 16) if type.is_float else int(token)
    double = int(token, 16) if token.startswith("0x") else int.from_bytes(struct.pack("<d", float(token)), "little")
    if type.bits == 64:
        return double
    if double >> 52 & 0x7FF == 0x7FF:  # a conversion would quieten a NaN
        return double >> 63 << 31 | 0xFF << 23 | double >> 29 & 0x7F_FFFF
    return int(np.array(double, np.uint64).view(np.float64).astype(np.float32).view(np.uint32))


def _in_running_order(blocks: dict[str, list[Statement]]) -> list[str]:
    """The blocks that can be reached, as they are written, except that none is before one that leads forward to it.

    Values are then defined before they are used, and threads that part meet again where their ways join.
    """
    successors = {
        label: re.findall(r"label (%\S+?)(?:,|$)", block[-1].text if block else "") for label, block in blocks.items()
    }
    labels = list(blocks)
    before: dict[str, list[str]] = {labels[0]: []}
    path = {labels[0]: iter(successors[labels[0]])}
    while path:
        label = next(reversed(path))
        if (target := next(path[label], None)) is None:
            del path[label]
        elif target in blocks and target not in path:
            if target not in before:
                path[target] = iter(successors[target])
            before.setdefault(target, []).append(label)
    sorter, position = TopologicalSorter(before), {label: i for i, label in enumerate(labels)}
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for label in sorter.get_ready():
            heappush(ready, position[label])
        order.append(labels[heappop(ready)])
        sorter.done(order[-1])
    return order
