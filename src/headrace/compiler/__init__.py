"""From tile IR to assembly text and its launch plan."""

from typing import TYPE_CHECKING, Any

from headrace.targets import Options

if TYPE_CHECKING:
    from headrace.compiler.driver import Compilation, compile_kernel


def __getattr__(name: str) -> Any:
    """The passes are imported on first use: a kernel that comes from the cache needs none of them."""
    if name not in ("Compilation", "compile_kernel"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from headrace.compiler import driver

    return getattr(driver, name)
