"""Importing a script that is written for Triton, without hiding the real Triton from other tests."""

import importlib
import sys
from pathlib import Path
from unittest import mock

_MODULES = ("", ".language", ".tools", ".tools.tensor_descriptor")


def import_script(name, folder):
    """The module `name` of a folder of the checkout, for which `import triton` gives Headrace."""
    aliases = {f"triton{path}": importlib.import_module(f"headrace{path}") for path in _MODULES}
    real = {alias: sys.modules[alias] for alias in aliases if alias in sys.modules}
    sys.modules.update(aliases)
    try:
        with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / folder), *sys.path]):
            return importlib.import_module(name)
    finally:
        for alias in aliases:
            del sys.modules[alias]
        sys.modules.update(real)
