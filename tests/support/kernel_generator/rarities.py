"""Kernels for the optimisations that ask for so much at once that other kernels seldom get them.

Each class settles only what its optimisation needs. Types, masks, descriptors and the rest are drawn as ever.
"""

from differential import Matrix

from .chunks import Chunks
from .grids import Grids, Rows
from .scaled import Scaled
from .sequences import Sequences
from .streams import Streams
from .writer import BF16, E4M3, E5M2, F16, F32, F64, I8


class _Plain(Grids):
    def is_plain(self):
        return not self.one_in(10)

    def choose_operands(self):
        self.operands, self.k = self.pick(F16, F16, BF16, E4M3, E5M2, I8), self.pick(64, 32, 128)


class SmallGrid(_Plain):
    """Large or thin tiles that leave most of the chip idle, and so are split."""

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick(
            (4, 128, 128), (8, 128, 128), (8, 128, 256), (8, 256, 64), (4, 64, 256), (4, 128, 32), (8, 256, 32)
        )
        self.choose_operands()

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(1, 2, 3), self.pick(1, 2)), self.pick(3, 2, 5)

    def wanted_options(self):
        return {"eager": True, "multiprocessors": None, "choose_counts": None}


class Crowded(_Plain):
    """A stage is given up for a second resident CTA."""

    def choose_tile(self):
        self.warps, self.m, self.n = 4, self.pick(64, 128), self.pick(64, 128)
        self.operands, self.k = self.pick((F16, 64), (F16, 128), (BF16, 64), (E4M3, 128), (I8, 128))

    def wanted_options(self):
        return {} if self.waits else self.crowding_options()


class Triangular(_Plain):
    """Short programs of unequal length, which go in rounds."""

    def is_causal(self):
        return True

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(3, 4, 5, 7), self.pick(1, 2, 3)), self.pick(3, 4, 5)

    def wanted_options(self):
        return {"eager": None}


class Wrapped(_Plain):
    """Wrapped indices load surplus rows. In half of these kernels those matter, and so TMA may not clip them."""

    may_describe = False

    def is_ragged(self):
        return True

    def lack(self, axis):
        return self.pick(0, 16) if axis == 2 else self.pick(16, 16, 24, 8, 5 if axis == 0 else 16)

    def wraps(self):
        return not self.one_in(4)

    def write(self, value):
        (M, N, _), axis = self.sizes, self.pick(0, 1)
        index, size, lift = [("rows", self.M, "[:, None]"), ("columns", self.N, "[None, :]")][axis]
        limits, more = [self.M, self.N], self.pick(0, 0, 0, 1, 16)
        limits[axis] = f"{size} + {more}" if more else size
        vector = self.parameter(Matrix("int32", 1, 512 + M + N, 512 + M + N, low=0, high=3), "X")
        loaded = f"tl.load({vector} + {self.wrapped(index, size)})"
        terms = [
            "0",
            f"{loaded}{lift}",
            f"tl.load({vector} + {loaded}){lift}",
            f"tl.max({value}, {1 - axis}){lift}",
            f"tl.max({value}, {axis}, keep_dims=True)",
            f"tl.flip({value}, {axis})",
            *[f"{value}.T", f"tl.min({value}, {axis}){lift}"] * (self.m == self.n),
        ]
        stride = -(-N // 16) * 16 + 16
        out = self.parameter(Matrix(self.sums.name, M + 16, N + 16, stride), "X")
        at = f"{out} + rows[:, None] * {self.number(stride)} + columns"
        mask = f"(rows < {limits[0]})[:, None] & (columns < {limits[1]})"
        store = self.pick("tl.store", "tl.store", "tl.atomic_add") if self.order != "repeating loop" else "tl.store"
        self.emit(f"{store}({at}, {value} + {self.pick('0', *terms)}, {mask})")


class FewRows(Grids):
    """Edge tiles that are mostly empty, in loops that go round their rings several times."""

    def is_ragged(self):
        return True

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick((4, 64, 64), (4, 64, 32), (4, 16, 64), (8, 128, 64), (4, 128, 128))
        self.operands, self.k = self.pick((F16, 32), (F16, 64), (BF16, 64), (F16, 128), (I8, 64))

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(1, 2, 3), self.pick(1, 2)), self.pick(5, 7, 12, 13)

    def lack(self, axis):
        return self.pick(0, 16) if axis else self.rng.randrange(self.m)


class Unaligned(_Plain):
    """Rows of an odd length, whose narrow loads need so many registers that the tiles are split."""

    may_describe = False

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick((4, 128, 128), (8, 128, 256), (8, 128, 128), (4, 64, 256))
        self.operands, self.k = self.pick(F16, BF16), self.pick(32, 64)

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(1, 2), 1), self.pick(2, 3)

    def matrix(self, type, height, width, block):
        stride = width + self.pick(1, 3, 2)
        return self.parameter(Matrix(type.name, height, width, stride), "X"), self.number(stride)

    def wanted_options(self):
        return {"choose_counts": None}


class Exact(Grids):
    """Dots on multiply-adds that are too large to be written out."""

    precision = ", input_precision='ieee'"

    def choose_tile(self):
        self.operands = self.pick(F32, F32, F64)
        self.warps, self.m, self.n, self.k = self.pick(
            (4, 128, 64, 128), (4, 64, 64, 256), (2, 64, 64, 128), (1, 32, 32, 256), (2, 32, 64, 256)
        )
        self.may_describe = (self.m + self.n) * self.k * self.operands.itemsize <= 96 * 1024

    def choose_counts(self):
        self.tiles, self.trips = (self.pick(1, 2), self.pick(1, 2)), self.pick(1, 2, 3)

    def wanted_options(self):
        return {"choose_counts": False}  # with more warps, it would be written out after all


class Paired(_Plain):
    """Neighbouring programs have the same right operand, so two CTAs share their MMAs."""

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick((4, 128, 64), (8, 128, 64), (4, 128, 128), (8, 128, 128), (8, 256, 64))
        self.choose_operands()

    def choose_counts(self):
        self.tiles, self.trips = self.pick((2, 1), (2, 2), (4, 1), (6, 1), (2, 3)), self.pick(3, 4)

    def choose_order(self):
        return "flat" if self.tiles[1] == 1 and self.one_in(2) else "grid"

    def lack(self, axis):
        return self.pick(0, 16)

    def wanted_options(self):
        return {"eager": True}


class ShuffledScales(Scaled):
    """Scales that an MMA fetches for itself."""

    shuffled = True

    def is_plain(self):
        return not self.one_in(4)

    def choose_tile(self):
        self.warps, self.m, self.n = self.pick(4, 4, 8), 128, 128
        self.choose_formats()

    def choose_counts(self):
        self.tiles, self.trips = self.pick((1, 1), (2, 1), (3, 1), (1, 2)), self.pick(3, 4)


class TallSequences(Sequences):
    """Attention on so many rows that it is cut into halves."""

    def choose_tile(self):
        self.warps, self.m = self.pick(8, 8, 4), 256
        self.n, self.d = self.pick((32, 32), (64, 32), (32, 64), (64, 64))

    def wanted_options(self):
        return {"specialize": None, "pooled": None, "num_stages": self.pick(3, 2, 4)}


class OverlappedSequences(Sequences):
    """Attention whose second dot is put off, so that its MFMAs can be spread among the arithmetic."""

    def wanted_options(self):
        return {"overlap_dots": None, "eager": True, "num_stages": self.pick(3, 2, 4)}


class Tf32Sequences(Sequences):
    """Attention in tf32 on `mma.sync`, whose second dot takes the first one's result where it lies."""

    def choose_tile(self):
        self.warps, self.m = self.pick((2, 32), (1, 16), (2, 64), (1, 32))
        self.n, self.d = self.pick(32, 64), self.pick(32, 64)

    def choose_type(self):
        return F32


class AlignedStreams(Streams):
    """Rows that a thread can take a sector at a time."""

    def choose_sizes(self):
        super().choose_sizes()
        self.side = 32 * self.warps * self.pick(16, 32)
        self.length = self.side * self.pick(2, 1, 3) - self.pick(0, 32, 96)
        self.stride, self.shift = self.length + self.pick(0, 32), 0


_SHARES = {
    ("sm_10", "sm_11"): {Paired: 21, ShuffledScales: 20, TallSequences: 19, AlignedStreams: 6, Wrapped: 4},
    ("sm_12",): {Scaled: 34, AlignedStreams: 6},
    ("gfx95",): {Scaled: 34, OverlappedSequences: 26},
    ("gfx",): {OverlappedSequences: 16},
    ("sm_7", "sm_8", "gpu:"): {Rows: 4, Exact: 2, Tf32Sequences: 2, Chunks: 3},
    ("",): {Rows: 6, Exact: 2, SmallGrid: 4, Triangular: 2, Crowded: 1, Tf32Sequences: 2, Chunks: 4}
    | {Wrapped: 8, FewRows: 4, Unaligned: 1},
}


def rarities_of(engine):
    """The classes for this chip, each with its share. All other kinds of kernel together have 110."""
    return next(shares for families, shares in _SHARES.items() if engine.startswith(families))
