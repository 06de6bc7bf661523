"""Reductions, scans and histograms."""

from __future__ import annotations

from typing import Any

from headrace import ir
from headrace.ir import CompileError
from headrace.language._constants import describe
from headrace.language._dtypes import checked_shape
from headrace.language._elementwise import scalar_code
from headrace.language._tensor import as_tensor, boolean, checked_axis, emit, method, reshaped, stretched, tensor
from headrace.language._trace import primitive, trace


def _sources(input: Any) -> list[tensor]:
    sources = [as_tensor(each) for each in (input if isinstance(input, tuple) else (input,))]
    if len({source.shape for source in sources}) != 1:
        raise CompileError(f"tensors that are combined together must have one shape, but these are {describe(input)}")
    return sources


def _combiner(function: Any, sources: list[tensor]) -> ir.Block:
    block, _ = scalar_code(function, 2 * [source.dtype for source in sources])
    wanted, given = [source.handle.dtype for source in sources], [value.dtype for value in block.yields]
    if given != wanted:
        raise CompileError(f"{describe(function)} must return the types that it combines, {wanted}, not {given}")
    return block


def _results(op: ir.Op, sources: list[tensor], shape: ir.Shape, input: Any) -> Any:
    pairs = zip(trace().add(op).results, sources, strict=True)
    results = tuple(reshaped(tensor(result, source.dtype), shape) for result, source in pairs)
    return results if isinstance(input, tuple) else results[0]


@method
@primitive
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Fold an axis, or all of them, with an associative and commutative function. `input` may be a tuple."""
    sources = _sources(input)
    sides = sources[0].shape
    if axis is None:
        folded, axis = list(range(len(sides))), 0
        sources = [reshaped(source, (source.numel,)) for source in sources]
    else:
        axis = checked_axis(axis, len(sides))
        folded = [axis]
    shape = tuple(1 if at in folded else side for at, side in enumerate(sides) if keep_dims or at not in folded)
    op = ir.Reduce(tuple(source.handle for source in sources), axis, _combiner(combine_fn, sources))
    return _results(op, sources, shape, input)


@method
@primitive
def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    """The inclusive prefixes along an axis, under an associative function. `input` may be a tuple."""
    sources = _sources(input)
    shape, handles = sources[0].shape, tuple(source.handle for source in sources)
    op = ir.Scan(handles, checked_axis(axis, len(shape)), _combiner(combine_fn, sources), bool(reverse))
    return _results(op, sources, shape, input)


@method
@primitive
def histogram(input: tensor, num_bins: int, mask: Any = None) -> tensor:
    """How many elements of an integer vector equal each of 0 to `num_bins - 1`."""
    input = as_tensor(input)
    if len(input.shape) != 1 or not input.dtype.is_int():
        raise CompileError(f"tl.histogram needs a vector of integers, but got {input}")
    live = None if mask is None else stretched(boolean(mask, "a mask"), input.shape).handle
    return emit(ir.Histogram(input.handle, checked_shape((num_bins,))[0], live))
