"""Grids of matrix products, as people write them: the kernels that get producers, persistence, ping-pong and multicast.

Each also does, before or after its loop, some of what such optimisations could spoil.
"""

from contextlib import contextmanager

from differential import Described, Matrix

from .observers import Observers
from .writer import BF16, E4M3, F16, F32, F64, I8, I32, SMALL, Scope, Type

E2M1_PAIRS = Type("uint8", "tl.uint8", 1, 255)
_HALF_OF_SHARED_MEMORY = 112 * 1024


class Grids(Observers):
    precision = ""  # the last argument of each dot
    may_describe = True  # whether its tiles may be loaded by descriptors, which need them whole in shared memory

    def is_plain(self):
        """Whether it is to be a product with nothing about it that stops an optimisation."""
        return self.one_in(3)

    def is_ragged(self):
        return self.one_in(2)

    def is_causal(self):
        return self.one_in(3) and not self.plain

    def body(self):
        self.plain = self.is_plain()
        self.choose_sizes()
        self.before_all()
        with self.tiles_of_the_output():
            self.emit(
                f"rows, columns = row * {self.m} + tl.arange(0, {self.m}), column * {self.n} + tl.arange(0, {self.n})",
                f"depths, acc = tl.arange(0, {self.k}), tl.zeros(({self.m}, {self.n}), {self.sums})",
            )
            self.multiply()
            self.write(self.arithmetic("acc", self.sums))
        self.after_all()
        return self.close()

    def choose_tile(self):
        self.warps, self.m, self.n = self.among(
            (8, (4, 64, 64)),
            (3, (4, 64, 32)),
            (3, (4, 128, 128)),
            (3, (8, 128, 64)),
            (2, (4, 128, 64)),
            (1, (4, 128, 256)),
            (1, (2, 32, 32)),
        )
        if self.plain:
            self.warps, self.m, self.n = self.pick((4, 64, 64), (4, 128, 128), (4, 64, 128), (8, 128, 64))
        self.operands, self.k = self.among((8, F16), (2, BF16), (1, I8), (2, E4M3)), self.pick(64, 64, 32, 128)

    def choose_counts(self):
        many = self.m * self.n <= 16384
        self.tiles = (self.pick(2, 3, 4, 5), self.pick(1, 2, 2)) if many else (self.pick(1, 2), 1)
        self.trips = self.pick(3, 1, 2, 3, 4, 5) if many and not self.plain else self.pick(3, 4)

    def choose_order(self):
        loops = not self.plain
        return self.among((5, "grid"), (2, "flat"), (3 * loops, "own loop"), (2 * loops, "repeating loop"))

    def lack(self, axis):
        """How far a ragged matrix falls short of whole tiles."""
        return self.pick(0, 16, 8, 0 if self.plain else 3)

    def choose_sizes(self):
        self.choose_tile()
        self.choose_counts()
        self.sums, self.ragged = {I8: I32, F64: F64}.get(self.operands, F32), self.is_ragged()
        lacking = (self.lack(axis) * self.ragged for axis in range(3))
        whole = self.tiles[0] * self.m, self.tiles[1] * self.n, self.trips * self.k
        self.sizes = M, N, K = [size - lack for size, lack in zip(whole, lacking, strict=True)]
        self.M, self.N, self.K = map(self.number, (M, N, K))
        self.order = self.choose_order()
        count = self.tiles[0] * self.tiles[1]
        self.grid = {"grid": self.tiles, "flat": (count,)}.get(self.order, (self.pick(1, 2, 3),))
        self.programs = count if self.order in ("grid", "flat") else self.grid[0]
        self.emit("pid = tl.program_id(0)" + " + tl.program_id(1) * tl.num_programs(0)" * (len(self.grid) > 1))

    def crowding_options(self):
        """A large grid, and just too many stages for two CTAs to share a multiprocessor of Hopper's."""
        stages = _HALF_OF_SHARED_MEMORY // ((self.m + self.n) * self.k * self.operands.itemsize) + 1
        options = {"num_stages": stages, "multiprocessors": 1, "alternate": False, "choose_counts": True}
        return options if stages <= 8 else {}

    @contextmanager
    def tiles_of_the_output(self):
        """The code inside has the numbers of a `row` and a `column` of tiles."""
        self.emit(f"high, wide = tl.cdiv({self.M}, {self.m}), tl.cdiv({self.N}, {self.n})")
        self.descriptors = self.one_in(2 if "loop" in self.order else 4) and self.may_describe
        if self.order == "grid":
            self.emit("row, column = tl.program_id(0), tl.program_id(1)")
            yield
        elif self.order == "flat":
            self.divide("pid")
            yield
        else:
            hints = ", flatten=True" * self.one_in(3) + ", warp_specialize=True" * self.one_in(4)
            if self.order == "own loop":
                header, number = "pid, high * wide, tl.num_programs(0)", "t"
            else:  # one program stores each tile twice, and the second must win
                self.grid, self.programs, header, number = (1,), 1, "2 * high * wide", "t // 2"
            with self.block(f"for t in tl.range({header}{hints}):", Scope(trip="t")):
                self.divide(f"({number})")
                yield

    def divide(self, number):
        if self.one_in(2):
            self.emit(f"row, column = {number} // wide, {number} % wide")
            return
        group = self.pick(2, 4)
        self.emit(
            f"first = {number} // ({group} * wide) * {group}",
            f"size = tl.minimum(high - first, {group})",
            f"row, column = first + {number} % size, {number} % ({group} * wide) // size",
        )

    def matrix(self, type, height, width, block):
        """A parameter and its stride. The stride is None for a descriptor."""
        stride = -(-width // 16) * 16 + self.pick(0, 16, 16, 64)
        if self.descriptors and self.one_in(2) and type is not E2M1_PAIRS:
            return self.parameter(Described(type.name, height, width, stride, block=block), "D"), None
        stride = width if not self.descriptors and self.one_in(4) else stride
        values = {"low": 0, "high": 255} if type is E2M1_PAIRS else {}
        base = self.parameter(Matrix(type.name, height, width, stride, **values), "X")
        if not self.descriptors:
            return base, self.number(stride)
        fields = f"[{self.number(height)}, {self.number(width)}], [{self.number(stride)}, 1], {list(block)}"
        with self.before(self.loops[0] if self.loops else None):
            return self.let("d", f"tl.make_tensor_descriptor({base}, {fields})"), None

    def wraps(self):
        """Whether an operand's index is kept in bounds without a mask."""
        return self.one_in(3)

    def wrapped(self, index, size):
        forms = f"({index} % {size})", f"tl.where({index} < {size}, {index}, 0)", f"tl.minimum({index}, {size} - 1)"
        return self.pick(forms[0], *forms)

    def operand(self, outer, number, side, size, text, transposed, type=None):
        """A function that loads a tile of `side` by the depth, or its transpose. Pairs are packed along the depth."""
        type, flip = type or self.operands, slice(None, None, -1 if transposed else 1)
        packed = type is E2M1_PAIRS
        depth, halved = self.k >> packed, " // 2" * packed
        depths = f"tl.arange(0, {depth})" if packed else "depths"
        base, stride = self.matrix(type, *(size, self.sizes[2] >> packed)[flip], (side, depth)[flip])
        if stride is None:
            return lambda k: f"{base}.load([{', '.join([f'{number} * {side}', k + halved][flip])}])"
        wraps = self.wraps()
        index = self.wrapped(outer, text) if wraps else outer
        if wraps and not transposed and self.one_in(2):  # untrue of a ragged tile, but harmless on a row's number
            index = f"tl.max_contiguous(tl.multiple_of({index}, {side}), {side})"
        along, across = ("[:, None]", "[None, :]")[flip]

        def load(k):
            k = f"tl.multiple_of({k}{halved}, {depth})" if self.one_in(4) and not k.isdigit() else k + halved
            steps = [f"{index}{along}", f"({k} + {depths}){across}"][flip]
            tests = [f"({k} + {depths} < {self.K}{halved}){across}", *[f"({outer} < {text}){along}"] * (not wraps)]
            return (
                f"tl.load({base} + {steps[0]} * {stride} + {steps[1]}{f', {chr(38).join(tests)}, 0.0' * self.ragged})"
            )

        return load

    def multiply(self):
        M, N, _ = self.sizes
        left = self.operand("rows", "row", self.m, M, self.M, False)
        by_rows = self.operands.itemsize == 1 or self.one_in(2)
        right = self.operand("columns", "column", self.n, N, self.N, not by_rows)
        causal = self.is_causal()

        def step(k):
            a, b = self.let("a", left(k)), self.let("b", right(k) + ".T" * by_rows)
            options = f", out_dtype={self.sums}" * (self.sums is not F32) + self.precision
            if causal and self.one_in(2):
                self.emit(
                    f"acc += tl.where(rows[:, None] >= {k} + tl.arange(0, {self.n}), tl.dot({a}, {b}{options}), 0)"
                )
            else:
                self.emit(f"acc = tl.dot({a}, {b}, acc{options})")

        stop = f"tl.minimum({self.K}, (row + 1) * {self.k})" if causal else self.K
        self.along_the_depth(step, stop, unrolled=self.one_in(6) and not self.plain)

    def along_the_depth(self, step, stop, unrolled):
        if unrolled:
            for trip in range(self.trips):
                step(str(trip * self.k))
            return
        with self.block(f"for k in tl.range(0, {stop}, {self.k}{', warp_specialize=True' * self.one_in(8)}):"):
            step("k")

    def write(self, value):
        M, N, _ = self.sizes
        value = self.let("c", value + " + t" * (self.order == "repeating loop"))
        if self.one_in(8):  # rows that overlap, added up
            hop = self.pick(16, 32, 0)
            out = self.parameter(Matrix(self.sums.name, 1, self.m * hop + self.n, self.m * hop + self.n), "X")
            at = f"{out} + tl.arange(0, {self.m})[:, None] * {self.number(hop)} + tl.arange(0, {self.n})"
            self.emit(f"tl.atomic_add({at}, {value}, sem={self.pick('relaxed', 'relaxed', 'acq_rel')!r})")
            return
        halves = self.descriptors and self.one_in(3)
        out, stride = self.matrix(self.sums, M, N, (self.m, self.n >> halves))
        if stride:
            mask = f", (rows < {self.M})[:, None] & (columns < {self.N})" * self.ragged
            self.emit(f"tl.store({out} + rows[:, None] * {stride} + columns, {value}{mask})")
        elif halves:
            self.emit(f"low, top = {value}.reshape({self.m}, 2, {self.n // 2}).permute(0, 2, 1).split()")
            self.emit(f"{out}.store([row * {self.m}, column * {self.n}], low)")
            self.emit(f"{out}.store([row * {self.m}, column * {self.n} + {self.n // 2}], top)")
        else:
            self.emit(f"{out}.store([row * {self.m}, column * {self.n}], {value})")


class Rows(Observers):
    """Rows so long that they are spread over a cluster, unless the kernel could tell; loops that are unrolled; or a
    few rows that are too wide for every warp to hold."""

    def body(self):
        return self.pick(self.spread, self.looped, self.decoding)()

    def decoding(self):
        self.programs, self.warps, self.grid = 2, self.pick(4, 8), (2,)
        depth, width, queries = self.pick((512, 32, 2), (512, 32, 2), (512, 16, 2), (1024, 32, 1))
        trips, type = self.pick(1, 2, 3), self.pick(F16, BF16)
        q, keys = (self.parameter(Matrix(type.name, rows, depth, depth), "X") for rows in (33, trips * width))
        out = self.parameter(Matrix("float32", 32, width, width), "X")
        self.emit(f"pid, d, n = tl.program_id(0), tl.arange(0, {depth}), tl.arange(0, {width})")
        self.before_all()
        self.emit(f"rows, acc = pid * 16 + tl.arange(0, 16)[:, None], tl.zeros((16, {width}), tl.float32)")
        self.emit(f"q, r = tl.load({q} + rows * {depth} + d), tl.load({q} + (rows + 1) * {depth} + d)")
        with self.block(f"for i in range({self.number(trips)}):"):
            self.emit(f"k = tl.load({keys} + (i * {width} + n) * {depth} + d[:, None])")
            self.emit("acc = tl.dot(q, k, acc)" + " - tl.dot(r, k)" * (queries > 1))
        self.emit(f"tl.store({out} + rows * {width} + n, {self.arithmetic('acc', F32)})")
        self.after_all()
        return self.close()

    def looped(self):
        self.programs, self.warps = 2, self.pick(1, 2, 4, 64)
        self.grid, side, trips = (2,), self.pick(128, 512), self.pick(2, 3, 7, 67, 72)
        length = side * trips - self.pick(0, 5)
        x, out = (self.parameter(Matrix("int32", 2, size, size), "X") for size in (length, side))
        self.emit(f"pid, at, total = tl.program_id(0), tl.arange(0, {side}), tl.zeros(({side},), tl.int32)")
        self.before_all()
        with self.block(f"for start in range(0, {side * trips}, {side}):"):
            loaded = f"tl.load({x} + pid * {length} + start + at, start + at < {self.number(length)}, 0)"
            self.emit(f"total += {self.arithmetic(loaded, I32)}")
        self.emit(f"tl.store({out} + pid * {side} + at, total)")
        self.after_all()
        return self.close()

    def spread(self):
        self.programs, self.warps = self.pick(1, 2), self.pick(16, 32, 64)
        self.grid, length = (self.programs,), 131072 - self.pick(0, 16, 1000)
        self.emit("pid, at = tl.program_id(0), tl.arange(0, 131072)")
        self.before_all()
        x = self.parameter(Matrix("int8", 1, length, length, low=-SMALL, high=SMALL), "X")
        self.emit(f"row = tl.load({x} + at, at < {self.number(length)}, 0).to(tl.int32) + pid")
        out = self.parameter(Matrix("int32", 1, self.programs, self.programs), "X")
        self.emit(f"tl.store({out} + pid, tl.{self.pick('sum', 'max')}({self.arithmetic('row', I32)}))")
        self.after_all()
        return self.close()
