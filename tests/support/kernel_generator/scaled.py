"""Products with block scales, in each format and each mixture of them.

Four-bit floats have halves, so here a sum may end in a quarter. It is still never rounded.
"""

from differential import Matrix

from .grids import E2M1_PAIRS, Grids
from .writer import BF16, E4M3, E5M2

_FORMATS = {E4M3: "e4m3", E5M2: "e5m2", E2M1_PAIRS: "e2m1", BF16: "bf16"}


class Scaled(Grids):
    shuffled = False  # whether the scales are stored in Blackwell's blocks

    def choose_formats(self):
        self.types = self.among(
            (4, (E4M3, E4M3)),
            (4, (E2M1_PAIRS, E2M1_PAIRS)),
            (2, (self.pick(E4M3, E5M2), E5M2)),
            (2, (self.pick(E4M3, E5M2), E2M1_PAIRS)),
            (1, (E2M1_PAIRS, E4M3)),
            (not self.shuffled, (BF16, E2M1_PAIRS)),
        )
        self.operands, is_all_packed = self.types[0], set(self.types) == {E2M1_PAIRS}
        self.group = 16 if is_all_packed and self.one_in(4) else 32  # the elements that share a scale
        self.k = self.pick(128, 128, 256 if is_all_packed else 128, 128 if self.shuffled else 64)

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick(
            (4, 64, 64), (4, 128, 128), (4, 128, 64), (4, 128, 32), (8, 128, 64), (4, 32, 64), (2, 32, 32), (1, 16, 32)
        )
        self.shuffled = self.m == self.n == 128 and self.one_in(2)
        self.choose_formats()

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(2, 1, 3), self.pick(1, 1, 2)), self.pick(3, 1, 2, 4)

    def lack(self, axis):
        return self.pick(0, 32, 16) if axis == 2 else min(super().lack(axis), (self.m, self.n)[axis] // 2)

    def multiply(self):
        (M, N, _), (first, second), by_rows = self.sizes, self.types, not self.one_in(4)
        left = self.operand("rows", "row", self.m, M, self.M, False, first)
        right = self.operand("columns", "column", self.n, N, self.N, not by_rows, second)
        unscaled = 0 if first is BF16 else self.pick(0, 1) if self.one_in(8) and not self.shuffled else None

        def step(k):
            a, b = self.let("a", left(k)), self.let("b", right(k) + ".T" * by_rows)
            x = None if unscaled == 0 else self.scales("row", self.m, self.tiles[0], k)
            y = None if unscaled == 1 else self.scales("column", self.n, self.tiles[1], k)
            self.emit(f"acc = tl.dot_scaled({a}, {x}, {_FORMATS[first]!r}, {b}, {y}, {_FORMATS[second]!r}, acc)")

        self.along_the_depth(step, self.K, unrolled=self.trips <= 2 and self.one_in(3) and not self.plain)

    def scales(self, number, side, tiles, k):
        """Ones and twos, which may differ from trip to trip and from tile to tile."""
        count = self.k // self.group
        width = self.pick(16, 128, 512) if self.shuffled else count
        height = side * count // width
        type, low = ("uint8", 127) if self.group == 32 else (E4M3.name, 1)
        table = self.parameter(Matrix(type, tiles * self.trips * height, width, width, low=low, high=low + 1), "S")
        block = self.pick(f"{number} * {self.trips} + {k} // {self.k}", f"{k} // {self.k}", "0")
        rows = f"(({block}) * {height} + tl.arange(0, {height}))"
        stored = f"tl.load({table} + {rows}[:, None] * {width} + tl.arange(0, {width}))"
        if not self.shuffled:
            return stored
        return f"{stored}.reshape(1, {count // 4}, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape({side}, {count})"
