"""Writes random kernels whose loops are hard to pipeline, each as a script that checks itself (see differential.py).

Every kernel has just one right answer. All its numbers are whole, and a bound on each is tracked so that none is ever
rounded, in whatever order it is summed. Programs share memory only through atomics that commute. Each access gets a
matrix of just the size that it needs, so running ahead of a loop or beyond a mask is out of bounds or reads a NaN.

A kernel is written from its results backwards: a statement asks for a tile of some shape, which is loaded, or reused,
or made of other tiles. Each kernel draws on only some of `FEATURES`, so plain ones turn up as well as wild ones.
"""

from __future__ import annotations

import textwrap
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

from differential import Alias, Described, Matrix
from hypothesis import strategies as st

FEATURES = (
    *("masks", "odd masks", "other", "unaligned", "transposes", "indirection", "carried pointers", "descriptors"),
    *("odd loops", "nests", "branches", "delays", "scalars", "hints", "types", "small tiles"),
    *("arithmetic", "reductions", "shuffles", "chains", "stores", "aliases", "atomics"),
)


@dataclass(frozen=True)
class Type:
    name: str
    in_kernel: str
    itemsize: int
    exact: int  # it holds every whole number up to this size


F16, BF16 = Type("float16", "tl.float16", 2, 2**11), Type("bfloat16", "tl.bfloat16", 2, 2**8)
F32, F64 = Type("float32", "tl.float32", 4, 2**24), Type("float64", "tl.float64", 8, 2**31 - 1)
E4M3, E5M2 = Type("float8_e4m3fn", "tl.float8e4nv", 1, 16), Type("float8_e5m2", "tl.float8e5", 1, 8)
I8, I16 = Type("int8", "tl.int8", 1, 2**7 - 1), Type("int16", "tl.int16", 2, 2**15 - 1)
I32, I64 = Type("int32", "tl.int32", 4, 2**31 - 1), Type("int64", "tl.int64", 8, 2**31 - 1)
FP8 = (E4M3, E5M2)
SMALL = 2  # the bound on what memory holds at first, and on a tile that has been squashed


@dataclass(frozen=True)
class Tile:
    text: str
    shape: tuple[int, ...]
    type: Type
    bound: int

    def __str__(self):
        return self.text


@dataclass
class Accumulator:
    tile: Tile
    room: int  # how much may still be added to it


@dataclass(frozen=True)
class Position:
    """A scalar from 0 to `top`. If it has a `stride`, it starts at zero and grows by that in each trip."""

    text: str
    top: int
    stride: int = 0
    stop: tuple[str, int] | None = None  # the loop's bound, if it is the loop's index


@dataclass
class Scope:
    """The kernel's body, an arm of a branch, or the body of a loop, whose `trip` counts from zero to `trips - 1`."""

    trip: str = ""
    trips: int = 1
    index: Position | None = None
    lines: list[str] = field(default_factory=list)
    closing: list = field(default_factory=list)  # functions that write its last statements
    advances: list[str] = field(default_factory=list)  # and the lines after those
    tiles: list[Tile] = field(default_factory=list)
    accumulators: list[Accumulator] = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)


def scripts(engine):
    """The Hypothesis strategy."""
    return st.randoms(use_true_random=False).map(lambda rng: write_script(rng, engine))


def write_script(rng, engine):
    return Writer(rng).script(engine)


class Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, lambda *options: rng.choice(options)
        wildness = self.pick(2, 3, 4, 6)
        self.features = {feature for feature in FEATURES if rng.randrange(10) >= 10 - wildness}
        self.programs, self.warps = self.pick(1, 2, 2, 3), self.pick(4, 4, 4, 4, 1, 2, 8, 8)
        self.operands = self.pick(F16, BF16, F32, I8, E4M3, E5M2) if self.has("types") else F16
        self.sums = I32 if self.operands is I8 else F32
        self.limit = 2**12 if self.operands in FP8 else 2**22  # tensor cores add fp8 products in about 14 bits
        rows = {1: (16, 32), 2: (32, 16), 4: (64, 64, 64, 32, 128), 8: (64, 128, 128, 32)}[self.warps]
        self.m = self.pick(*rows)
        self.n, self.k = (
            self.pick(*[side for side in (32, 16, 64) if side * self.m <= 1024 * self.warps]) for _ in "nk"
        )
        self.arguments, self.names, self.scopes, self.fuel = {}, 0, [Scope()], self.pick(4, 8, 12, 20)

    def script(self, engine):
        self.emit("pid = tl.program_id(0)")
        for _ in range(self.pick(1, 1, 1, 2)):
            self.loop()
        body = textwrap.indent("\n".join(self.closed(self.scopes[0])), "    ")
        options = {"num_warps": self.warps, "num_stages": self.pick(3, 1, 2, 3, 4, 5, 6)}
        if self.one_in(3):
            options["seed"] = self.rng.randint(1, 99)
        if self.one_in(8):
            options["assemble"] = True
        arguments = "".join(f"    {name}={spec!r},\n" for name, spec in self.arguments.items())
        return (
            "import headrace as triton\nimport headrace.language as tl\n"
            "from differential import Alias, Described, Matrix, compare\n\n\n"
            f"@triton.jit\ndef kernel({', '.join(self.arguments)}):\n{body}\n\n\n"
            f"compare(\n    kernel, {self.programs}, {engine!r}, {options},\n{arguments})\n"
        )

    # Choices

    def has(self, feature):
        return feature in self.features

    def one_in(self, count, feature=None):
        return (feature is None or self.has(feature)) and self.rng.randrange(count) == count - 1

    def among(self, *weighted):
        """One of some (weight, thing); a weight may be false. The first is the simplest."""
        return self.pick(*[thing for weight, thing in weighted for _ in range(int(weight))])

    def shape(self):
        small = self.has("small tiles")
        return self.among(
            (5, (self.m, self.n)),
            (2, (self.m, self.k)),
            (1, (self.m,)),
            (2 * small, (self.pick(1, 2, 8), self.pick(1, 4, self.n))),
            (small, (self.pick(1, 8, 256, 512),)),
        )

    def type(self):
        return self.pick(F32, F16, BF16, I32, I8, I16, F64, I64) if self.has("types") else self.pick(F32, F16)

    # Names, lines and scopes

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def parameter(self, spec, stem="n"):
        name = self.name(stem)
        self.arguments[name] = spec
        return name

    def number(self, value):
        """Known only at run time, or else at compile time."""
        return str(value) if self.one_in(3) else self.parameter(value)

    def emit(self, line):
        self.scopes[-1].lines.append(line)

    def let(self, stem, text):
        name = self.name(stem)
        self.emit(f"{name} = {text}")
        return name

    def define(self, text, shape, type, bound):
        tile = Tile(self.let("t", text), shape, type, bound)
        self.scopes[-1].tiles.append(tile)
        return tile

    @property
    def loops(self):
        return [scope for scope in self.scopes if scope.trip]

    def visible(self, kind):
        return [item for scope in self.scopes for item in getattr(scope, kind)]

    @contextmanager
    def before(self, loop):
        """Write just above a loop that is still open. With None, stay here."""
        scopes = self.scopes
        self.scopes = scopes[: next((at for at, scope in enumerate(scopes) if scope is loop), len(scopes))]
        yield
        self.scopes = scopes

    @contextmanager
    def block(self, header, scope):
        self.scopes = [*self.scopes, scope]
        yield
        lines = self.closed(scope)
        self.scopes = self.scopes[:-1]
        self.scopes[-1].lines += [header, *("    " + line for line in lines)]

    def closed(self, scope):
        while scope.closing:
            scope.closing.pop(0)()
        return scope.lines + scope.advances

    # Control flow

    def loop(self):
        outer = prod(scope.trips for scope in self.scopes)
        trips = self.pick(*[count for count in (3, 0, 1, 2, 4, 5, 7, 8, 9) if count * outer <= 24])
        odd, index, scope = self.has("odd loops"), self.name("i"), Scope(trips=max(trips, 1))
        form = self.among((2, "count"), (3, "strided"), (1, "persistent"), (4 * odd, "general"), (odd, "while"))
        if form == "while":
            self.emit(f"{index} = 0")
            header, scope.trip = f"while {index} < {self.trip_count(trips)}:", index
            scope.advances.append(f"{index} += 1")
        else:
            bounds = getattr(self, f"{form}_bounds")(index, trips, scope)
            hints = [f"num_stages={self.rng.randint(1, 6)}"] * self.one_in(2)
            hints += ["flatten=True"] * (not self.loops and self.one_in(2, "nests"))
            hints += ["warp_specialize=True"] * self.one_in(3, "hints")
            hints += [f"loop_unroll_factor={self.pick(2, 3)}"] * self.one_in(6, "hints")
            header = f"for {index} in {'tl.' * bool(hints)}range({', '.join([bounds, *hints])}):"
            if self.one_in(4):
                scope.trip = self.let("trip", "0")
                scope.advances.append(f"{scope.trip} += 1")
        with self.block(header, scope):
            if len(self.loops) == 1 and self.has("nests") and not self.one_in(4):
                self.statements(self.pick(0, 0, 1))
                self.loop()
                self.statements(self.pick(0, 0, 1))
            else:
                self.statements(self.pick(1, 1, 2, 3))

    def trip_count(self, most):
        """No more than `most`, and perhaps negative."""
        odd = self.has("odd loops")
        return self.among(
            (3, lambda: self.number(most)),
            (1, lambda: f"{self.number(most)} - {self.pick('pid', '2 * pid', *[loop.trip for loop in self.loops])}"),
            (odd, lambda: self.let("count", self.lookup(0, most))),
        )()

    def count_bounds(self, index, trips, scope):
        scope.trip = index
        return self.trip_count(trips)

    def strided_bounds(self, index, trips, scope):
        stop = max(trips * self.k - self.pick(0, 0, 8, 3), 0)
        text = self.number(stop)
        scope.trip = f"({index} // {self.k})"
        scope.index = Position(index, (scope.trips - 1) * self.k, self.k, (text, stop) if stop else None)
        return f"0, {text}, {self.k}"

    def persistent_bounds(self, index, trips, scope):
        scope.trip = f"({index} // tl.num_programs(0))"
        return f"pid, {self.number(trips * self.programs - self.rng.randrange(self.programs))}, tl.num_programs(0)"

    def general_bounds(self, index, trips, scope):
        """Of either direction, and perhaps so near the end of the integers that one more step would overflow."""
        step = self.pick(1, -1, 3, -7, 32, 2**27)
        sign, top = (1 if step > 0 else -1), self.pick(2**31 - 1, 2**31 - 1, 2**63 - 1)
        span = trips * step - sign * self.rng.randrange(min(abs(step), 8))
        start = self.pick(0, -5, 17, sign * top - max(sign * span, 0) * sign, -sign * (top - 8), 2**40)
        stop = start + span
        start, stop, step = (
            str(n) if abs(n) < 2**31 and self.one_in(3) else self.parameter(n) for n in (start, stop, step)
        )
        scope.trip = f"(({index} - {start}) // {step}).to(tl.int32)"
        return f"{start}, {stop}, {step}"

    def branch(self):
        with self.block(f"if {self.condition()}:", Scope()):
            self.statements(self.pick(1, 1, 2))
        if self.one_in(2):
            with self.block("else:", Scope()):
                self.statements(1)

    def condition(self):
        trip = self.pick(*[loop.trip for loop in self.loops[::-1]] or ["pid"])
        return self.among(
            (2, lambda: f"{trip} % {self.pick(2, 3)} == {self.pick(0, 1)}"),
            (2, lambda: f"{trip} {self.pick('<', '>=', '==')} {self.number(self.pick(0, 2, 3))}"),
            (2, lambda: f"{self.lookup(0, 1)} != 0"),
            (1, lambda: f"pid != {self.pick(0, 1)}"),
            (self.has("scalars"), lambda: f"({self.scalar()} & 1) == 0"),
        )()

    # Statements

    def statements(self, count):
        for _ in range(count):
            self.fuel -= 1
            more, has = self.fuel > 0 and len(self.scopes) < 4, self.has
            self.among(
                (2, self.add_up),
                (7, self.multiply_add),
                (4 * has("stores"), lambda: self.store(self.tile(self.shape()))),
                (4 * has("aliases"), lambda: self.store(self.recalled(self.shape()))),
                (3 * has("atomics"), self.atomic),
                (2 * has("scalars"), self.update_scalar),
                (5 * (more and has("branches")), self.branch),
                (more and has("nests"), self.loop),
                (3 * bool(self.visible("accumulators")), self.disturb),
            )()

    def accumulator(self, shape, increment):
        """One that has room for `increment` each time that this line runs; it is stored when its scope ends."""
        needed = increment * prod(scope.trips for scope in self.scopes)
        known = [acc for acc in self.visible("accumulators") if acc.tile.shape == shape and acc.room >= needed]
        if known and not self.one_in(3):
            acc = self.pick(*known)
        else:
            fits = needed + SMALL <= self.limit
            with self.before(self.pick(self.loops[-1], *self.loops[::-1]) if fits else None):
                start = self.cast(self.load(shape), self.sums, SMALL) if self.one_in(5) else self.full(shape, self.sums)
                acc = Accumulator(self.define(start.text, shape, self.sums, self.limit), self.limit - SMALL)
                self.scopes[-1].accumulators.append(acc)
                self.scopes[-1].closing.append(lambda: self.store(self.epilogue(acc.tile)))
        acc.room -= needed
        return acc.tile

    def epilogue(self, tile):
        return self.combined(tile, self.tile(tile.shape)) if self.one_in(3, "arithmetic") else tile

    def add_up(self):
        value = self.cast(self.tile(self.shape()), self.sums, 64)
        acc = self.accumulator(value.shape, value.bound)
        self.emit(self.pick(f"{acc} += {value}", f"{acc} -= {value}", f"{acc} = tl.maximum({acc}, {value})"))

    def multiply_add(self):
        shape = self.among((4, (self.m, self.n)), (1, (self.m, self.k)), (self.has("small tiles"), (16, 16)))
        operands, options, bound = self.factors(shape)
        acc = self.accumulator(shape, bound)
        self.emit(
            f"{acc} += tl.dot({operands}{options})" if self.one_in(3) else f"{acc} = tl.dot({operands}, {acc}{options})"
        )

    def disturb(self):
        """Something that an asynchronous dot has to be finished for."""
        acc = self.pick(*self.visible("accumulators")).tile
        match self.pick("read", "flush", "scale", "select"):
            case "read":
                self.store(acc)
            case "flush":
                self.store(acc)
                self.emit(f"{acc} = {self.full(acc.shape, acc.type)}")
            case "scale":
                signs = self.cast(self.tile(acc.shape[:1]), I32, 64)
                self.emit(
                    f"{acc} = {acc} * (({signs} & 2) - 1).to({acc.type.in_kernel}){'[:, None]' * (len(acc.shape) - 1)}"
                )
            case "select":
                self.emit(f"{acc} = tl.where({self.condition()}, {self.full(acc.shape, acc.type)}, {acc})")

    def update_scalar(self):
        change, known = self.scalar(), self.visible("scalars")
        if known and self.one_in(2):
            name = self.pick(*known)
        else:
            with self.before(self.pick(*self.loops)):
                name = self.let("s", self.pick("0", "pid + 5"))
                self.scopes[-1].scalars.append(name)
                self.scopes[-1].closing.append(lambda: self.store(Tile(name, (), I32, 0)))
        self.emit(f"{name} = {self.pick(f'{name} * 3 + ', f'{name} + ', '')}{change}")

    def scalar(self):
        """Any int32."""
        known, loops = self.visible("scalars"), self.loops
        return self.among(
            (1, lambda: "(pid + 1)"),
            (2 * bool(loops), lambda: self.pick(*loops).trip),
            (bool(loops), lambda: f"(100 // ({self.number(loops[-1].trips)} - {loops[-1].trip}))"),
            (2, lambda: self.lookup(-9, 9)),
            (4 * bool(known), lambda: self.pick(*known)),
            (
                self.has("reductions"),
                lambda: f"tl.{self.pick('sum', 'max')}({self.cast(self.tile(self.shape()), I32, 64)})",
            ),
            (self.has("atomics"), lambda: self.let("s", f"tl.atomic_add({self.table(self.programs, 0, 5)} + pid, 3)")),
        )()

    # Tiles

    def tile(self, shape, type=None):
        """Any tile of this shape. `type` is only a wish."""
        self.fuel -= 1
        has, more, matrix = self.has, self.fuel > 0, len(shape) == 2
        known = [tile for tile in self.visible("tiles") if tile.shape == shape]
        known += [self.transposed(tile) for tile in self.visible("tiles") if matrix and tile.shape == shape[::-1]]
        return self.among(
            (8, lambda: self.load(shape, type)),
            (4 * bool(known), lambda: self.pick(*known)),
            (more and has("arithmetic"), lambda: self.pattern(shape)),
            (2 * (more and bool(self.loops)), lambda: self.invariant(shape, type)),
            (3 * (more and matrix and has("transposes")), lambda: self.transposed(self.tile(shape[::-1], type))),
            (4 * (more and has("arithmetic")), lambda: self.combined(self.tile(shape, type), self.tile(shape, type))),
            (2 * (more and matrix and has("arithmetic")), lambda: self.with_vector(self.tile(shape, type))),
            (8 * (more and not matrix and has("reductions") and shape[0] <= self.m), lambda: self.reduced(shape)),
            (3 * (more and has("shuffles") and prod(shape) > 1), lambda: self.shuffled(self.tile(shape, type))),
            (6 * (more and matrix and has("chains") and min(shape) >= 16), lambda: self.product(shape)),
            (4 * (more and has("delays") and bool(self.loops)), lambda: self.delayed(shape, type or self.type())),
            (2 * (more and has("branches")), lambda: self.chosen(shape, type or self.type())),
            (3 * (more and has("aliases") and bool(self.loops)), lambda: self.recalled(shape, type)),
        )()

    def cast(self, tile, type, limit=2**31):
        """Numbers that would be too large are squashed first, in a way that keeps their low bits."""
        if tile.type in FP8 and (tile.type is not type or tile.bound > limit):
            tile = Tile(f"{tile}.to(tl.{self.pick('float16', 'float32')})", tile.shape, None, tile.bound)
        if tile.bound > min(limit, type.exact):
            whole = f"{tile}.to(tl.int32)"
            tile = Tile(self.pick(f"(({whole} & 3) - 1)", f"({whole} % 3)"), tile.shape, I32, SMALL)
        if type in FP8 and tile.type in (I8, I16, I32, I64):
            tile = Tile(f"{tile}.to(tl.float32)", tile.shape, F32, tile.bound)
        return tile if tile.type is type else Tile(f"{tile}.to({type.in_kernel})", tile.shape, type, tile.bound)

    def full(self, shape, type):
        value = self.pick(0, 0, 1)
        if type in FP8:
            return self.cast(Tile(f"tl.full({shape}, {value}, tl.float32)", shape, F32, 1), type)
        return Tile(f"tl.full({shape}, {value}, {type.in_kernel})", shape, type, 1)

    def pattern(self, shape):
        sides = " + 2 * ".join(self.spread(f"tl.arange(0, {side})", axis, shape) for axis, side in enumerate(shape))
        return self.define(f"({sides} + {self.scalar()}) % 3", shape, I32, SMALL)

    def invariant(self, shape, type):
        with self.before(self.pick(*self.loops)):
            return self.tile(shape, type)

    def transposed(self, tile):
        return Tile(f"tl.trans({tile})", tile.shape[::-1], tile.type, tile.bound)

    def combined(self, left, right):
        type = self.pick(F32, I32, F32 if left.type in FP8 else left.type)
        most = min(type.exact, self.limit)
        text, limit, bound = self.pick(
            ("{0} + {1}", most // 2, sum),
            ("{0} - {1}", most // 2, sum),
            ("{0} * {1}", int(most**0.5), prod),
            ("tl.maximum({0}, {1})", most, max),
            ("tl.where({0} > 0, {0}, {1})", most, max),
        )
        operands = [self.cast(tile, type, limit) for tile in (left, right)]
        text = f"({text.format(*operands)}).to({type.in_kernel})"
        return self.define(text, left.shape, type, bound([tile.bound for tile in operands]))

    def with_vector(self, tile):
        axis = self.pick(0, 1)
        vector = self.tile(tile.shape[axis : axis + 1])
        return self.combined(tile, Tile(self.spread(vector, axis, tile.shape), tile.shape, vector.type, vector.bound))

    def reduced(self, shape):
        axis, other, type = self.pick(1, 0), self.pick(self.n, self.k, 4), self.pick(F32, I32)
        source = self.cast(self.tile((*shape, other) if axis else (other, *shape)), type, self.limit // other)
        function = self.pick("sum", "max", "min", "argmax")
        return self.define(f"tl.{function}({source}, {axis}).to({type.in_kernel})", shape, type, source.bound * other)

    def shuffled(self, tile):
        shape, axis = tile.shape, self.pick(*[axis for axis, side in enumerate(tile.shape) if side > 1])
        match self.pick("cumsum", "reshape", "join"):
            case "cumsum":
                tile = self.cast(tile, self.pick(F32, I32), 16)
                text = f"tl.cumsum({tile}, {axis}, reverse={self.one_in(2)})"
                return self.define(text, shape, tile.type, tile.bound * shape[axis])
            case "reshape":
                text = f"tl.reshape(tl.trans(tl.reshape({tile}, (2, {prod(shape) // 2}))), {shape})"
            case "join":
                even, odd = self.name("t"), self.name("t")
                self.emit(
                    f"{even}, {odd} = tl.split(tl.reshape({tile}, {(*shape[:axis], prod(shape[axis:]) // 2, 2)}))"
                )
                text = f"tl.reshape(tl.join({odd}, {even}), {shape})"
        return self.define(text, shape, tile.type, tile.bound)

    def factors(self, shape):
        """The operands of a dot as text, its options, and a bound on the product."""
        type, (rows, columns) = self.operands, shape
        inner = max(self.pick(self.k, self.k, self.n), 32 // type.itemsize, 16)
        a, b = (self.cast(self.tile(side, type), type, SMALL + 1) for side in ((rows, inner), (inner, columns)))
        options = ", out_dtype=tl.int32" * (type is I8)
        if type is F32 and rows * columns * inner <= 2**13 * self.warps and self.one_in(3):
            options = ', input_precision="ieee"'
        if type in FP8 and self.one_in(3):
            options = ", max_num_imprecise_acc=32"
        return f"{a}, {b}", options, inner * a.bound * b.bound

    def product(self, shape):
        operands, options, bound = self.factors(shape)
        return self.define(f"tl.dot({operands}{options})", shape, self.sums, bound)

    def delayed(self, shape, type):
        """A tile from one to three trips ago."""
        loop = self.pick(*self.loops[::-1])
        with self.before(loop):
            starts = [
                self.load(shape, type) if self.one_in(3) else self.full(shape, type) for _ in range(self.pick(1, 2, 3))
            ]
            line = [self.define(self.cast(start, type, SMALL).text, shape, type, SMALL) for start in starts]
            if self.one_in(2):
                self.scopes[-1].closing.append(lambda: self.store(line[0]))

        def shift():
            fresh = self.let("t", self.cast(self.tile(shape, type), type, SMALL))
            for older, newer in zip(line, [*line[1:], fresh], strict=True):
                self.emit(f"{older} = {newer}")

        loop.closing.append(shift)
        return line[0]

    def chosen(self, shape, type):
        """A tile that comes out of a branch."""
        name, both = self.name("t"), self.one_in(2)
        if not both:
            self.emit(f"{name} = {self.cast(self.tile(shape, type), type, SMALL)}")
        for header in [f"if {self.condition()}:", "else:"][: 1 + both]:
            with self.block(header, Scope()):
                self.emit(f"{name} = {self.cast(self.tile(shape, type), type, SMALL)}")
        return Tile(name, shape, type, SMALL)

    # Memory

    def table(self, size, low, high):
        return self.parameter(Matrix("int32", 1, size, size, low=low, high=high), "T")

    def slot(self):
        """A number of its own for each time that this line runs, in any program."""
        text, count = "pid", self.programs
        for loop in self.loops:
            text, count = f"({text} * {loop.trips} + {loop.trip})", count * loop.trips
        return Position(text, count - 1)

    def lookup(self, low, high):
        slot = self.slot()
        if self.one_in(4, "indirection"):
            slot = Position(self.lookup(0, 3), 3)
        return f"tl.load({self.table(slot.top + 1, low, high)} + {slot.text})"

    def position(self, side, moving, aligned):
        """Where a load starts along one axis. If `aligned`, that is a multiple of 16 or of `side`."""
        loop = self.loops[-1] if self.loops else None
        stride = side if aligned or not self.one_in(3, "unaligned") else self.pick(1, 3, side + 2)

        def scaled(text, top, linear=False):
            return Position(f"{text} * {stride}", top * stride, stride * linear)

        return self.among(
            (0 if moving and loop else 3, lambda: Position("0", 0)),
            (0 if moving and loop else 3, lambda: scaled("pid", self.programs - 1)),
            (4 * bool(loop), lambda: scaled(loop.trip, loop.trips - 1, linear=True)),
            (8 * bool(loop and loop.index), lambda: loop.index),
            (bool(loop) and self.has("odd loops"), lambda: scaled(f"({loop.trips - 1} - {loop.trip})", loop.trips - 1)),
            (4 * self.has("indirection"), lambda: scaled(self.let("at", self.lookup(0, 3)), 3)),
            (2 * self.has("scalars"), lambda: scaled(self.let("at", f"{self.scalar()} & 3"), 3)),
        )()

    def spread(self, vector, axis, shape):
        return f"{vector}{('[:, None]', '[None, :]')[axis]}" if len(shape) == 2 else str(vector)

    def can_describe(self, shape, type):
        fits = len(shape) == 2 and shape[1] * type.itemsize >= 16
        return fits and self.has("descriptors") and not self.one_in(4)

    def load(self, shape, type=None):
        type, axis = type or self.type(), self.rng.randrange(len(shape))
        loop, boxed = self.loops[-1] if self.loops else None, self.can_describe(shape, type)
        with self.before(loop):
            origin = [self.position(side, False, boxed) if at != axis else None for at, side in enumerate(shape)]
        origin[axis] = self.position(shape[axis], True, boxed)
        if boxed:
            row = origin[0].text + " - 3" * self.one_in(3, "odd masks")
            return self.define(
                f"{self.descriptor(shape, type, origin)}.load([{row}, {origin[1].text}])", shape, type, SMALL
            )
        carried = axis if origin[axis].stride and self.has("carried pointers") and not self.one_in(4) else None
        pointers, mask = self.pointers(shape, type, origin, reading=True, carried=carried)
        if mask:
            mask += self.among((1, ""), (1, ", other=0.0"), (3 * self.has("other"), f", other={self.pick(1.0, -2.0)}"))
        hint = self.pick(', cache_modifier=".cg"', ', eviction_policy="evict_last"') * self.one_in(4, "hints")
        return self.define(f"tl.load({pointers}{mask}{hint})", shape, type, SMALL)

    def extent(self, side, position, ragged):
        """The size of a matrix along one axis, as text and as a number."""
        if ragged and position.stop and side == position.stride:
            return position.stop
        size = max(position.top + side - (self.pick(0, 16, 8, 1, side // 2 + 3, side) if ragged else 0), 1)
        return self.number(size) if ragged else str(size), size

    def pointers(self, shape, type, origin, reading, carried=None):
        """The pointers to a window on a new matrix, and `, mask=...` if there is one.

        Along the axis `carried` they are advanced at the end of each trip, instead of being worked out again.
        """
        indices, sizes, masks = [], [], []
        for axis, (side, position) in enumerate(zip(shape, origin, strict=True)):
            ragged, steps = self.one_in(2, "masks") or self.one_in(3, "odd masks"), f"tl.arange(0, {side})"
            index, (extent, size) = f"({position.text} + {steps})", self.extent(side, position, ragged)
            if reading and carried is None and self.one_in(4, "indirection"):
                index = self.let("rows", f"tl.load({self.table(position.top + side, 0, size - 1)} + {index})")
            elif reading and carried is None and ragged and self.one_in(5):
                index = f"({index} % {extent})"
            elif ragged:
                test = self.pick(
                    f"{index} < {extent}", f"{steps} < {extent} - {position.text}", f"{extent} - 1 >= {index}"
                )
                masks.append(self.spread(f"({test})", axis, shape))
            if carried is None and self.one_in(6, "odd masks"):
                index = f"({index} - {self.pick(1, 8)})"
                masks.append(self.spread(f"({index} >= 0)", axis, shape))
            indices.append(self.spread(steps if axis == carried else index, axis, shape))
            sizes.append(size)
        if self.one_in(4, "odd masks"):
            masks.append(f"({self.condition()})")
        if len(shape) == 2 and self.one_in(6, "odd masks"):
            masks.append(f"(tl.arange(0, {shape[0]})[:, None] >= tl.arange(0, {shape[1]})[None, :])")

        inner = 0 if len(shape) == 1 or self.one_in(3, "transposes") else 1
        unaligned = self.has("unaligned")
        stride = -(-sizes[inner] // 16) * 16 + self.among((3, 0), (1, 16), (unaligned, 2), (unaligned, 3))
        shift = self.among((4, 0), (unaligned, 1), (unaligned, 4))
        base = self.parameter(
            Matrix(type.name, prod(sizes) // sizes[inner], sizes[inner], stride, shift), "XY"[not reading]
        )
        scales = ["" if axis == inner else f" * {self.number(stride)}" for axis in range(len(shape))]
        wide = ".to(tl.int64)" * self.one_in(8)
        offsets = " + ".join(index + wide + scale for index, scale in zip(indices, scales, strict=True))
        pointers = f"{base} + ({offsets})" if self.one_in(3) else f"{base} + {offsets}"
        if carried is not None:
            with self.before(self.loops[-1]):
                pointers = self.let("p", pointers)
            self.loops[-1].advances.append(f"{pointers} += {origin[carried].stride}{scales[carried]}")
        return pointers, f", mask={' & '.join(masks)}" * bool(masks)

    def descriptor(self, shape, type, origin):
        """One for a new matrix, made on the host, or before a loop, or in one from values that change."""
        (rows, height), (columns, width) = (self.extent(*axis, True) for axis in zip(shape, origin, strict=True))
        stride, place = -(-width // 16) * 16 + self.pick(0, 16), self.pick("host", "host", "outside", "here")
        if place == "host":
            return self.parameter(Described(type.name, height, width, stride, block=shape), "D")
        if place == "outside":
            base = self.parameter(Matrix(type.name, height, width, stride), "X")
        else:
            slot = self.slot()
            base = self.parameter(Matrix(type.name, height * (slot.top + 1), width, stride), "X")
            base, rows = f"{base} + {slot.text} * {height * stride}", self.pick(rows, self.lookup(1, height))
        with self.before(self.loops[0] if place == "outside" and self.loops else None):
            return self.let(
                "d",
                f"tl.make_tensor_descriptor({base}, [{rows}, {columns}], [{self.number(stride)}, 1], {list(shape)})",
            )

    def place_for(self, shape, shared=False):
        slot = Position("0", 0) if shared else self.slot()
        origin = [Position("0", 0)] * len(shape)
        axis = self.rng.randrange(len(shape))
        origin[axis] = Position(f"{slot.text} * {shape[axis]}", slot.top * shape[axis])
        return origin

    def store(self, tile):
        if not tile.shape:
            slot = self.slot()
            self.emit(f"tl.store({self.table(slot.top + 1, -9, 9)} + {slot.text}, {tile})")
            return
        type = self.type() if self.one_in(3) else tile.type
        tile, origin = self.cast(tile, type), self.place_for(tile.shape)
        if self.can_describe(tile.shape, type):
            self.emit(
                f"{self.descriptor(tile.shape, type, origin)}.store([{origin[0].text}, {origin[1].text}], {tile})"
            )
        else:
            pointers, mask = self.pointers(tile.shape, type, origin, reading=False)
            self.emit(f"tl.store({pointers}, {tile}{mask})")

    def atomic(self):
        shape, type, shared = self.shape(), self.pick(I32, F32), not self.one_in(3)
        kind = self.pick("add", "add", *(("max", "min", "xor", "or") if type is I32 else ()))
        tile, origin = self.cast(self.tile(shape), type, 2**12), self.place_for(shape, shared)
        if self.can_describe(shape, type):
            self.emit(
                f"{self.descriptor(shape, type, origin)}.atomic_{kind}([{origin[0].text}, {origin[1].text}], {tile})"
            )
            return
        pointers, mask = self.pointers(shape, type, origin, reading=False)
        call = f"tl.atomic_{kind}({pointers}, {tile}{mask}, sem={self.pick('relaxed', 'relaxed', 'acq_rel')!r})"
        if shared:
            self.emit(call)
        else:
            self.store(self.define(call, shape, type, SMALL))

    def recalled(self, shape, type=None):
        """A tile from memory that the loop also writes, through the same argument or through one that may overlap."""
        loop, type, size = self.loops[-1], type or self.type(), prod(shape)
        slots, dense = (
            loop.trips + 3,
            " + ".join(
                f"{self.spread(f'tl.arange(0, {side})', axis, shape)} * {prod(shape[axis + 1 :])}"
                for axis, side in enumerate(shape)
            ),
        )
        memory = Matrix(type.name, slots * self.programs, size, size)
        source = self.parameter(memory, "Z")
        target = self.pick(None, Alias(source), Alias(source, size), memory)
        target, barriers = self.parameter(target, "Z") if target else source, self.one_in(4)
        read, written = (
            f"(pid * {slots} + {self.pick('0', loop.trip, f'{loop.trip} + 1', f'{loop.trip} // 2')})" for _ in "rw"
        )

        def described(base):
            rows, columns = (slots * self.programs - (base != source)) * shape[0], shape[1]
            with self.before(self.loops[0]):
                return self.let(
                    "d", f"tl.make_tensor_descriptor({base}, [{rows}, {columns}], [{columns}, 1], {list(shape)})"
                )

        def write_back():
            value = self.cast(self.combined(tile, self.tile(shape, type)), type, SMALL)
            if self.can_describe(shape, type):
                line = f"{described(target)}.store([{written} * {shape[0]}, 0], {value})"
            else:
                line = f"tl.store({target} + {written} * {size} + {dense}, {value})"
            self.scopes[-1].lines += ["tl.debug_barrier()", line, "tl.debug_barrier()"] if barriers else [line]

        if self.can_describe(shape, type):
            tile = self.define(f"{described(source)}.load([{read} * {shape[0]}, 0])", shape, type, SMALL)
        else:
            tile = self.define(f"tl.load({source} + {read} * {size} + {dense})", shape, type, SMALL)
        self.scopes[-1].closing.append(write_back)
        return tile
