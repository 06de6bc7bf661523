"""A seeded sample of generated kernels. tools/fuzz.py runs as many as there is time for."""

from random import Random

import pytest
from differential import Matrix, Mismatch, compare, run_script
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from kernel_generator import scripts, write_formulas, write_grid, write_rarity, write_script, write_sequences

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.interpret import arithmetic


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_compiled_code_agrees_with_the_interpreter(compiled, data):
    script = data.draw(scripts(compiled))
    note(script)
    run_script(script)


@pytest.mark.parametrize("seed", range(20))
def test_so_do_formulas_that_wrap_and_then_serve_as_addresses(compiled, seed):
    run_script(write_formulas(Random(seed), compiled, small=True))


@pytest.mark.parametrize("seed", range(12))
def test_so_do_grids_of_products_that_may_watch_their_launch(compiled, seed):
    run_script(write_grid(Random(seed), compiled, small=True))


@pytest.mark.parametrize("seed", range(3))
def test_so_do_sequences_whose_lengths_are_loaded(compiled, seed):
    run_script(write_sequences(Random(seed), compiled, small=True))


@pytest.mark.parametrize(
    ("chip", "topics"),
    [
        ("sm_100", {"pairs of CTAs", "copied scales", "halves in ping-pong"}),
        ("sm_120", {"block-scaled mma.sync"}),
    ],
)
def test_kernels_that_are_written_for_rare_optimisations_get_them(chip, topics):
    missing = set(topics)
    for seed in range(20):
        ran = run_script(write_rarity(Random(seed), chip, small=True))
        missing -= {remark.topic for remark in ran.remarks if remark.outcome == "done"}
        if not missing:
            break

    assert not missing


def test_a_seed_names_one_kernel():
    assert len({write_script(Random(seed % 20), "sm_90") for seed in range(40)}) == 20


@triton.jit
def double(X):
    at = X + tl.arange(0, 32)
    tl.store(at, tl.load(at) + tl.load(at))


def test_a_difference_is_noticed(monkeypatch):
    right = arithmetic.binary
    monkeypatch.setattr(arithmetic, "binary", lambda kind, dtype: right("sub" if dtype is ir.F32 else kind, dtype))
    with pytest.raises(Mismatch, match="differ in 32 elements of X"):
        compare(double, (1,), "sm_90", {}, X=Matrix("float32", 1, 32, 32, low=1))
