"""Runs PTX on the CPU, and checks it for the faults that hardware lets through by luck.

`engine` knows threads, memory and happens-before; `ptx` knows the instruction set. Nothing here knows the compiler.
Users may rely on the errors. The other names run PTX directly, for the runtime and for tests, and may change.
"""

from .checks import Checks
from .engine.memory import Allocation
from .errors import (
    BarrierError,
    DeadlockError,
    IllegalInstructionError,
    LaunchError,
    MisalignedError,
    MissingFenceError,
    OutOfBoundsError,
    PtxSyntaxError,
    RaceError,
    RegisterHazardError,
    SimulationError,
    StepLimitError,
    TrapError,
    UninitializedError,
)
from .evaluate import evaluate_asm, evaluate_function
from .program import Program, load
from .ptx.tensor_maps import encode_tensor_map

__all__ = [
    "Allocation",
    "BarrierError",
    "Checks",
    "DeadlockError",
    "IllegalInstructionError",
    "LaunchError",
    "MisalignedError",
    "MissingFenceError",
    "OutOfBoundsError",
    "Program",
    "PtxSyntaxError",
    "RaceError",
    "RegisterHazardError",
    "SimulationError",
    "StepLimitError",
    "TrapError",
    "UninitializedError",
    "encode_tensor_map",
    "evaluate_asm",
    "evaluate_function",
    "load",
]
