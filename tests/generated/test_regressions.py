"""Faults that generated kernels found, each cut down to what matters."""

import pytest
from differential import Described, Matrix, compare

import headrace as triton
import headrace.language as tl


@triton.jit
def fill_box(D):
    D.store([0, 0], tl.full((8, 32), 7, tl.float16))


@triton.jit
def fill_box_of_loaded_width(X, Width):
    fill_box(tl.make_tensor_descriptor(X, [8, tl.load(Width)], [32, 1], [8, 32]))


@pytest.mark.parametrize("width", [24, 27])
def test_a_box_store_stops_exactly_at_the_end_of_a_row(compiled, width):
    known = compare(fill_box, (1,), compiled, {}, D=Described("float16", 8, width, 32, block=(8, 32)))
    widths = Matrix("int32", 1, 1, 1, low=width, high=width)
    loaded = compare(fill_box_of_loaded_width, (1,), compiled, {}, X=Matrix("float16", 8, 32, 32), Width=widths)

    if known.target.bulk_copies:
        assert "cp.async.bulk.tensor" in loaded.asm["ptx"]
        assert width % 8 or "cp.async.bulk.tensor" in known.asm["ptx"]
