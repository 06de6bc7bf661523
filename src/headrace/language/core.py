"""The names that Triton keeps in `triton.language.core`."""

from headrace.language._constants import CONSTEXPR_0, constexpr  # noqa: F401
from headrace.language._dtypes import *  # noqa: F403
