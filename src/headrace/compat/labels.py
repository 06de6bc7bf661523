"""Making the language's functions say that they come from `triton`.

Inductor copies a kernel into a file of its own. Of the names that the kernel uses bare, such as `tanh`, it imports
there only those whose `__module__` starts with "triton".
"""

import sys
from types import FunctionType


def relabel_language() -> None:
    for path, module in list(sys.modules.items()):
        if path.startswith("headrace.language"):
            for value in list(vars(module).values()):
                if isinstance(value, FunctionType) and value.__module__.startswith("headrace.language"):
                    value.__module__ = "triton" + value.__module__.removeprefix("headrace")
