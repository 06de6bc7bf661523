"""Where tests run kernels."""

import os
from dataclasses import dataclass

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = os.environ.get("HEADRACE_TEST_DEVICE") or ("cuda" if HAS_GPU else "cpu")


@dataclass(frozen=True)
class Engine:
    """One way of running a kernel. Arrays for it go on `device`."""

    name: str
    device: str = "cpu"

    def select(self, monkeypatch):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setenv("HEADRACE_INTERPRET", str(int(self.name == "interpreter")))
        if self.name.startswith(("sm_", "gfx")):
            monkeypatch.setenv("HEADRACE_TARGET", self.name)
        return self


INTERPRETER, SM90, SM80, GPU = Engine("interpreter"), Engine("sm_90"), Engine("sm_80"), Engine("gpu", "cuda")
ENGINES = [INTERPRETER, SM90, SM80] + [GPU] * HAS_GPU
