"""The launch plan: all that a launcher must check, build and pass for one compiled kernel. It is plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Expression = tuple[Any, ...]
"""An integer that follows from a launch, as one of

    ("param", index)                      a parameter's value; for a pointer, its address
    ("grid", axis)                        the number of programs along an axis
    ("multiprocessors",)                  how many the GPU has; only in guards
    ("constant", value)
    ("cast", dtype name, operand)         wrapped to that type
    (kind, dtype name, left, right)       add, sub, mul, div, rem, min or max, as in tile IR

and, in a guard, also those that take many values in one launch:

    ("program", axis)                     any program's number along an axis
    ("either", dtype name, left, right)   one or the other, or anything between
    ("index", dtype name, start, stop, step)   any index of that range
    ("each", dtype name, count, operand)  just the values of `operand` as its ("number",) goes from 0 to count - 1
"""


PROGRAMS: Expression = ("mul", "i64", ("grid", 0), ("mul", "i64", ("grid", 1), ("grid", 2)))
MULTIPROCESSORS: Expression = ("multiprocessors",)


@dataclass(frozen=True, order=True)
class Disjoint:
    """A guard: the memory of these two pointer parameters does not overlap."""

    first: int
    second: int


@dataclass(frozen=True, order=True)
class Addressable:
    """A guard: every extent and stride of the launcher's tensor maps is positive, and small enough to encode."""


@dataclass(frozen=True, order=True)
class Compact:
    """A guard: the memory of this pointer parameter is no more than `size` bytes long."""

    param: int
    size: int


@dataclass(frozen=True)
class Within:
    """A guard: `expression` never leaves `low` to `high`, both included. `intervals.bounds` decides."""

    expression: Expression
    low: int
    high: int


@dataclass(frozen=True)
class Round(Within):
    """A guard that a size is a multiple of something."""


@dataclass(frozen=True)
class Crowded(Within):
    """A guard that only a grid of at most so many `waves` can fail."""

    waves: float


@dataclass(frozen=True)
class Short(Within):
    """A guard that no program runs for long."""


@dataclass(frozen=True)
class Pairable(Within):
    """A guard that the programs can run two by two."""


Guard = Disjoint | Addressable | Compact | Within

Preference = Round | Crowded | Short | Pairable
"""The guards that everyday launches fail. Each mixture of failures would need a variant, so a kernel may assume only
one of these kinds, and they stand or fall together: there is one variant that assumes them, and one that does not."""


def at_least_waves(waves: float) -> Crowded:
    """The guard that the grid has this many programs for each multiprocessor, or more."""
    numerator, denominator = waves.as_integer_ratio()
    fewest: Expression = ("mul", "i64", MULTIPROCESSORS, ("constant", numerator))
    if denominator > 1:
        fewest = ("div", "i64", fewest, ("constant", denominator))
    return Crowded(("sub", "i64", PROGRAMS, fewest), 0, 1 << 62, float(waves))


def on_gpu_with(multiprocessors: int, expression: Expression) -> Expression:
    """`expression`, with that number written in."""
    if expression == MULTIPROCESSORS:
        return "constant", multiprocessors
    return (*expression[:2], *(on_gpu_with(multiprocessors, operand) for operand in expression[2:]))


def rounds_for(waves: int, longest: int) -> int:
    """How many rounds of CTAs run so many waves of programs. From the last back, they run 1, 1, 2, 4 and so on up to
    `longest`, a power of two. The first takes whatever is left, so any number would give the right results."""
    return (waves - 1).bit_length() + 1 if waves <= longest else longest.bit_length() + (waves - 1) // longest


def multiple_of(expression: Expression, factor: int, kind: type[Within] = Within) -> Within:
    return kind(("rem", "i64", expression, ("constant", factor)), 0, 0)


@dataclass(frozen=True)
class TensorMap:
    """A descriptor for TMA that the launcher builds. Axes go outermost first, as in the source."""

    name: str  # for errors: the parameter that the base comes from
    dtype: str
    base: Expression
    extents: tuple[Expression, ...]
    strides: tuple[Expression, ...]  # in elements; the last is one
    box: tuple[int, ...]
    swizzle: int  # bytes: 32, 64, 128, or 0 for none
    pad_nan: bool = False
    inferred: bool = False  # from pointers: a misalignment is then no error, as a guard of its own fails too
    conditional: bool = False  # whether a launch may never use it: a misalignment then only fails `Addressable`
    edge_axis: int | None = None  # along this one, the box's side is to be that of the tensor's last, partial tile


LOG_RECORDS, LOG_WORDS = 1 << 18, 8


@dataclass(frozen=True)
class Printed:
    """A kind of line in the log through which a kernel prints, where the chip's driver has no printf to link.

    The log is a header and then `LOG_RECORDS` records, each of `LOG_WORDS` 32-bit words. The header starts with a
    64-bit count of the records that threads have asked for, which may be more than fit. A record is the number of its
    kind, the element's row-major index, the program's three numbers, a spare word, and the element's bits.
    """

    prefix: str
    dtype: str | None = None  # None if the line has no element
    shape: tuple[int, ...] = ()
    hexadecimal: bool = False


@dataclass(frozen=True)
class LaunchPlan:
    """The entry point takes the kernel's parameters, then each tensor map by value (128 bytes, aligned to 64), then, if
    `scratch_bytes` is not zero, a pointer to that much global memory for each CTA of the grid, aligned to 128.
    If it `prints`, a pointer to an empty log comes next.

    A boolean parameter is one byte. The code is right only while every guard holds: when some fail, compile the kernel
    again with those refused. A program is `cluster` CTAs, so the grid's first axis is multiplied by that.

    If `resident` is not zero the kernel is persistent: launch at most that many CTAs for each multiprocessor, along
    the first axis, and pass the grid's three sizes as last parameters (i32). The CTAs share out its programs.
    Before all else, guards included, multiply the grid's first side by `parts`.
    With `longest_round`, launch several rounds of so many CTAs, along the second axis: see `rounds_for`.
    A launch that meets `paired_if` is quicker with an even number of CTAs, in clusters of two. No other may have those.
    With `sharers`, each warp of a CTA runs a program of its own: divide the grid's first axis by that, rounding up,
    and pass the grid's sizes likewise.
    A `speculative` kernel has teams or an order of dots that no loop asked for: if it spills, compile it without.
    """

    entry: str
    params: tuple[str, ...]  # the name of each parameter's dtype
    threads: int
    shared_bytes: int
    guards: tuple[Guard, ...] = ()
    tensor_maps: tuple[TensorMap, ...] = ()
    scratch_bytes: int = 0
    cluster: int = 1
    resident: int = 0
    speculative: bool = False
    sharers: int = 1
    explicit: bool = False  # whether the kernel is written in Gluon
    prints: tuple[Printed, ...] = ()
    longest_round: int = 0
    parts: int = 1
    paired_if: Within | None = None

    @property
    def takes_grid(self) -> bool:
        return bool(self.resident) or self.sharers > 1
