"""Products as serving engines write them: few rows, packed weights, zero points, scales, and any major-ness."""

from differential import Matrix

from .grids import Grids
from .writer import BF16, E4M3, F16, F32, I8, I32, Type

U8 = Type("uint8", "tl.uint8", 1, 255)
_RANGES = {I32: (-(2**31), 2**31 - 1), U8: (0, 255), I8: (-128, 127)}


class Weights(Grids):
    def choose_sizes(self):
        self.warps, self.n = self.among((6, (4, 64)), (3, (4, 128)), (2, (8, 128)), (2, (2, 32)), (1, (4, 32)))
        self.m, self.k = self.pick(16, 16, 32, 64, 64, 128), self.pick(64, 32, 128)
        self.quantised = not self.one_in(3)
        self.operands = self.pick(F16, BF16) if self.quantised else self.pick(F32, I8, E4M3, E4M3, BF16)
        self.sums, self.ragged = I32 if self.operands is I8 else F32, self.one_in(2)
        self.tiles, self.trips = (self.pick(1, 2), self.pick(2, 1, 3)), self.pick(3, 1, 2, 5, 12 if self.m < 64 else 4)
        lacking = self.pick(0, 3, 8) * self.ragged
        self.sizes = self.tiles[0] * self.m - lacking, self.tiles[1] * self.n, self.trips * self.k
        self.M, self.N, self.K = map(self.number, self.sizes)
        self.order = self.among((5, "grid"), (2, "flat"), (2, "own loop"))
        count = self.tiles[0] * self.tiles[1]
        self.grid = {"grid": self.tiles, "flat": (count,)}.get(self.order, (self.pick(1, 2),))
        self.programs = count if self.order in ("grid", "flat") else self.grid[0]
        self.emit("pid = tl.program_id(0)" + " + tl.program_id(1) * tl.num_programs(0)" * (len(self.grid) > 1))

    def multiply(self):
        M, N, _ = self.sizes
        left = self.operand("rows", "row", self.m, M, self.M, False)
        by_rows = self.one_in(3)
        right = None if self.quantised else self.operand("columns", "column", self.n, N, self.N, not by_rows)
        options = ", out_dtype=tl.int32" * (self.operands is I8)
        with self.block(f"for k in range(0, {self.K}, {self.k}):"):
            a = self.let("a", left("k"))
            b = self.let("b", right("k") + ".T" * by_rows if right else self.dequantised())
            if self.sums is F32 and self.one_in(3):
                factors = self.for_each("rows % " + self.M, M, F32)[:-6] + "[:, None]", self.for_each_column(F32)
                self.emit(f"acc += tl.dot({a}, {b}) * {' * '.join(self.rng.sample(factors, self.pick(1, 2)))}")
            elif self.one_in(6):
                self.emit(f"acc = tl.dot({b}.T, {a}.T, acc.T{options}).T")
            elif self.one_in(6):
                with self.block(f"if k != {self.k}:"):
                    self.emit(f"acc = tl.dot({a}, {b}, acc{options})")
            else:
                self.emit(f"acc = tl.dot({a}, {b}, acc{options})")

    def for_each(self, index, size, type, low=1, high=2):
        """A row of numbers that are loaded on each trip. Neighbours may share one."""
        group, steps = self.pick(1, 1, 2, 128), self.trips
        count = -(-size // group)
        shape, strides = self.pick(((steps, count), (count, 1)), ((count, steps), (1, steps)))
        table = self.parameter(Matrix(type.name, *shape, shape[1], low=low, high=high), "S")
        return f"tl.load({table} + k // {self.k} * {strides[0]} + ({index}) // {group} * {strides[1]})[None]"

    def for_each_column(self, type, low=1, high=2):
        return self.for_each("columns", self.sizes[1], type, low, high)

    def dequantised(self):
        levels, top = self.levels()
        if top is None:
            return f"{levels}.to({self.operands})"
        wide = self.pick(self.operands, F32)
        zero = self.pick(0, (top + 1) // 2, None)
        if zero is None:
            zeros = self.for_each_column(self.pick(I32, U8), 0, 255)
            zero = f"({zeros} >> {self.pick(0, 4, '(columns % 2 * 4)')} & {top}).to(tl.int32)"
        if self.one_in(2):
            centred = f"({levels}.to(tl.int32) - {zero}).to({wide})"
        else:
            centred = f"({levels}.to({wide}) - {zero if isinstance(zero, int) else f'{zero}.to({wide})'})"
        scales = f" * {self.for_each_column(self.operands)}.to({wide})" * (not self.one_in(4))
        return f"({centred}{scales}).to({self.operands})"

    def levels(self):
        """A tile of small numbers, and the largest that they can be. That is None if they have a sign."""
        word, bits = self.pick((I32, 4), (I32, 4), (I32, 2), (I32, 8), (U8, 4), (U8, 2), (U8, 8), (I8, 8), (E4M3, 8))
        count, (_, N, K) = 8 * word.itemsize // bits, self.sizes
        along_depth, interleaved = self.one_in(2), self.one_in(3)
        height, width = (K // count, N) if along_depth else (K, N // count)
        shape, strides = self.pick(((height, width), (width, 1)), ((width, height), (1, height)))
        low, high = _RANGES.get(word, (-2, 2))
        table = self.parameter(Matrix(word.name, *shape, shape[1], low=low, high=high), "W")
        if along_depth:
            down, across, place = f"(k + depths) // {count}", "columns", f"(depths % {count})[:, None]"
        else:
            down, across, place = "(k + depths)", f"columns // {count}", f"(columns % {count})[None, :]"
        if interleaved and not along_depth:
            across = f"(column * {self.n // count} + tl.arange(0, {self.n // count}))"
        words = self.let("w", f"tl.load({table} + ({down})[:, None] * {strides[0]} + {across} * {strides[1]})")
        for _ in range((count.bit_length() - 1) * (interleaved and not along_depth)):
            self.emit(f"{words} = tl.interleave({words}, {words})")
        if count == 1:
            return words, 255 if word is U8 else None
        if self.one_in(4):  # the fields are in another order
            place = f"({place} * {self.pick(3, 5)} % {count})"
        if word is I32 and self.one_in(4):
            return f"({words} << {32 - bits} - {place} * {bits} >> {32 - bits})", None
        flip = f" ^ {1 << bits - 1}" * self.one_in(5)
        return f"({words} >> {place} * {bits} & {(1 << bits) - 1}{flip})", (1 << bits) - 1
