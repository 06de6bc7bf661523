"""Formulas over long rows that start and end anywhere, which are read and written a block at a time."""

from contextlib import contextmanager

from differential import Alias, Matrix

from .formulas import FLOATS, INTEGERS, Formulas, Value
from .writer import Scope


class Streams(Formulas):
    def choose_sizes(self):
        self.grid, self.programs, self.warps = (3,), 3, self.pick(1, 1, 2, 4)
        self.side = 32 * self.warps * self.pick(8, 16, 32)
        self.length = self.side * self.pick(2, 1, 3) - self.pick(3, 0, 1, 8, 16, self.side // 2 + 5, -1)
        self.rows = self.pick(1, self.programs)  # one row is shared out among the programs
        self.stride, self.shift = self.length + self.pick(0, 0, 1, 6), self.pick(0, 0, 1, 3, 8)

    def body(self):
        self.choose_sizes()
        self.emit("pid = tl.program_id(0)", "total = tl.zeros((), tl.int32)")
        with self.blocks() as start:
            self.indices(start)
            inputs = [self.stream() for _ in range(self.pick(1, 2, 3))]
            for _ in range(self.pick(1, 2, 3)):
                self.compute()
                self.put(*self.pick(*inputs) if self.one_in(3) else self.array(self.pick(*INTEGERS, *FLOATS)))
            if self.one_in(3):
                self.update()
            if self.one_in(4):
                self.emit(f"total += {self.pick(f'tl.sum({self.integer()}).to(tl.int32)', start)}")
        self.write(Value("total", (), "int32"))
        return self.close()

    @contextmanager
    def blocks(self):
        """The code inside runs for each block of the row, and is given where that starts."""
        self.end = self.number(self.length)
        shared = self.rows == 1
        if shared and self.length <= self.programs * self.side and self.one_in(2):
            yield f"pid * {self.side}"
            return
        bounds = f"{f'pid * {self.side}' if shared else 0}, {self.end}, {self.side * (self.programs if shared else 1)}"
        stages = f", num_stages={self.pick(2, 3)}" * self.one_in(5)
        with self.block(f"for start in tl.range({bounds}{stages}):", Scope(trip="start")):
            yield "start"

    def indices(self, start):
        steps = f"tl.arange(0, {self.side})"
        at = self.pick(f"{start} + {steps}", f"({start} + {steps}).to(tl.int64)", f"{steps}.to(tl.int64) + {start}")
        self.at = self.let("at", at)
        forms = "{at} < {end}", "{end} > {at}", "{steps} < {end} - {start}", "{at} <= {end} - 1", "{end} - {at} >= 1"
        mask = self.pick(*forms).format(at=self.at, end=self.end, steps=steps, start=start)
        if self.one_in(4):
            mask = f"({mask}) & ({self.at} >= {self.number(self.pick(5, 0, self.side + 3))})"
        self.mask = self.let("inside", mask)
        if self.one_in(3):
            self.scopes[-1].tiles.append(Value(f"{self.at}.to(tl.int32)", (self.side,), "int32"))

    def array(self, type):
        """Most arrays are as far from a boundary as each other."""
        shift, stride = (self.pick(0, 2), self.length + 3) if self.one_in(6) else (self.shift, self.stride)
        name = self.parameter(Matrix(type, self.rows, self.length, stride, shift, low=0, high=99), "X")
        return name, f" + pid * {self.number(stride)}" * (self.rows > 1), type

    def stream(self):
        name, row, type = array = self.array(self.pick(*INTEGERS, *FLOATS))
        other = self.pick("", ", other=0", ", other=5")
        self.keep(Value(f"tl.load({name}{row} + {self.at}, {self.mask}{other})", (self.side,), type))
        return array

    def compute(self):
        for _ in range(self.pick(1, 0, 2)):
            value = self.any()
            self.keep(self.integer_formula(value) if value.type in INTEGERS else self.float_formula(value))
        if self.one_in(6):
            self.keep(self.looked_up(self.integer()))

    def put(self, name, row, type):
        value = self.converted(self.any(), type)
        if type in ("int32", "uint32") and self.one_in(4):
            self.emit(f"tl.atomic_add({name}{row} + {self.at}, {value}, {self.mask}, sem='relaxed')")
        else:
            self.emit(f"tl.store({name}{row} + {self.at}, {value}, {self.mask})")

    def update(self):
        """An array that is read through one argument, and written through another."""
        name, row, _ = self.stream()
        old = self.visible("tiles")[-1]
        new = f"{old} + {self.partner(old)}"
        self.emit(f"tl.store({self.parameter(Alias(name), 'X')}{row} + {self.at}, {new}, {self.mask})")
