"""Reading LLVM IR: a module's kernel, as blocks of statements, and the types and tokens within a statement."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache

from ..errors import SimulationError, Site

LANGUAGE = "LLVM IR"

_TOKEN = re.compile(r'[%@!]?"[^"]*"|[-+%@!#$\w.]+|\S')
_NAME = r'(?:"[^"]*"|[-$\w.]+)'
_FLOATS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_POINTER_BITS = {3: 32, 5: 32, 8: 128}  # by address space


class LlvmSyntaxError(SimulationError):
    """Text that is not LLVM IR, or a statement that the simulator does not model."""


class Malformed(Exception):
    """What is wrong with the statement being decoded."""


@dataclass(frozen=True)
class Type:
    """A scalar, a vector of `count` of them, or a structure of scalar `members`."""

    name: str
    bits: int = 0
    count: int = 1
    space: int = 0
    members: tuple[Type, ...] = ()

    @property
    def size(self) -> int:
        return max(self.bits * self.count // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.name in _FLOATS


@cache
def scalar(name: str, count: int = 1, space: int = 0) -> Type | None:
    if name in ("ptr", "void"):
        return Type(name, _POINTER_BITS.get(space, 64) * (name == "ptr"), count, space)
    bits = _FLOATS.get(name) or (int(name[1:]) if re.fullmatch(r"i[1-9]\d{0,2}", name) else 0)
    return Type(name, bits, count) if bits else None


class Tokens:
    """A cursor over one statement."""

    def __init__(self, text: str) -> None:
        self.items, self.at = [*_TOKEN.findall(text), ""], 0

    @property
    def next(self) -> str:
        return self.items[self.at]

    def take(self) -> str:
        if not self.next:
            raise Malformed("the statement ends too soon")
        self.at += 1
        return self.items[self.at - 1]

    def accept(self, *words: str) -> str:
        """The next token, which is passed, if it is one of these."""
        return self.take() if self.items[self.at] in words else ""

    def expect(self, *words: str) -> None:
        for word in words:
            if not self.accept(word):
                raise Malformed(f"expected `{word}`, but found `{self.next}`")

    def number(self) -> int:
        if not re.fullmatch(r"-?\d{1,40}", token := self.take()):
            raise Malformed(f"expected a number, but found `{token}`")
        return int(token)

    def skip_attribute(self) -> str:
        """Pass a word, and its arguments if it has any."""
        word, depth = self.take(), 0
        if word == "align":
            self.take()
        while depth or self.next == "(":
            depth += {"(": 1, ")": -1}.get(self.take(), 0)
        return word

    def flags(self) -> list[str]:
        """The words in front of the next type."""
        words = []
        while self.next not in "<{[" and not scalar(self.next):
            words.append(self.skip_attribute())
        return words

    def type(self) -> Type:
        token, space = self.take(), 0
        if token in "<[":
            count = self.number()
            self.expect("x")
            element = self.type()
            self.take()
            return Type(element.name, element.bits, count * element.count, element.space)
        if token == "{":
            members = [self.type()]
            while self.take() == ",":
                members.append(self.type())
            return Type("struct", members=tuple(members))
        if token == "ptr" and self.accept("addrspace"):
            _, space, _ = self.take(), self.number(), self.take()
        if (found := scalar(token, 1, space)) is None:
            raise Malformed(f"`{token}` is no type that the simulator knows")
        return found


@dataclass
class Statement:
    result: str
    text: str  # after the result, and before any metadata
    site: Site
    note: str = ""  # the text of its `!annotation`


@dataclass
class Module:
    name: str = ""
    chip: str | None = None
    most_threads: int = 1024
    header: Statement | None = None
    globals: list[Statement] = field(default_factory=list)
    blocks: dict[str, list[Statement]] = field(default_factory=dict)


def parse_module(text: str) -> Module:
    module, nodes = Module(), dict(re.findall(r"^(!\d+) = (.*)$", text, re.MULTILINE))
    sources = cache(lambda node: _sources(nodes, node))
    block: list[Statement] | None = None
    for number, line in enumerate(text.splitlines(), 1):
        code = (re.sub(r'("[^"]*")|;.*', r"\1", line) if ";" in line else line).strip()
        code, _, metadata = code.partition(", !")
        attached = dict(re.findall(r"(\w+) (!\d+)", metadata))
        site = Site(LANGUAGE, number, code, sources(attached.get("dbg", "")))
        result, _, rest = code.partition(" = ") if code[:1] in ("%", "@") else ("", "", code)
        if block is None and code.startswith("@"):
            module.globals.append(Statement(result, rest, site))
        elif block is None and code.startswith("define"):
            found = re.search(rf"amdgpu_kernel void @({_NAME})(\(.*)", code)
            if module.header or not found:
                raise LlvmSyntaxError("expected one function, which is a kernel", ("at", site))
            module.name, module.header = found[1].strip('"'), Statement("", found[2], site)
            block = module.blocks[""] = []
        elif code == "}":
            block = None
        elif block is not None and (label := re.fullmatch(rf"({_NAME}):", code)):
            if not module.blocks.get("", True):
                del module.blocks[""]
            block = module.blocks[f"%{label[1]}"] = []
        elif block is not None and code:
            block.append(Statement(result, rest, site, _string(nodes.get(attached.get("annotation", ""), ""))))
    if module.header is None:
        raise LlvmSyntaxError("expected a kernel (amdgpu_kernel)")
    if chip := re.search(r'"target-cpu"="(\w+)"', text):
        module.chip = chip[1]
    if threads := re.search(r'"amdgpu-flat-work-group-size"="\d+, ?(\d+)"', text):
        module.most_threads = int(threads[1])
    return module


def _string(node: str, key: str = "") -> str:
    found = re.search(rf'{key}"([^"]*)"', node)
    data = re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), found[1].encode()) if found else b""
    return data.decode(errors="replace")


def _sources(nodes: dict[str, str], location: str) -> tuple[tuple[str, int], ...]:
    """The lines that a `!DILocation` names, innermost first."""

    def field_of(node: str, key: str) -> str:
        found = re.search(rf"\b{key}: (!?\d+)", nodes.get(node, ""))
        return found[1] if found else ""

    lines: list[tuple[str, int]] = []
    while (line := field_of(location, "line")).isdecimal() and len(lines) < 32:
        file = nodes.get(field_of(field_of(location, "scope"), "file"), "")
        folder, name = _string(file, "directory: "), _string(file, "filename: ")
        lines.append((f"{folder}/{name}" if folder else name, int(line)))
        location = field_of(location, "inlinedAt")
    return tuple(lines)
