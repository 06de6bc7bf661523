"""The path by which kernels for AMD's chips import the math library."""

from headrace.language.extra.hip import libdevice
