"""What a function's signature says about each parameter."""

from __future__ import annotations

import inspect
import re
from typing import Any

from headrace import ir
from headrace.language._dtypes import dtype, pointer_type

_ALIASES = {"bool": "u1", "i1": "u1", "int": "i32", "float": "fp32", "half": "fp16", "double": "fp64"}
_ABBREVIATIONS = ("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i")


def _spelling(annotation: object) -> str:
    """An annotation in the notation of signatures: "i64", "*fp16", "*kfp16" if const, "constexpr"."""
    if isinstance(annotation, pointer_type):
        return "*" + "k" * annotation.const + _spelling(annotation.element_ty)
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation).strip(" '\"")
    if isinstance(annotation, dtype) and not annotation.is_void():
        return annotation.mangle()
    if text.startswith("const "):
        return "*k" + _spelling(text.removeprefix("const ")).lstrip("*")
    if pointer := re.fullmatch(r"\*(.+)|(.+)\*|[\w.]*pointer_type\((.+)\)", text):
        return "*" + _spelling(pointer[pointer.lastindex or 0])
    name = short = re.sub(r"^(\w+\.)+", "", text).removesuffix("_t")
    for word, letters in _ABBREVIATIONS:
        short = re.sub(rf"^{word}(?=\d)", letters, short)
    return _ALIASES.get(short, short if _element_named(short) else name)


def _element_named(name: str) -> ir.DType | None:
    try:
        return ir.dtype_named(re.sub(r"\bu1$", "i1", name.replace("*k", "*")))
    except KeyError:
        return None


class KernelParam:
    """One parameter. `dtype` is the type that its annotation fixes, if it does, and `annotation_type` spells it."""

    def __init__(
        self,
        num: int,
        param: inspect.Parameter,
        do_not_specialize: bool = False,
        do_not_specialize_on_alignment: bool = False,
    ) -> None:
        self.num, self.name = num, param.name
        self.do_not_specialize, self.do_not_specialize_on_alignment = do_not_specialize, do_not_specialize_on_alignment
        self.default: Any = param.default
        self.has_default = param.default is not param.empty
        self.annotation = "" if param.annotation is param.empty else _spelling(param.annotation)
        self.dtype = _element_named(self.annotation)
        self.annotation_type = self.annotation if self.dtype else ""
        self.is_constexpr = "constexpr" in self.annotation
        self.is_const = self.annotation == "const" or self.annotation.startswith("*k")

    @property
    def may_assume_alignment(self) -> bool:
        return not (self.do_not_specialize or self.do_not_specialize_on_alignment)

    def __repr__(self) -> str:
        return f"{self.name}: {self.annotation}" if self.annotation else self.name
