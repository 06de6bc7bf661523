"""Tensor maps: the launcher builds those that follow from its arguments, and the kernel the rest, sparingly.

    load_box %base, (%m, %n), ...     ->     %map = host_tensor_map TensorMap(...)     from the arguments
                                             %map = build_tensor_map %base, ...        otherwise, as seldom as may be

The kernel builds its maps in global memory that the launcher lends each CTA.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from headrace import ir
from headrace.analysis import Effects, Guards, LaunchExpressions, Uses
from headrace.analysis.depth import slots_for_lag
from headrace.ir import Buffer, Builder, Edits, Kernel, Op, Remarks, Shape, Value
from headrace.ir.plan import Addressable, Expression, TensorMap
from headrace.layout import Swizzle
from headrace.pipeline.ring import Ring

MAP_BYTES = 128
_LONGEST_SIDE = 256


def buffer_for_box(shape: Shape, dtype: ir.DType) -> Buffer:
    """The buffer for a box, without the sides of one that only give it its tensor's rank."""
    sides = (*(side for side in shape[:-1] if side > 1), shape[-1])
    if len(sides) == 1:
        return Buffer(sides, dtype, Swizzle((0,), sides[0] * dtype.itemsize))
    return Buffer(sides, dtype, Swizzle.widest(sides, dtype.itemsize, len(sides) - 1))


@dataclass(frozen=True)
class Boxing:
    """How a tile is cut into the boxes that one TMA copy can move, each a contiguous piece of its buffer."""

    box: Shape
    swizzle: int

    @staticmethod
    def of(shape: Shape, buffer: Buffer, rows: Value | None = None) -> Boxing:
        """The box of a gather or a scatter, which has `rows`, is one row high."""
        width = buffer.swizzle.width
        box = [min(width // buffer.dtype.itemsize, _LONGEST_SIDE)]
        # Once one side has been cut, a longer side outside it would not be contiguous.
        whole = rows is None and box[0] * buffer.dtype.itemsize == width
        for side in reversed(shape[:-1]):
            box.append(min(side, _LONGEST_SIDE) if whole else 1)
            whole &= box[-1] == side
        is_swizzled = 16 < width <= 128 and len(buffer.shape) > 1 and buffer.swizzle.mixing is None
        return Boxing(tuple(reversed(box)), width if is_swizzled else 0)


class MapSupplier:
    """Provides maps during one round of edits."""

    def __init__(self, kernel: Kernel, uses: Uses, edits: Edits, guards: Guards, remarks: Remarks) -> None:
        self.kernel = kernel
        self.uses = uses
        self.edits = edits
        self.guards = guards
        self.remarks = remarks
        self.launch = LaunchExpressions(kernel)
        self.effects = Effects(kernel)
        self.built: dict[Hashable, Value] = {}
        self.drained: set[Hashable] = set()  # one drain serves all the maps of a ring that are built at one place

    def address(
        self, access: ir.BoxAccess, boxing: Boxing, in_flight: int = 0, drain: Callable[[Builder], None] | None = None
    ) -> Value:
        """The map for `access`, defined before it. `in_flight` of its earlier copies may still be using theirs.

        If a loop may leave copies in flight, `drain` waits for them. May change the access's `origin`.
        """
        pad_nan = isinstance(access, ir.LoadBox) and access.pad_nan
        fields = (access.base, *access.extents, *access.strides)
        expressions = [expression for value in fields if (expression := self.launch.exact(value))]
        if len(expressions) == len(fields) and self.guards.assume(Addressable()):
            return self.edits.before(access)(ir.HostTensorMap(self.on_host(access, expressions, boxing, pad_nan)))
        assert not getattr(access, "later", ()), "runs are inferred only with a map that the launcher builds"
        # No map can describe an empty tensor. It gets a side of one, and every box is moved off it.
        b = self.edits.before(access)
        pairs = zip(access.origin, access.extents, strict=True)
        access.origin = tuple(b.select(b.compare("gt", extent, 0), at, _LONGEST_SIDE) for at, extent in pairs)
        site = self.uses.outermost_site(access, fields)
        key: Hashable = (site, access.mnemonic, boxing, pad_nan, drain, *fields)
        if key not in self.built:
            b = self.edits.before(site).in_partition(access.partition)  # who uses a map must acquire it
            b.location = access.location
            if drain and site is not access and (site, drain) not in self.drained:
                self.drained.add((site, drain))
                drain(b)
            slots = slots_for_lag(in_flight if site is access else 0)
            self.built[key] = self.build(b, access, site, boxing, pad_nan, slots)
        return self.built[key]

    def on_host(self, access: ir.BoxAccess, fields: list[Expression], boxing: Boxing, pad_nan: bool) -> TensorMap:
        """`fields` are its base, extents and strides."""
        rank = len(access.extents)
        roots = [self.kernel.params[i] for i in sorted(self.effects.touched(access)) if i >= 0]
        return TensorMap(
            name=" or ".join(param.name for param in roots),
            dtype=ir.pointee_of(access.base).name,
            base=fields[0],
            extents=tuple(fields[1 : 1 + rank]),
            strides=tuple(fields[1 + rank :]),
            box=boxing.box,
            swizzle=boxing.swizzle,
            pad_nan=pad_nan,
            inferred=access.inferred,
            conditional=not access.inferred and self.may_be_skipped(access),
        )

    def may_be_skipped(self, access: ir.BoxAccess) -> bool:
        """Whether a launch may never make this descriptor. One that it is passed has been checked already."""
        around = [op for op in self.uses.enclosing(access) if isinstance(op, ir.Control)]
        surely = all(isinstance(op, ir.For) and (op.entered or op.independent) for op in around)
        passed = all(value in self.kernel.params for value in (access.base, *access.extents, *access.strides[:-1]))
        return not passed and (not surely or getattr(access, "when", None) is not None)

    def build(self, b: Builder, access: ir.BoxAccess, site: Op, boxing: Boxing, pad_nan: bool, slots: int) -> Value:
        offset = self.kernel.launch.scratch_bytes
        when = access.when if isinstance(access, ir.LoadBox) and site is access else None
        if isinstance(access, ir.StoreBox) and self.uses.loop_depth(site):
            b.add(ir.WaitTmaStores(0))  # the last store that used this slot must have finished with it
        slot = b.constant(0, ir.I32)
        if slots > 1:
            slot = Ring(self.edits.first(access), slots).acquire(b, when).slot
        self.kernel.launch.scratch_bytes += slots * MAP_BYTES
        self.remarks.done(access.location, "tensor map", f"built by the kernel, in a ring of {slots}")
        extents = tuple(b.binary("max", extent, 1) for extent in access.extents)
        build = ir.BuildTensorMap(access.base, extents, access.strides, slot, offset, boxing.box, boxing.swizzle)
        return b(build.changed(pad_nan=pad_nan, when=when))
