"""The compiler's and the assembler's results, taken from the disk cache where they can be."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace import ir, knobs, store
from headrace.backends.amd import assembler as llvm
from headrace.backends.binary import AssemblerError, Binary
from headrace.backends.nvidia import assembler as ptxas
from headrace.ir import plan
from headrace.runtime.kernels.variants import Trial
from headrace.runtime.options import LaunchOptions
from headrace.targets import Target

compiling = threading.RLock()
"""Held while Python compiles, which threads would not speed up. The assembler runs without it."""

# A fork waits its turn. The child would otherwise inherit a held lock, and perhaps a half-imported compiler.
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


@dataclass(frozen=True)
class Code:
    plan: plan.LaunchPlan
    names: tuple[str, ...]  # of the plan's parameters
    texts: dict[str, str]
    remarks: tuple[ir.Remark, ...]
    traced: str  # the tile IR that the compiler was given, from which variants are made


def translate(
    kernel: ir.Kernel,
    target: Target,
    options: LaunchOptions,
    refused: frozenset[plan.Guard],
    trial: Trial | None = None,
) -> Code:
    with compiling:
        from headrace.compiler import compile_kernel
        from headrace.ir.text import print_kernel

        dump = None
        if folder := knobs.compilation.dump:
            from headrace.explain.dump import Dump

            dump = Dump(folder, kernel, target, options, refused)

        def watch(name: str, job: Any) -> None:
            if trial:
                trial(job.kernel.launch)
            if dump:
                dump(name, job)

        done = compile_kernel(kernel, target, options, refused, watch)
    if dump:
        dump.write(target.language, done.texts[target.language])
    names = tuple(param.name for param in kernel.params)
    return Code(done.plan, names, dict(done.texts), tuple(done.remarks), print_kernel(kernel, locations=True))


def stored_code(key: str) -> Code | None:
    return _stored("code", key)


def stored_fork(key: str) -> plan.LaunchPlan | None:
    return _stored("fork", key)


def store_fork(key: str, fork: plan.LaunchPlan) -> None:
    store.write("fork", key, json.dumps(_encode(fork)).encode())


def _stored(kind: store.Kind, key: str) -> Any:
    stored = None if knobs.compilation.always_compile or knobs.compilation.dump else store.read(kind, key)
    return None if stored is None else _decode(json.loads(stored))


def cached_code(key: str, make: Callable[[], Code]) -> Code:
    if (code := stored_code(key)) is None:
        code = make()
        store.write("code", key, json.dumps(_encode(code)).encode())
    return code


def lacks_assembler(target: Target) -> bool:
    """The simulator needs none, but cannot then know whether a kernel would spill."""
    try:
        (ptxas if target.language == "ptx" else llvm).identity()
    except AssemblerError:
        return True
    return False


def binary_key(text: str, target: Target, fp_fusion: bool) -> str:
    """It holds the text itself, so kernels that compile to the same code are assembled once."""
    assembler = ptxas if target.language == "ptx" else llvm
    return store.key(assembler.identity(), target.name, fp_fusion, text)


def cached_binary(text: str, target: Target, fp_fusion: bool) -> Binary:
    assembler, key = ptxas if target.language == "ptx" else llvm, binary_key(text, target, fp_fusion)
    if not knobs.compilation.always_compile and (stored := store.read("cubin", key)):
        report, _, cubin = stored.partition(b"\n")
        return Binary(cubin, *_decode(json.loads(report)))
    binary = assembler.assemble(text, target, fp_fusion=fp_fusion)
    report = json.dumps([binary.registers, binary.spill_bytes, binary.notes]).encode()
    store.write("cubin", key, report + b"\n" + binary.cubin)
    return binary


# An entry can name these classes and no others, so reading one never runs anybody's code.
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Code,
        plan.LaunchPlan,
        plan.TensorMap,
        plan.Printed,
        *typing.get_args(plan.Preference),
        *typing.get_args(plan.Guard),
        ir.Remark,
        ir.Location,
    )
}


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]}
    if isinstance(value, dict):
        return {"dict": _encode(list(value.items()))}
    return [_encode(item) for item in value] if isinstance(value, tuple | list) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, parts),) = value.items()
        return dict(_decode(parts)) if kind == "dict" else _RECORDS[kind](*_decode(parts))
    return tuple(map(_decode, value)) if isinstance(value, list) else value
