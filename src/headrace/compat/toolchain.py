"""`triton.knobs.nvidia`."""

from __future__ import annotations

from types import SimpleNamespace

from headrace.backends.nvidia import assembler
from headrace.knobs import _Group


class _Nvidia(_Group):
    """Programs assign Triton's paths to its tools here. Headrace finds its own."""

    libdevice_path: str | None = None

    @property
    def ptxas(self) -> SimpleNamespace:
        """The assembler's `path`, and its `version`, such as "13.0"."""
        return SimpleNamespace(path=str(assembler.find_ptxas()), version=assembler.release())

    @ptxas.setter
    def ptxas(self, path: object) -> None:
        pass


nvidia = _Nvidia()
