"""The kernel so far: what was chosen for all of it, its parameters, and the scopes that are open."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

FEATURES = (
    *("masks", "odd masks", "other", "unaligned", "odd addresses", "transposes", "indirection", "carried pointers"),
    *("descriptors", "odd loops", "nests", "branches", "delays", "scalars", "hints", "types", "small tiles"),
    *("arithmetic", "reductions", "shuffles", "chains", "stores", "aliases", "atomics", "disturbances"),
    *("attention", "warpgroups", "clusters", "assembly", "unrolling", "overlaps"),
)
SMALL = 2  # the bound on what memory holds at first, and on a tile that has been squashed


@dataclass(frozen=True)
class Type:
    name: str
    text: str
    itemsize: int
    exact: int  # it holds every whole number up to this size

    def __str__(self):
        return self.text


F16, BF16 = Type("float16", "tl.float16", 2, 2**11), Type("bfloat16", "tl.bfloat16", 2, 2**8)
F32, F64 = Type("float32", "tl.float32", 4, 2**24), Type("float64", "tl.float64", 8, 2**31 - 1)
E4M3, E5M2 = Type("float8_e4m3fn", "tl.float8e4nv", 1, 16), Type("float8_e5m2", "tl.float8e5", 1, 8)
I8, I16 = Type("int8", "tl.int8", 1, 2**7 - 1), Type("int16", "tl.int16", 2, 2**15 - 1)
I32, I64 = Type("int32", "tl.int32", 4, 2**31 - 1), Type("int64", "tl.int64", 8, 2**31 - 1)
FP8 = (E4M3, E5M2)


@dataclass(frozen=True)
class Tile:
    text: str
    shape: tuple[int, ...]
    type: Type
    bound: int

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Position:
    """A scalar from 0 to `top`. If it has a `stride`, it starts at zero and grows by that in each trip."""

    text: str
    top: int
    stride: int = 0
    stop: tuple[str, int] | None = None  # the loop's bound, if it is the loop's index

    def __str__(self):
        return self.text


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
    accumulators: list = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)


def spread(vector, axis, shape):
    """A vector as a column or a row of a tile."""
    return f"{vector}{('[:, None]', '[None, :]')[axis]}" if len(shape) == 2 else str(vector)


class Writer:
    def __init__(self, rng, features, small):
        self.rng, self.small = rng, small
        wildness = self.pick(2, 1, 3, 4, 6)
        self.features = {feature for feature in FEATURES if rng.randrange(10) >= 10 - wildness}
        self.features |= {feature for feature in ("masks", "descriptors", "nests", "warpgroups") if self.one_in(4)}
        self.features |= set(features)
        self.grid = self.among((2, (1,)), (3, (2,)), (3, (3,)), (1, (5,)), (1, (2, 2)), (1, (1, 2, 2)))
        self.programs, self.warps = prod(self.grid), self.among((12, 4), (2, 1), (2, 2), (8, 8), (1, 16))
        self.operands = self.pick(F16, BF16, F32, I8, E4M3, E5M2) if self.has("types") else F16
        self.sums = I32 if self.operands is I8 else F32
        self.limit = 2**12 if self.operands in FP8 else 2**22  # tensor cores add fp8 products in about 14 bits
        self.m = self.pick(*{1: (16, 32), 2: (32, 16), 4: (64, 64, 64, 32, 128)}.get(self.warps, (64, 128, 128, 32)))
        if self.has("warpgroups"):
            self.warps, self.m = self.pick((4, 64), (8, 128), (4, 128), (8, 64))
        large = not small and wildness < 3 and self.one_in(5)
        sides = [side for side in (32, 16, 64, 128, 256) if side * self.m <= (4096 if large else 1024) * self.warps]
        self.n, self.k = self.pick(*sides[: 3 + 2 * large]), self.pick(*sides[: 3 + large])
        self.arguments, self.names, self.scopes, self.fuel = (
            {},
            0,
            [Scope()],
            self.pick(*(4, 6, 8, 12, 20)[: 3 if small else 5]),
        )

    def wanted_options(self):
        """Those that the kernel is written for. They replace any that are drawn, and None removes one."""
        return {}

    def has(self, feature):
        return feature in self.features

    def pick(self, *options):
        """The first should be the simplest, as that is where Hypothesis shrinks to."""
        return self.rng.choice(options)

    def among(self, *weighted):
        """One of some (weight, thing); a weight may be false."""
        return self.pick(*[thing for weight, thing in weighted for _ in range(int(weight))])

    def one_in(self, count, feature=None):
        return (feature is None or self.has(feature)) and self.rng.randrange(count) == count - 1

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
        return self.pick(F32, F16, BF16, I32, I8, I16, F64, I64, E4M3) if self.has("types") else self.pick(F32, F16)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def parameter(self, spec, stem="n"):
        name = self.name(stem)
        self.arguments[name] = spec
        return name

    def number(self, value):
        """Known only at run time, or else at compile time."""
        return str(value) if abs(value) < 2**31 and self.one_in(3) else self.parameter(value)

    def emit(self, *lines):
        self.scopes[-1].lines += lines

    def let(self, stem, text):
        name = self.name(stem)
        self.emit(f"{name} = {text}")
        return name

    def define(self, text, shape, type, bound):
        """A tile with a name, which later statements may use again."""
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
    def block(self, header, scope=None):
        self.scopes = [*self.scopes, scope or Scope()]
        yield
        lines = self.close()
        self.emit(header, *("    " + line for line in lines))

    def close(self):
        scope = self.scopes[-1]
        while scope.closing:
            scope.closing.pop(0)()
        self.scopes = self.scopes[:-1]
        return scope.lines + scope.advances
