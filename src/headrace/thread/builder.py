"""The builder that lowering uses: arithmetic on any type, packing, and what threads share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from headrace.ir import I1, U8, U32, DType, integer
from headrace.thread.code import Kind, Operand, Reg, Region, Touch, Use
from headrace.thread.division import Division
from headrace.thread.integers import ones, split

_ON_BOOLEANS = {"add": "xor", "sub": "xor", "mul": "and", "min": "and", "max": "or"}


class ThreadBuilder(Division):
    def binary(self, kind: str, dtype: DType, left: Operand, right: Operand) -> Operand:
        """Any kind of tile IR's `Binary`."""
        if dtype is I1 and _ON_BOOLEANS.get(kind, kind) not in ("and", "or", "xor"):
            wide = self.binary(kind, U32, self.select(left, 1, 0), self.select(right, 1, 0))
            return self.compare("ne", U32, self.and_(wide, 1), 0)
        if dtype.is_integer:
            match _ON_BOOLEANS.get(kind, kind) if dtype is I1 else kind:
                case "add" | "sub" | "mul" | "xor" | "shl" as plain:
                    return getattr(self, plain)(left, right, dtype.bits)
                case "and" | "or" as keyword:
                    return getattr(self, keyword + "_")(left, right, dtype.bits)
                case "shr":
                    return self.shr(left, right, dtype)
                case "div" | "rem":
                    return self.divide(kind, left, right, dtype)
                case "mulhi" if dtype.bits == 32:
                    return self.mulhi(left, right)
                case "min" | "max":
                    return self._extreme(kind, dtype, left, right)
        return self.compute(kind, dtype, left, right)

    def _extreme(self, kind: str, dtype: DType, left: Operand, right: Operand) -> Operand:
        if (less := self.decided("le", dtype, left, right)) is not None:
            return left if less == (kind == "min") else right
        result = self.compute(kind, dtype, left, right)
        result.ones &= ones(left) | ones(right)
        return result

    def compute(self, op: str, dtype: DType, *args: Operand) -> Reg:
        """An instruction whose result has the type of its operands, with no algebra tried."""
        return self.pure(op, dtype, args, (dtype.bits,))[0]

    def cast(self, value: Operand, source: DType, dtype: DType, toward_zero: bool = False) -> Operand:
        if source is dtype:
            return value
        if dtype is I1:
            return self.compare("ne", source, value, 0)
        if source.is_integer and dtype.is_integer:
            return self.resize(value, source, dtype.bits)
        return self.pure("cast", dtype, (value,), (dtype.bits,), (source, toward_zero))[0]

    def register(self, value: Operand, bits: int) -> Reg:
        """`value` in a register, for an instruction that takes no immediate."""
        return value if isinstance(value, Reg) else self.pure("move", integer(bits, False), (value,), (bits,))[0]

    def special(self, op: str, detail: Hashable, bits: int = 32, ones: int = -1) -> Reg:
        """A value that is the same throughout a thread's life, of which only the bits `ones` may be set."""
        inner, self.code = self.code, self.top
        (result,) = self.pure(op, None, (), (bits,), detail)
        self.code = inner
        result.ones &= ones
        return result

    # Narrow values travel in pairs, and pairs of pairs. Undoing a pairing, or redoing one, costs nothing.

    def pair(self, low: Operand, high: Operand, bits: int) -> Operand:
        if isinstance(low, int) and isinstance(high, int):
            return low | high << bits
        source = low.source if isinstance(low, Reg) else None
        if source and source.op == "halves" and source.results[0] is low and source.results[1] is high:
            return source.args[0]
        return self.pure("pair", integer(bits, False), (low, high), (2 * bits,))[0]

    def halves(self, word: Operand, bits: int) -> Sequence[Operand]:
        if isinstance(word, int):
            return word & ((1 << bits) - 1), word >> bits
        if word.source and word.source.op == "pair":
            return word.source.args
        low, high = self.pure("halves", integer(bits, False), (word,), (bits, bits))
        low.ones &= word.ones
        high.ones &= word.ones >> bits
        return low, high

    def repack(self, values: Sequence[Operand], bits: int, new_bits: int) -> list[Operand]:
        """The same bits, lowest first, in registers of another width."""
        while bits < new_bits:
            values = [self.pair(low, high, bits) for low, high in zip(values[::2], values[1::2], strict=True)]
            bits *= 2
        while bits > new_bits:
            bits //= 2
            values = [half for word in values for half in self.halves(word, bits)]
        return list(values)

    def to_words(self, values: Sequence[Operand], bits: int) -> list[Operand]:
        """Values of any width in as few 32-bit registers as hold them."""
        values, bits = self._to_stored(values, bits)
        return self.repack([*values, *[0] * (-len(values) * bits % 32 // bits)], bits, 32)

    def from_words(self, words: Sequence[Operand], bits: int, count: int) -> list[Operand]:
        return self._from_stored(self.repack(words, 32, max(bits, 8))[:count], bits)

    def _to_stored(self, values: Sequence[Operand], bits: int) -> tuple[Sequence[Operand], int]:
        """Outside its register, a predicate takes a byte."""
        return ([self.select(value, 1, 0, 8) for value in values], 8) if bits == 1 else (values, bits)

    def _from_stored(self, values: list[Operand], bits: int) -> list[Operand]:
        return [self.compare("ne", U8, value, 0) for value in values] if bits == 1 else values

    def shuffle(self, values: Sequence[Operand], bits: int, lane: Operand, xor: bool = False) -> list[Operand]:
        """`values` as the thread in `lane` has them, or, with `xor`, the thread whose lane differs by that."""
        op = "shuffle_xor" if xor else "shuffle"
        words = [
            self.emit(op, U32, (word, lane), (32,), kind=Kind.READ)[0] if isinstance(word, Reg) else word
            for word in self.to_words(values, bits)
        ]
        return self.from_words(words, bits, len(values))

    # Shared memory. Touch a region before accessing it; never write a barrier for it.

    def address(self, region: Region) -> Reg:
        return self.special("region", region, 32, -region.alignment)

    def touch(self, region: Region, use: Use, owner: Hashable = None) -> None:
        self.code.nodes.append(Touch(region, use, owner, self.location))

    def load_shared(self, address: Operand, bits: int, count: int = 1) -> list[Operand]:
        """`count` consecutive values, in one aligned access of at most 16 bytes."""
        stored = max(bits, 8)
        width = min(stored * count, 32)
        base, offset = split(address)
        widths = [width] * (stored * count // width)
        words = self.emit("load_shared", integer(width, False), (base,), widths, offset, kind=Kind.READ)
        return self._from_stored(self.repack(words, width, stored), bits)

    def store_shared(self, address: Operand, values: Sequence[Operand], bits: int, when: Operand = 1) -> None:
        values, bits = self._to_stored(values, bits)
        width = min(bits * len(values), 32)
        base, offset = split(address)
        words = self.repack(values, bits, width)
        self.emit("store_shared", integer(width, False), (base, *words), (), offset, when=when)

    def barrier(self) -> None:
        self.emit("barrier")
