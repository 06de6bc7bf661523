"""`triton.runtime.interpreter`."""

from typing import Any

from headrace.runtime.jit import JITFunction

__all__ = ["InterpretedFunction"]


class InterpretedFunction(JITFunction[Any]):
    """Programs test for it, and `jit` never makes one: any jit function is interpreted when the settings say so."""
