"""The errors of launching, and Triton's names for those of compiling."""

from types import TracebackType

from headrace.backends.binary import AssemblerError
from headrace.frontend import StaticAssertionError
from headrace.ir import CompileError, HeadraceError, OutOfResources

__all__ = [
    "AutotunerError",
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


class GlobalChanged(HeadraceError, RuntimeError):
    """A global that a kernel has compiled in has been given another value."""


class AutotunerError(HeadraceError):
    """An autotuner has no configuration to choose."""


class _UsersFramesOnly:
    """An error in a kernel says where it is. The compiler's frames would only bury that."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if traceback and isinstance(error, CompileError | OutOfResources):
            traceback.tb_next = None


users_frames_only = _UsersFramesOnly()

TritonError = InterpreterError = HeadraceError
CompilationError = UnsupportedLanguageConstruct = CompileError
CompileTimeAssertionFailure = StaticAssertionError
PTXASError = AssemblerError
