"""The front end for LLVM IR as it is written for AMD's CDNA chips: 64 lanes to a wave, and their intrinsics."""

from . import access, arithmetic, matrix, waves  # each registers what it decodes
from .program import Program, is_llvm, load
