"""Running tile IR, written as text, in the interpreter."""

from types import SimpleNamespace

import numpy as np

from headrace import ir
from headrace.interpret import interpret
from headrace.interpret.numbers import held_as
from headrace.ir.text import parse_kernel


def run(kernel, *args, grid=(1, 1, 1), **options):
    """Interpret a kernel or its text. Arrays are passed as pointers."""
    kernel = parse_kernel(kernel) if isinstance(kernel, str) else kernel
    memory = [
        SimpleNamespace(name=param.name, address=arg.ctypes.data, size=arg.nbytes, writable=arg.flags.writeable)
        for param, arg in zip(kernel.params, args, strict=False)
        if isinstance(arg, np.ndarray)
    ]
    interpret(
        kernel, grid, [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args], memory, **options
    )


def evaluate(text, options=None, **inputs):
    """The value that `text` calls %out, given `name=(dtype name, values)` for each that it uses.

    8-bit floats are given and returned as their bits. A vector is padded to a power of two and cut back afterwards.
    """
    dtypes = [ir.dtype_named(dtype) for dtype, _ in inputs.values()]
    given = [np.array(values, held_as(dtype)) for dtype, (_, values) in zip(dtypes, inputs.values(), strict=True)]
    arrays = [np.resize(array, 1 << (array.size - 1).bit_length()) if array.ndim == 1 else array for array in given]
    stand_ins = [
        f"%{name} = constant 0, {dtype}, {array.shape}"
        for name, dtype, array in zip(inputs, dtypes, arrays, strict=True)
    ]
    kernel = parse_kernel("\n".join(["kernel k() {", *stand_ins, text, "}"]))
    (out,) = (result for op in kernel.body.ops for result in op.results if result.name == "out")
    stood_in, ops = kernel.body.ops[: len(inputs)], kernel.body.ops[len(inputs) :]
    build = ir.Builder()

    def pointers(value):
        param = ir.Value(ir.Tile((), ir.pointer_to(ir.I8 if value.dtype is ir.I1 else value.dtype)), name=value.name)
        kernel.params.append(param)
        return build(ir.Reshape(build.offset(param, build(ir.Arange(0, value.type.size))), value.shape))

    loaded = {op.result: build.cast(build(ir.Load(pointers(op.result))), op.dtype) for op in stood_in}
    build.ops += ops
    build.add(ir.Store(pointers(out), build.cast(out, ir.I8) if out.dtype is ir.I1 else out))
    kernel.body.ops = build.ops
    kernel.body.substitute(loaded)
    result = np.zeros(out.shape, held_as(out.dtype))
    run(kernel, *arrays, result, **(options or {}))
    return result[: given[0].size] if given and given[0].ndim == 1 and out.shape == arrays[0].shape else result
