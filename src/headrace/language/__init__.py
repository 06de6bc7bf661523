"""The `tl` namespace."""

from headrace.language.core import *  # noqa: F403
