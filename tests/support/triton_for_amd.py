"""The real Triton's LLVM IR for AMD's chips, run in the simulator on NumPy arrays.

That IR is known to work on hardware, so it tests the simulator's lane maps without Headrace's compiler.
"""

import os
import struct
import tempfile
from unittest import mock

import numpy as np
import triton
from triton.backends.amd.compiler import HIPBackend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from headrace import simulate
from headrace.simulate import llvm

TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int8": "i8", "uint8": "u8"}
TYPES |= {"int32": "i32", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
TYPES |= {"float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16"}


def compile_with_triton(kernel, chip, args, constants, *, assemble=False, environment=(), buffers=False, **options):
    """`args` are arrays and numbers. With `buffers`, arrays are said to be small, as a launch would find them."""
    kinds = [
        f"*{TYPES[arg.dtype.name]}" if isinstance(arg, np.ndarray) else "fp32" if isinstance(arg, float) else "i32"
        for arg in args
    ]
    names = [name for name in kernel.arg_names if name not in constants]
    signature = dict.fromkeys(kernel.arg_names, "constexpr") | dict(zip(names, kinds, strict=True))
    attrs = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        + [["tt.pointer_range", 32]] * (buffers and "*" in kind)
        for name, kind, arg in zip(names, kinds, args, strict=True)
        if "*" in kind or (kind == "i32" and arg % 16 == 0)
    }
    skipped = {} if assemble else {"make_amdgcn": name_only, "make_hsaco": lambda *_: b""}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, environment, TRITON_CACHE_DIR=cache),
        mock.patch.multiple(HIPBackend, instrumentation=None, **{k: staticmethod(v) for k, v in skipped.items()}),
    ):
        source = ASTSource(kernel, signature, constants, attrs)
        return triton.compile(source, target=GPUTarget("hip", chip, 64), options=options)


def name_only(source, metadata, options):
    metadata["name"] = "kernel"
    return ""


def run_llvm(text, chip, grid, args, shared_bytes):
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    params = [
        struct.pack("Q", arg.ctypes.data)
        if isinstance(arg, np.ndarray)
        else struct.pack("if"[isinstance(arg, float)], arg)
        for arg in args
    ]
    memory = [simulate.Allocation(f"array {i}", array.ctypes.data, array.nbytes) for i, array in enumerate(arrays)]
    llvm.load(text, chip).launch(grid, params + [bytes(8)] * 2, memory, shared_bytes=shared_bytes)


def run_with_triton(kernel, chip, grid, args, constants, **options):
    """Gives the LLVM IR that ran."""
    compiled = compile_with_triton(kernel, chip, args, constants, **options)
    run_llvm(compiled.asm["llir"], chip, grid, args, compiled.metadata.shared)
    return compiled.asm["llir"]
