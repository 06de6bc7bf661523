"""Recurrences over a few chunks, as in linear attention: a gate for each trip, causal masks of wide indices, and
states that are stored a given stride apart."""

from differential import Listed, Matrix

from .writer import BF16, F16, F32, F64, Scope, Writer


class Chunks(Writer):
    waits = False

    def body(self):
        self.grid, self.programs, self.trips = (2,), 2, self.pick(4, 1, 3, 6)
        self.warps, self.m, self.n = self.pick((1, 16, 32), (1, 32, 32), (2, 32, 64), (4, 64, 32), (4, 32, 64))
        self.k, self.operands = self.pick(32, 16, 64), self.pick(F16, BF16, F32)
        self.emit(f"pid = tl.program_id(0).to({self.pick('tl.int64', 'tl.int32')})")
        self.emit(f"state = tl.zeros(({self.m}, {self.n}), tl.float32)")
        most = self.trips + self.pick(0, 2)
        with self.block(f"for i in range(tl.minimum({self.parameter(self.trips)}, {most})):", Scope(trip="i")):
            self.emit(f"chunk = pid * {self.trips} + i")
            if self.one_in(2):
                self.store_state()
            left, right = self.chunk_of(self.m, self.k), self.chunk_of(self.k, self.n)
            product = f"tl.dot({left}, {right})"
            product = f"tl.where({self.causal_mask()}, {product}, 0)" if self.one_in(2) else product
            self.emit(f"state = state * {self.gate()} + {product}")
            self.store_state()
        return self.close()

    def offsets(self, rows, columns):
        return f"tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})"

    def chunk_of(self, rows, columns):
        matrix = self.parameter(Matrix(self.operands.name, self.programs * self.trips * rows, columns, columns), "A")
        return f"tl.load({matrix} + chunk * {rows * columns} + {self.offsets(rows, columns)})"

    def gate(self):
        """The last is not there, if it is masked."""
        count, is_masked = self.programs * self.trips, self.one_in(2)
        gates = Matrix(self.pick(F32, F32, F64, F16).name, 1, count - is_masked, count, low=-1, high=1)
        mask = f", chunk < {self.number(count - 1)}{self.pick('', ', other=1')}" * is_masked
        return f"tl.load({self.parameter(gates, 'G')} + chunk{mask}).to(tl.float32)"

    def causal_mask(self):
        """The rows and the columns start anywhere in their type, and mostly near each other."""
        bits = self.pick(64, 32)
        ends = (0, -1, 2 ** (bits - 7) - 1, -(2 ** (bits - 7)), 2 ** (bits - 32))
        first = self.pick(*ends)
        starts = first, self.pick(first, first, *ends)
        table = self.parameter(Listed(f"int{bits}", 1, 2, 2, values=starts), "S")
        rows = f"(tl.load({table}) * 64 + tl.arange(0, {self.m}))[:, None]"
        columns = f"(tl.load({table} + 1) * 64 + tl.arange(0, {self.n}))[None, :]"
        return f"{rows} {self.pick('>', '>=', '<', '<=', '==', '!=')} {columns}"

    def store_state(self):
        """A trip may overwrite part of the last one's."""
        size = self.m * self.n
        stride = size + self.pick(0, 16, -16, -size // 2, 3)
        room = stride * (self.trips - 1) + size
        out = self.parameter(Matrix("float32", self.programs, room, room), "H")
        self.emit(f"tl.store({out} + pid * {room} + i * {self.number(stride)} + {self.offsets(self.m, self.n)}, state)")
