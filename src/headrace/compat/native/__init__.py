"""`triton._C`. Of Triton's native code, programs use only its binding of cuBLAS, as something to be compared with."""

from headrace.compat.native import libtriton
