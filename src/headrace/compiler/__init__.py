"""From tile IR to a binary and its launch plan."""

from headrace.compiler.options import Options

__all__ = ["Options"]
