"""The simulator runs the code that a GPU would load."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import blank, tile, whole
from tuning import retuned

import headrace as triton
import headrace.language as tl
from headrace.runtime.kernels import code
from headrace.runtime.launch import host
from headrace.targets import TARGETS


def matmul(a, b, out, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 4096 + tile(64, 64)), acc)
    tl.store(out + tl.program_id(0) * 4096 + tile(64, 64), acc)


@pytest.fixture
def simulated(monkeypatch):
    """Launches a fresh copy of the kernel, checks its result, and gives the PTX that ran."""
    monkeypatch.setenv("HEADRACE_TARGET", "sm_90")
    texts, start = [], host.Simulator.__init__

    def spy(self, plan, names, text, *rest):
        start(self, plan, names, text, *rest)
        run = self._launch
        self._launch = lambda *args, **more: texts.append(text) or run(*args, **more)

    def launch(programs=1):
        a, b, out = whole(3, 64, 64), whole(3, 64, 64), blank(programs, 64, 64)
        triton.jit(matmul)[(programs,)](a, b, out, 3)
        np.testing.assert_array_equal(out[-1], (a.astype(np.float32) @ b).sum(0))
        return texts[-1]

    monkeypatch.setattr(host.Simulator, "__init__", spy)
    return launch


def test_a_kernel_whose_teams_spill_is_simulated_without_them(simulated, monkeypatch):
    assert "setmaxnreg" in simulated()

    assemble = code.cached_binary
    monkeypatch.setattr(
        code,
        "cached_binary",
        lambda text, *rest: replace(assemble(text, *rest), spill_bytes=999 * ("setmaxnreg" in text)),
    )
    assert "setmaxnreg" not in simulated()


def test_the_simulator_needs_no_assembler(simulated, monkeypatch):
    monkeypatch.setenv("HEADRACE_PTXAS", "no such program")

    assert "setmaxnreg" in simulated()


@pytest.mark.parametrize(("programs", "is_small"), [(4, True), (5, False)])
def test_guards_count_the_multiprocessors_of_the_chip(simulated, programs, is_small):
    with retuned("sm_90", brief_program_cycles=0):
        alone = simulated()
        TARGETS["sm_90"] = replace(TARGETS["sm_90"], multiprocessors=4)

        assert (simulated(programs) == alone) == is_small
