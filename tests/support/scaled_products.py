"""Inputs for block-scaled products, and their values."""

import ml_dtypes
import numpy as np

STORED = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}


def operand(rng, rows, depth, format, group):
    """The bytes of a [rows, depth] operand, those of its scales, and its values. Sums of their products are exact."""
    elements = rng.choice([-3, -1.5, -0.5, 0, 1, 2, 4], (rows, depth)).astype(STORED[format])
    factors, kind = ([0.5, 1, 2], "float8_e8m0fnu") if group == 32 else ([0.5, 1, 1.5], "float8_e4m3fn")
    scales = rng.choice(factors, (rows, depth // group)).astype(getattr(ml_dtypes, kind))
    data = elements.view(np.uint8)
    data = data[:, ::2] | data[:, 1::2] << 4 if format == "e2m1" else data
    return data, scales.view(np.uint8), elements.astype(float) * scales.astype(float).repeat(group, axis=1)
