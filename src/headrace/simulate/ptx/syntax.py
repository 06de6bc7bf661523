"""PTX text as a tree of functions, scopes and statements.

Operands stay text. What one means depends on its instruction, and most are a name that the decoder looks up whole.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import PtxSyntaxError
from .types import TYPES, Type

NAME = r"[A-Za-z_$%][\w$]*+"
_DEEPEST_SCOPE = 64
_LARGEST_VARIABLE = 1 << 28
_SPACES = ("reg", "param", "local", "shared", "global", "const")

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+")|//[^\n]*+|/\*.*?\*/', re.DOTALL)
_ITEM = re.compile(
    rf"""\s*+(?:
        (?P<label>{NAME})\s*+:(?!:)
      | (?P<statement>(?:@\s*+(?P<guard>!?\s*+{NAME})\s*+)?(?P<mnemonic>[a-z][\w.:]*+)(?P<operands>[^;]*+);)
      | (?P<loc>\.loc\b[^\n]*+)
      | (?P<open>\{{)
      | (?P<close>\}})
      | (?P<file>\.file\b[^\n]*+)
      | (?P<ignored>\.target\s++\w++(?:\s*+,\s*+\w++)*+
          |\.version\s++[\d.]++|\.address_size\s++64|\.section\b[^{{]*+\{{[^}}]*+\}}|\.pragma\b[^;]*+;)
      | (?P<function>(?:\.(?:visible|extern|weak)\s++)*+\.(?:entry|func)\b[^{{;]*+[{{;])
      | (?P<declaration>\.[^;]*+;)
      | (?P<end>\Z)
      | (?P<unknown>[^\n]++)
    )""",
    re.VERBOSE | re.ASCII,
)
_PLACE = r"\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})"
_LOC = re.compile(rf"\.loc{_PLACE}(?:.*inlined_at{_PLACE})?", re.ASCII)
_FILE = re.compile(r'\.file\s+(\d{1,9})\s+"((?:[^"\\]|\\.)*)"', re.ASCII)
_HEADER = re.compile(rf"\.(entry|func)\s*(?:\(([^()]*)\))?\s*({NAME})\s*(?:\(([^()]*)\))?([^()]*)[{{;]\Z")
_DECLARATION = re.compile(r"((?:\s*\.(?:align\s+\w+|[\w:]+))+)([^=]*)(?:=(.*))?", re.DOTALL)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<([^>]*)>|((?:\[[^\]]*\]\s*)*))\s*")
_OPERAND = re.compile(r"((?:[^,\[{(]++|\[[^\]]*+\]|\{[^}]*+\}|\([^)]*+\))*+)(,|\Z)")
_C_INTEGER = re.compile(r"\b(?:0([0-7]+)|(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+))U?\b")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: operator.mod,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}

Location = tuple[tuple[int, int], ...]
"""The number of a source file and a line in it, then the same for each call that it was inlined into."""


class Malformed(Exception):
    """A fault in some text. Whoever knows the line turns it into a `PtxSyntaxError`."""


@dataclass(slots=True)
class Statement:
    line: int
    text: str
    guard: str | None
    mnemonic: str
    operands: list[str]
    location: Location


@dataclass(slots=True, eq=False)
class Declaration:
    line: int
    text: str
    space: str
    type: Type
    name: str
    align: int
    vector: int
    length: int
    """The number of elements, which is zero for an array of unknown size."""
    numbered: int | None
    """The `N` of `%r<N>`."""
    initializer: list[str]

    @property
    def size(self) -> int:
        return self.type.size * self.vector * self.length


@dataclass(slots=True)
class Label:
    line: int
    name: str
    targets: list[str] | None = None
    """The labels that follow `.branchtargets`."""


@dataclass(slots=True)
class Body:
    """What stands between two braces."""

    items: list[Statement | Declaration | Label | Body] = field(default_factory=list)


@dataclass(slots=True)
class Function:
    line: int
    name: str
    is_entry: bool
    results: list[Declaration]
    parameters: list[Declaration]
    directives: dict[str, tuple[int, ...]]
    body: Body | None


@dataclass(slots=True)
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Declaration] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


def parse_module(text: str) -> Module:
    return _Parser(None).parse(text)


def parse_body(text: str) -> Body:
    """Statements with no function around them, as in inline assembly."""
    body = Body()
    _Parser(body).parse(text)
    return body


def split_operands(text: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    if "[" not in text and "{" not in text and "(" not in text:
        return [part.strip() for part in text.split(",")] if text.strip() else []
    parts, position = [], 0
    while match := _OPERAND.match(text, position):
        parts.append(match[1].strip())
        if not match[2]:
            return parts
        position = match.end()
    raise Malformed("a bracket is not closed")


def integer(text: str) -> int:
    """The value of a constant expression."""
    if text.isdecimal() and text[0] != "0" and len(text) < 21:
        return int(text)
    if text == "0":
        return 0
    python = _C_INTEGER.sub(lambda match: match[2] or f"0o{match[1]}", " ".join(text.split()))
    try:
        return _evaluate(ast.parse(python, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        raise Malformed(f"expected an integer, not `{text}`") from None


def _evaluate(node: ast.AST) -> int:
    match node:
        case ast.Constant(value=int(value)) if value < 2**64:
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError


def _unescaped(text: str) -> str:
    """The inside of a string, where a backslash comes before a character or the octal code of a byte."""
    data = re.sub(rb"\\(?:([0-3][0-7]{2})|(.))", lambda m: m[2] or bytes([int(m[1], 8)]), text.encode(errors="replace"))
    return data.decode(errors="replace")


class _Parser:
    def __init__(self, outermost: Body | None) -> None:
        self._module = Module()
        self._scopes = [outermost] if outermost else []
        self._floor = len(self._scopes)
        self._line = 1
        self._location: Location = ()
        self._locations: dict[tuple[Any, ...], Location] = {}

    def parse(self, text: str) -> Module:
        text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", text)
        position = 0
        for match in _ITEM.finditer(text):
            kind = str(match.lastgroup)
            start = match.start(kind)
            self._line += text.count("\n", position, start)
            position = start
            try:
                if kind == "statement":
                    whole, guard, mnemonic, operands = match.group(kind, "guard", "mnemonic", "operands")
                    self._add(Statement(self._line, whole, guard, mnemonic, split_operands(operands), self._location))
                elif kind != "ignored":
                    getattr(self, f"_on_{kind}")(match[kind])
            except Malformed as error:
                raise PtxSyntaxError(str(error), self._line, match[kind]) from None
        return self._module

    def _add(self, item: Statement | Declaration | Label | Body) -> None:
        if not self._scopes:
            raise Malformed("this must be inside a function")
        self._scopes[-1].items.append(item)

    def _on_label(self, name: str) -> None:
        self._add(Label(self._line, name))

    def _on_open(self, _: str) -> None:
        if len(self._scopes) > _DEEPEST_SCOPE:
            raise Malformed(f"scopes are nested more than {_DEEPEST_SCOPE} deep")
        self._add(body := Body())
        self._scopes.append(body)

    def _on_close(self, _: str) -> None:
        if len(self._scopes) == self._floor:
            raise Malformed("this brace closes nothing")
        self._scopes.pop()

    def _on_end(self, _: str) -> None:
        if len(self._scopes) > self._floor:
            raise Malformed("the text ends before a closing brace")

    def _on_unknown(self, _: str) -> None:
        raise Malformed("expected a directive, a label, or an instruction that ends in a semicolon")

    def _on_file(self, text: str) -> None:
        if not (match := _FILE.match(text)):
            raise Malformed("expected a number and a quoted path after .file")
        self._module.files[int(match[1])] = _unescaped(match[2])

    def _on_loc(self, text: str) -> None:
        if not (match := _LOC.match(text)):
            raise Malformed("expected a file, a line and a column after .loc")
        place, caller = match.group(1, 2, 3), match.group(4, 5, 6)
        callers = self._locations.get(caller, ((int(caller[0]), int(caller[1])),)) if caller[0] else ()
        self._location = self._locations[place] = ((int(place[0]), int(place[1])), *callers)

    def _on_function(self, text: str) -> None:
        if self._scopes:
            raise Malformed("a function cannot begin inside another")
        if not (match := _HEADER.search(text)):
            raise Malformed("expected a name and parameters in parentheses")
        kind, results, name, parameters, tail = match.groups("")
        directives = {
            key: tuple(integer(number) for number in split_operands(numbers))
            for key, numbers in re.findall(r"\.(\w+)([^.]*)", tail)
        }
        if tail.strip()[:1] not in ("", "."):
            raise Malformed(f"expected a directive or the function's body, not `{tail.split()[0]}`")
        body = Body() if text.endswith("{") else None
        function = Function(
            self._line, name, kind == "entry", self._parameters(results), self._parameters(parameters), directives, body
        )
        if body or name not in self._module.functions:
            self._module.functions[name] = function
        if body:
            self._scopes.append(body)
            self._location = ()

    def _parameters(self, text: str) -> list[Declaration]:
        return [declared for part in split_operands(text) for declared in self._declarations(part)]

    def _on_declaration(self, text: str) -> None:
        if text.startswith(".branchtargets"):
            if not self._scopes or not (items := self._scopes[-1].items) or not isinstance(items[-1], Label):
                raise Malformed(".branchtargets must follow a label")
            items[-1].targets = split_operands(text.removeprefix(".branchtargets")[:-1])
        elif self._scopes:
            self._scopes[-1].items += self._declarations(text[:-1])
        else:
            self._module.variables += self._declarations(text[:-1])

    def _declarations(self, text: str) -> list[Declaration]:
        if not (match := _DECLARATION.fullmatch(text)):
            raise Malformed("expected a declaration")
        words = re.findall(r"\.([\w:]+)\s*(\w*)", match[1])
        space = next((word for word, _ in words if word in _SPACES), None)
        kind = next((TYPES[word] for word, _ in words if word in TYPES), None)
        if space is None or kind is None or (space != "reg" and not kind.size):
            raise Malformed("expected a declaration, with a state space and a type")
        vector = next((int(word[1]) for word, _ in words if word in ("v2", "v4")), 1)
        pointer = any(word == "ptr" for word, _ in words)  # then .align speaks of what it points to
        align = next((integer(n) for word, n in words if word == "align" and not pointer), kind.size * vector or 1)
        if align & (align - 1) or not 0 < align <= 1 << 16:
            raise Malformed(f"an alignment must be a power of two up to 65536, not {align}")
        values = split_operands(re.sub("[{}]", "", match[3] or ""))
        declarations = []
        for part in match[2].split(","):
            if not (declarator := _DECLARATOR.fullmatch(part)):
                raise Malformed(f"expected a name to declare, not `{part.strip()}`")
            name, numbered, brackets = declarator.groups("")
            extents = re.findall(r"\[\s*([^\]]*?)\s*\]", brackets)
            length = math.prod(integer(extent) if extent else len(values) for extent in extents)
            if not len(values) <= length * vector <= _LARGEST_VARIABLE:
                raise Malformed(f"`{name}` cannot have {length} elements and {len(values)} initial values")
            count = integer(numbered.strip()) if numbered else None
            declarations.append(Declaration(self._line, text, space, kind, name, align, vector, length, count, values))
        return declarations
