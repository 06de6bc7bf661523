"""Sequences that lie end to end or in pages, whose places and lengths are loaded: windows, runs and rounds.

Each program multiplies some rows of its sequence by all of its keys. Rows that belong to no sequence hold NaN.
"""

from differential import Listed, Sparse

from .observers import Observers
from .writer import BF16, E4M3, F16, I32, I64


class Sequences(Observers):
    def choose_tile(self):
        self.warps, self.m = self.pick((4, 64), (4, 64), (8, 128))
        self.n, self.d = self.pick(64, 32, 64, 128), self.pick(64, 32, 128)

    def choose_type(self):
        return self.among((6, F16), (2, BF16), (1, E4M3))

    def is_causal(self):
        return self.one_in(2)

    def body(self):
        self.choose_tile()
        self.operands, self.index = self.choose_type(), self.pick(I32, I32, I64)
        self.width, self.heads = self.d - self.pick(0, 0, 16), self.pick(1, 2)
        self.stride = self.heads * self.d + self.pick(0, 16)
        count = self.pick(2, 1, 3, 5)
        lengths = self.n + 5, 0, 1, self.n, min(self.m, 160) - 1, 2 * self.n, 3 * self.n - 17
        self.lengths = [self.pick(*lengths) for _ in range(count)]
        sizes = {"block": max(self.lengths) // self.m + 1, "head": self.heads, "sequence": count}
        order = self.pick(("block", "head", "sequence"), ("block", "sequence", "head"), ("sequence", "head", "block"))
        self.grid, self.programs = tuple(sizes[name] for name in order), sizes["block"] * self.heads * count
        self.emit(f"{', '.join(order)} = tl.program_id(0), tl.program_id(1), tl.program_id(2)")
        self.plain = True  # programs that return early cannot take turns
        self.before_all()
        self.find_sequence()
        self.emit(f"rows, ds = block * {self.m} + tl.arange(0, {self.m}), tl.arange(0, {self.d})")
        if self.one_in(2):
            self.emit(f"if block * {self.m} >= length:", "    return")
        self.attend()
        return self.close()

    def listed(self, values, type):
        return self.parameter(Listed(type.name, 1, len(values), len(values), values=tuple(values)), "T")

    def find_sequence(self):
        """A base may point into the middle of its matrix, so that some sequences start before it."""
        self.starts, self.end = [], 0
        for length in self.lengths:
            self.starts.append(self.end + self.pick(0, 1, 7))
            self.end = self.starts[-1] + length
        self.skipped = self.pick(0, 0, self.end // 2)
        firsts = self.listed([start - self.skipped for start in self.starts], self.index)
        self.emit(
            f"first, length = tl.load({firsts} + sequence), tl.load({self.listed(self.lengths, self.index)} + sequence)"
        )

    def rows_of(self, type, used, height, skipped=0):
        """A pointer to a matrix of which only some rows are `used`."""
        columns = (self.heads - 1) * self.d + self.width
        name = self.parameter(Sparse(type.name, max(height, 1), columns, self.stride, used=tuple(used)), "X")
        return self.let("p", f"{name} + {self.number(skipped * self.stride)}") if skipped else name

    def end_to_end(self, type):
        used = [
            row for start, length in zip(self.starts, self.lengths, strict=True) for row in range(start, start + length)
        ]
        return self.rows_of(type, used, self.end, self.skipped)

    def access(self, base, token, place, transposed=False):
        """The pointers and the mask of the rows numbered `token`, which are at `place` in their sequence."""
        down, across = ("[None, :]", "[:, None]") if transposed else ("[:, None]", "[None, :]")
        token = f"({token}).to(tl.int64)" if self.one_in(4) else f"({token})"
        inside = self.pick(
            f"{place} < length", f"length > {place}", f"{place} <= length - 1", f"first + {place} < first + length"
        )
        tests = [f"({inside}){down}", *[f"(ds < {self.number(self.width)}){across}"] * (self.width < self.d)]
        return f"{base} + {token}{down} * {self.number(self.stride)} + head * {self.d} + ds{across}", " & ".join(tests)

    def pages(self):
        """A function that gives a new matrix of pages, and the text for the rows of the tokens `columns`."""
        size = self.pick(16, 8, 16, 32, 64, 256, 4)
        each = -(-max(1, *self.lengths) // max(size, self.n)) * max(size, self.n) // size
        table = self.rng.sample(range(each * len(self.lengths)), each * len(self.lengths))
        places = ((number * each, at) for number, length in enumerate(self.lengths) for at in range(length))
        used = [table[row + at // size] * size + at % size for row, at in places]
        mask = self.pick("", ", columns < length, 0", ", columns < length, 0", f", columns // {size} * {size} < length")
        entry = f"{self.listed(table, self.index)} + sequence * {self.number(each)} + columns // {size}"
        within = self.pick(f"columns % {size}", f"(columns & {size - 1})")
        return lambda: self.rows_of(
            self.operands, used, len(table) * size
        ), f"tl.load({entry}{mask}) * {size} + {within}"

    def attend(self):
        queries = self.access(self.end_to_end(self.operands), "first + rows", "rows")
        self.emit(f"q, acc = tl.load({', '.join(queries)}), tl.zeros(({self.m}, {self.d}), tl.float32)")
        matrix, tokens = self.pages() if self.one_in(2) else (lambda: self.end_to_end(self.operands), "first + columns")
        keys, values = matrix(), matrix()
        stop = f"tl.minimum(length, (block + 1) * {self.m})" if self.is_causal() else "length"
        by_tiles = self.one_in(3)
        with self.block(
            f"for n in range(tl.cdiv({stop}, {self.n})):" if by_tiles else f"for n in range(0, {stop}, {self.n}):"
        ):
            self.emit(f"columns = n{f' * {self.n}' * by_tiles} + tl.arange(0, {self.n})", f"tokens = {tokens}")
            transposed = self.one_in(2)
            k = f"tl.load({', '.join(self.access(keys, 'tokens', 'columns', transposed))}){'.T' * (not transposed)}"
            visible = self.pick(
                "rows[:, None] >= columns", "columns[None, :] < length", "rows[:, None] + first >= columns"
            )
            self.emit(f"scores = tl.where({visible}, tl.dot(q, {k}), 1.0)")
            v = f"tl.load({', '.join(self.access(values, 'tokens', 'columns'))})"
            self.emit(f"acc = tl.dot(tl.clamp(scores, -2.0, 2.0).to({self.operands}), {v}, acc)")
        pointers, mask = self.access(self.end_to_end(F16), "first + rows", "rows")
        self.emit(f"tl.store({pointers}, acc, {mask})")
