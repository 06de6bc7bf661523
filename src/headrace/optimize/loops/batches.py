"""Running the trips of a long, light loop in batches, whose loads are all issued before the first is needed.

    for %i = 0 to 784 step 8 {           for %i = 0 to 768 step 64 {
      %x = load %p + %i            ->      %x0, ... %x7 = load %p + %i, ... load %p + %i + 56
      %sum = add %sum, %x                  %sum = add (... (add %sum, %x0) ...), %x7
    }                                    }
                                         and the two trips that are left

Every op sees the values that it saw before, so no bit changes.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis.uses import needed_by
from headrace.analysis.work import tile_bytes
from headrace.ir import Block, Builder, For, Kernel, Op, Remarks, Value
from headrace.optimize.cleanup.ranges import fold_comparisons
from headrace.optimize.loops.unroll import only_reads_and_computes
from headrace.targets import Target


def batch_trips(kernel: Kernel, target: Target, threads: int, remarks: Remarks) -> bool:
    """For loops of a constant length that are too long to unroll. Gives whether there was one."""
    batched = []

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, For) or op.unrolled or not (indices := ir.constant_range(op)):
            return None
        size = _batch_size(op, target, threads)
        whole = len(indices[: 1 << 62]) // size * size
        ends = indices.step * size, indices.start + indices.step * whole
        if size < 2 or whole < 2 * size or any(op.index.dtype.wrap(end) != end for end in ends):
            return None
        step, middle = (b.constant(end, op.index.dtype) for end in ends)
        batches = For(op.start, middle, step, op.inits, _batch(op, size), entered=True, batched=True)
        batched.append(b.add(batches))
        remarks.done(op.location, "unrolling", f"{size} trips at a time, with their loads in flight together")
        if not indices[whole:]:
            return batches.results
        return b.add(op.changed(start=middle, inits=batches.results, unrolled=True)).results

    ir.rewrite(kernel.body, rule)
    if batched:
        fold_comparisons(kernel)  # such as whether this is the first trip
    return bool(batched)


def _batch_size(loop: For, target: Target, threads: int) -> int:
    """One, unless a multiprocessor that is full of threads would have too few bytes in flight."""
    tuning, ops = target.tuning, list(loop.body.walk())
    loads = [op.result for op in loop.body.ops if isinstance(op, ir.Load) and op.result.shape]
    if not loads or loop.partitions or not only_reads_and_computes(ops):
        return 1
    per_thread = sum(max(tile_bytes([tile]) // threads, tile.dtype.itemsize) for tile in loads)
    if per_thread * target.resident_warps * target.lanes >= tuning.bytes_in_flight:
        return 1
    size = min(tuning.batched_trips, tuning.copied_ops // len(ops))
    return 1 << max(size.bit_length() - 1, 0)


def _batch(loop: For, size: int) -> Block:
    body = Block([arg.like() for arg in loop.body.args])
    b = Builder(like=loop)
    first, *carried = body.args
    for number in range(size):
        index = b.binary("add", first, b.binary("mul", loop.step, number))
        twins = dict(zip(loop.body.args, [index, *carried], strict=True))
        b.ops += [op.clone(twins) for op in loop.body.ops]
        carried = [twins.get(value, value) for value in loop.body.yields]
    loading = dict.fromkeys(needed_by(b.ops, [op.result for op in b.ops if isinstance(op, ir.Load)]))
    body.ops, body.yields = [*loading, *(op for op in b.ops if op not in loading)], carried
    return body
