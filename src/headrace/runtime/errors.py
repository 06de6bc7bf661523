"""The errors of launching, and Triton's names for those of compiling."""

from headrace.backends.nvidia.assembler import AssemblerError
from headrace.frontend import StaticAssertionError
from headrace.ir import CompileError, HeadraceError, OutOfResources

__all__ = [
    "ArgumentOverflow",
    "ArgumentTypeError",
    "AutotunerError",
    "BrokenRule",
    "CompilationError",
    "CompileTimeAssertionFailure",
    "DriverError",
    "InterpreterError",
    "LaunchError",
    "OutOfResources",
    "PTXASError",
    "TritonError",
    "UnsupportedLanguageConstruct",
]


class LaunchError(HeadraceError, ValueError):
    """The arguments, grid or options of a launch are wrong. Nothing has been launched."""


class ArgumentTypeError(LaunchError, TypeError):
    """A value that a kernel cannot take."""


class ArgumentOverflow(LaunchError, OverflowError):
    """An integer that its type cannot hold."""


class BrokenRule(LaunchError, AssertionError):
    """An option or a descriptor breaks a rule that Triton asserts, so callers may expect an AssertionError."""


class DriverError(HeadraceError, RuntimeError):
    """The GPU's driver is missing, or a call to it has failed."""


class AutotunerError(HeadraceError):
    """An autotuner has no configuration to choose."""


TritonError = InterpreterError = HeadraceError
CompilationError = UnsupportedLanguageConstruct = CompileError
CompileTimeAssertionFailure = StaticAssertionError
PTXASError = AssemblerError
