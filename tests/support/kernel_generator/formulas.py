"""Short kernels of another kind: arithmetic that wraps, in every type, whose results then serve as addresses and masks.

They are written forwards, each line from earlier values. Integers are exact, and floats see only operations that round
once, so there is still just one right answer.
"""

from dataclasses import dataclass
from math import prod

from differential import Alias, Matrix

from .writer import Scope, Writer

INTEGERS = [f"{sign}int{bits}" for bits in (32, 64, 8, 16) for sign in ("", "u")]
FLOATS = ["float32", "float16", "bfloat16", "float64"]
_TABLE = 1024  # elements, of which a computed index reaches half on either side of the middle
_LARGEST = 4096  # elements in a tile

HELPERS = """\
@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d


"""


@dataclass(frozen=True)
class Value:
    text: str
    shape: tuple[int, ...]
    type: str

    def __str__(self):
        return self.text

    @property
    def bits(self):
        return int("".join(filter(str.isdigit, self.type)))

    @property
    def limits(self):
        low = 0 if self.type.startswith("u") else -(2 ** (self.bits - 1))
        return low, low + 2**self.bits - 1

    def to(self, type):
        return self if type == self.type else Value(f"{self}.to(tl.{type})", self.shape, type)


def _along(vector, axis, rank):
    return f"{vector}[{', '.join(':' if other == axis else 'None' for other in range(rank))}]"


def _dense(shape, order=None):
    """The offsets of a tile that fills its memory, with its axes in some order, the outermost first."""
    order = list(order or range(len(shape)))
    strides = [prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    steps = (_along(f"tl.arange(0, {side})", axis, len(shape)) for axis, side in enumerate(shape))
    return " + ".join(f"{step} * {stride}" for step, stride in zip(steps, strides, strict=True)) or "0"


class Formulas(Writer):
    def body(self):
        self.grid, self.programs, self.warps = (2,), 2, self.pick(4, 1, 2, 8)
        self.emit("pid = tl.program_id(0)")
        for _ in range(self.fuel + 4):
            self.line()
        for value in self.visible("tiles")[-4:]:
            self.write(value)
        return self.close()

    def line(self):
        self.among(
            (2, self.source),
            (8, lambda: self.keep(self.integer_formula(self.integer()))),
            (2, lambda: self.keep(self.float_formula(self.any().to(self.pick(*FLOATS))))),
            (2, lambda: self.keep(self.converted(self.any()))),
            (3, lambda: self.keep(self.rearranged(self.any()))),
            (1, lambda: self.keep(self.as_booleans(self.integer()))),
            (2, lambda: self.keep(self.through_pointers(self.integer()))),
            (2, lambda: self.keep(self.folded(self.integer()))),
            (3, lambda: self.keep(self.looked_up(self.integer()))),
            (1, lambda: self.scatter(self.integer())),
            (1, lambda: self.write(self.any())),
            (1, self.update_in_place),
            (len(self.scopes) < 3, self.repeat),
        )()

    # Values

    def keep(self, value):
        value = Value(self.let("v", value), value.shape, value.type)
        self.scopes[-1].tiles.append(value)
        return value

    def any(self):
        known = self.visible("tiles")
        return self.pick(*known[-3:], *known[-1:], self.pick(*known)) if known else self.source()

    def integer(self):
        value = self.any()
        return value if value.type in INTEGERS else self.converted(value, self.pick(*INTEGERS))

    def new_shape(self):
        shape = tuple(self.pick(16, 1, 2, 4, 8, 32, 64, 256) for _ in range(self.pick(1, 1, 2, 2, 3)))
        return shape if prod(shape) <= _LARGEST // 2 else self.new_shape()

    def source(self):
        shape = self.new_shape()
        return self.keep(self.read(shape) if self.one_in(3) else self.counting(shape))

    def counting(self, shape):
        axis = self.rng.randrange(len(shape))
        start = self.pick(0, 0, 0, 3, 16, 120)
        steps = _along(f"tl.arange({start}, {start + shape[axis]})", axis, len(shape))
        text = self.pick(f"tl.broadcast_to({steps}, {shape})", f"({_dense(shape)})")
        return Value(f"({text} + {self.scalar(Value('', (), 'int32'))})", shape, "int32")

    def read(self, shape, type=None):
        type, size = type or self.pick(*INTEGERS, *FLOATS), prod(shape)
        low, high = Value("", (), type).limits if type in INTEGERS and self.one_in(2) else (0, 99)
        memory = Matrix(type, 1, size, size, self.pick(0, 0, 0, 1), low, min(high, 2**62))
        return Value(f"tl.load({self.parameter(memory, 'X')} + {_dense(shape, self.order(shape))})", shape, type)

    def order(self, shape):
        return tuple(self.rng.sample(range(len(shape)), len(shape)))

    def constant(self, like):
        low, high = like.limits
        number = self.pick(
            1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 48, 64, 100, 255, 256, -1, -4, -16, -17, low, high, high - 15
        )
        return number if low <= number <= high else self.constant(like)

    def scalar(self, like):
        """Of the type of `like`: a constant, a parameter, or something that differs between programs."""
        number = self.constant(like)
        known = [scope.trip for scope in self.loops]
        return self.among(
            (4, lambda: f"tl.full((), {number}, tl.{like.type})"),
            (2 * (abs(number) < 2**63 and number != 1), lambda: f"{self.parameter(number)}.to(tl.{like.type})"),
            (2, lambda: f"({self.pick('pid', *known)} * {self.pick(16, 64, 1, -32)}).to(tl.{like.type})"),
        )()

    def partner(self, like):
        """Something that can be combined with `like`."""
        fitting = [
            value
            for value in self.visible("tiles")
            if len(value.shape) in (0, len(like.shape))
            and all(side in (1, other) for side, other in zip(value.shape, like.shape, strict=False))
        ]
        if fitting and self.one_in(2):
            return self.converted(self.pick(*fitting), like.type).text
        if like.shape and self.one_in(4):
            return self.counting(like.shape).to(like.type).text
        return self.scalar(like) if like.type in INTEGERS else f"tl.full((), {self.pick(3, -0.3, 1e4)}, tl.{like.type})"

    def test(self, value):
        sides = self.rng.sample([value.text, self.partner(value)], 2)
        text = f"({sides[0]} {self.pick('<', '>=', '<=', '>', '==', '!=')} {sides[1]})"
        return f"({text} {self.pick('&', '|', '^')} {self.test(value)})" if self.one_in(4) else text

    # Formulas

    def integer_formula(self, x):
        def divisor():
            number = self.constant(x)
            if number in (0, -1) or self.one_in(4):
                return f"(({self.partner(x)} & 48) + {self.pick(16, 1)})"
            return self.pick(f"tl.full((), {number}, tl.{x.type})", f"{self.parameter(48)}.to(tl.{x.type})")

        def count():
            return self.pick(self.rng.randrange(x.bits), self.pick(1, 2, 4), f"({self.partner(x)} & {x.bits - 1})")

        text = self.among(
            (6, lambda: f"{x} {self.pick('+', '+', '-', '*', '&', '|', '^')} {self.partner(x)}"),
            (1, lambda: f"{self.partner(x)} - {x}"),
            (3, lambda: f"{x} {self.pick('//', '%')} {divisor()}"),
            (2, lambda: f"{x} {self.pick('<<', '>>')} {count()}"),
            (1, lambda: f"tl.{self.pick('minimum', 'maximum')}({x}, {self.partner(x)})"),
            (2, lambda: f"tl.where({self.test(x)}, {x}, {self.partner(x)})"),
            (1, lambda: self.pick(f"~{x}", f"tl.abs({x})", self.test(x))),
            (x.bits >= 32, lambda: f"tl.umulhi({x}, {self.partner(x)})"),
        )()
        return Value(f"({text}).to(tl.{x.type})", x.shape, x.type)

    def float_formula(self, x):
        text = self.among(
            (3, lambda: f"{x} {self.pick('+', '-', '*')} {self.partner(x)}"),
            (1, lambda: f"tl.{self.pick('minimum', 'maximum')}({x}, {self.partner(x)})"),
            (1, lambda: f"tl.where({self.test(x)}, {x}, {self.partner(x)})"),
            (1, lambda: self.pick(f"-{x}", f"tl.abs({x})", f"{x}.to(tl.float32).to(tl.float8e5).to(tl.float32)")),
        )()
        return Value(f"({text}).to(tl.{x.type})", x.shape, x.type)

    def converted(self, x, type=None):
        """Neither the bits of a NaN nor the sign of a zero are settled, nor what too large a float is as an integer."""
        type = type or self.pick(*INTEGERS, *FLOATS)
        result = Value("", x.shape, type)
        if x.type in INTEGERS and type in INTEGERS and result.bits >= 16 and self.one_in(6):
            x = x.to(f"float{result.bits}")
        elif x.type in FLOATS and type in INTEGERS:
            if self.one_in(2):
                return Value(f"tl.where(tl.abs({x}) < 100, tl.abs({x}), 0).to(tl.{type})", x.shape, type)
            x = Value(f"tl.where(({x} == {x}) & ({x} != 0), {x}, 0).to(tl.{x.type})", x.shape, x.type)
        else:
            return x.to(type)
        return Value(f"{x}.to(tl.int{x.bits}, bitcast=True)", x.shape, f"int{x.bits}").to(type)

    def rearranged(self, x):
        shape, size, order = x.shape, prod(x.shape), self.order(x.shape)
        axis, cut = self.rng.randrange(len(shape) + 1), 2 ** self.rng.randrange(size.bit_length())
        small = 2 * size <= _LARGEST and len(shape) < 4

        def repeated():
            wider = (*shape[:axis], min(self.pick(2, 8, 16), _LARGEST // size), *shape[axis:])
            return f"tl.broadcast_to(tl.expand_dims({x}, {axis}), {wider})", wider

        def other():
            return f"{x} + {self.partner(x)}" if x.type in INTEGERS else x

        def gathered():
            index = f"({self.counting(shape)} * 5 + {self.partner(Value('', shape, 'int32'))}) & {shape[axis] - 1}"
            return f"tl.gather({x}, {index}, {axis})", shape

        text, shape = self.among(
            (3 * bool(shape), lambda: (f"tl.reshape({x}, {(cut, size // cut)})", (cut, size // cut))),
            (bool(shape), lambda: (f"tl.reshape({x}, {(size,)})", (size,))),
            (4 * (len(shape) > 1), lambda: (f"tl.permute({x}, {order})", tuple(shape[axis] for axis in order))),
            (2 * small, repeated),
            (small, lambda: (f"tl.join({x}, {other()})", (*shape, 2))),
            (3 * (shape[-1:] == (2,)), lambda: (f"tl.split({x})[{self.pick(0, 1)}]", shape[:-1])),
            (axis < len(shape), gathered),
            (1, lambda: (x.text, shape)),
        )()
        return Value(text, shape, x.type)

    def as_booleans(self, x):
        moved = self.rearranged(Value(self.let("b", self.test(x)), x.shape, "int1"))
        name, shape = self.let("b", moved), moved.shape
        if not shape:
            return Value(name, shape, "int1").to(x.type)
        other = self.test(self.counting(shape))
        text, shape = self.among(
            (2, lambda: (f"({name} {self.pick('&', '|', '^', '==', '<', '+')} {other})", shape)),
            (1, lambda: (f"tl.where({other}, {name}, ~{name})", shape)),
            (1, lambda: (f"tl.{self.pick('sum', 'max', 'xor_sum')}({name}, 0)", shape[1:])),
            (1, lambda: (f"tl.cumsum({name}.to(tl.int32), 0)", shape)),
        )()
        return Value(f"{text}.to(tl.{x.type})", shape, x.type)

    def through_pointers(self, index):
        """A tile of pointers is rearranged, chosen from, made an integer or given another type, and only then read."""
        table, type = self.parameter(Matrix("int32", 1, _TABLE, _TABLE, low=0, high=2**30), "T"), "int32"
        pointers = Value(self.let("p", f"{table} + ({index} & 127).to(tl.int32)"), index.shape, "pointer")
        for _ in range(self.pick(1, 2, 3)):
            text, shape = pointers.text, pointers.shape
            match self.pick("moved", "rearranged", "chosen", "integer", "retyped"):
                case "moved":
                    text += f" + {self.pick(1, 4, 16, 'pid * 16')}"
                case "rearranged":
                    text, shape = (moved := self.rearranged(pointers)).text, moved.shape
                case "chosen" if shape:
                    text = f"tl.where({self.test(self.counting(shape))}, {text}, {text} + {self.pick(16, 2)})"
                case "integer":
                    text = f"({text}.to(tl.int64) + {self.pick(16, 4, 8)}).to(tl.pointer_type(tl.{type}))"
                case "retyped":
                    type = self.pick("int16", "int8") if type == "int32" else "int8"
                    text += f".to(tl.pointer_type(tl.{type}))"
            pointers = Value(self.let("p", text), shape, "pointer")
        return Value(f"tl.load({pointers})", pointers.shape, type)

    def folded(self, x):
        if not x.shape:
            return x
        axis, reverse = self.rng.randrange(len(x.shape)), self.one_in(2)
        rest = x.shape[:axis] + x.shape[axis + 1 :]
        text, shape = self.among(
            (4, lambda: (f"tl.{self.pick('sum', 'max', 'min', 'xor_sum', 'argmax', 'argmin')}({x}, {axis})", rest)),
            (1, lambda: (f"tl.{self.pick('sum', 'max')}({x})", ())),
            (2, lambda: (f"tl.cumsum({x}, {axis}, reverse={reverse})", x.shape)),
            (2, lambda: (f"tl.associative_scan(({x} | 1, {x}), {axis}, compose, {reverse})[1]", x.shape)),
            (1 < x.shape[-1] <= 32, lambda: (f"tl.sort({x}, descending={reverse})", x.shape)),
            (len(x.shape) == 1, lambda: (f"tl.histogram(({x} & 31).to(tl.int32), 32)", (32,))),
        )()
        return Value(f"{text}.to(tl.{x.type})", shape, x.type)

    # Memory and control

    def place(self, index, type):
        """Pointers into a table at any `index`, and the mask that keeps them inside it."""
        half = _TABLE // 2
        middle = f"{self.parameter(Matrix(type, 1, _TABLE, _TABLE, low=0, high=99), 'T')} + {half}"
        match self.pick("masked", "wrapped", "remainder"):
            case _ if index.bits == 8:
                return f"{middle} + {index}", ""
            case "wrapped":
                return f"{middle} + ({index} & {half - 1})", ""
            case "remainder":
                return f"{middle} + {index} % {self.parameter(self.pick(half, 48, 100))}.to(tl.{index.type})", ""
        wide = index.to("int64") if index.type.startswith("u") else index
        return f"{middle} + {index}", f", mask=({wide} >= {-half}) & ({wide} < {self.number(self.pick(half, 40, 33))})"

    def looked_up(self, index):
        type = self.pick(*INTEGERS, *FLOATS)
        pointers, mask = self.place(index, type)
        mask = mask or f", mask={self.test(index)}" * self.one_in(2)
        return Value(f"tl.load({pointers}{mask}{', other=7' * bool(mask)})", index.shape, type)

    def scatter(self, index):
        type = self.pick("int32", "uint32", "int64")
        pointers, mask = self.place(index, type)
        kind = self.pick("add", "max", "min", "xor")
        self.emit(f"tl.atomic_{kind}({pointers}, {self.partner(index.to(type))}{mask}, sem='relaxed')")

    def write(self, x):
        size, mask = prod(x.shape), f", mask={self.test(x)}" * self.one_in(3)
        base = self.parameter(Matrix(x.type, self.programs, size, size, low=0), "Y")
        self.emit(f"tl.store({base} + pid * {size} + {_dense(x.shape, self.order(x.shape))}, {x}{mask})")

    def update_in_place(self):
        """One tensor is passed twice. A tile of it is read through one argument, and written through the other."""
        if self.loops:
            return
        shape, type = self.new_shape()[:2], self.pick(*INTEGERS)
        source = self.parameter(Matrix(type, self.programs, prod(shape), prod(shape), low=0, high=99), "Z")
        order, start = self.order(shape), f"pid * {prod(shape)}"
        old = self.keep(Value(f"tl.load({source} + {start} + {_dense(shape, order)})", shape, type))
        new, order = self.integer_formula(old), self.pick(order, self.order(shape))
        self.emit(f"tl.store({self.parameter(Alias(source), 'Z')} + {start} + {_dense(shape, order)}, {new})")

    def repeat(self):
        """A loop or a branch that changes one integer."""
        carried, index = self.keep(self.integer()), self.name("i")
        start, step = self.pick(0, 0, 3, -32), self.pick(1, 16, -16, 2)
        bounds = f"{self.number(start)}, {self.number(start + step * self.pick(3, 0, 2))}, {self.number(step)}"
        scope = Scope(trip=index) if not self.one_in(3) else Scope()
        with self.block(f"for {index} in range({bounds}):" if scope.trip else f"if pid == {self.pick(0, 1)}:", scope):
            for _ in range(self.pick(0, 1, 2)):
                self.line()
            self.write(self.looked_up(carried))
            self.emit(f"{carried} = {self.integer_formula(carried)}")
