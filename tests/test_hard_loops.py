"""Loops that are easy to pipeline wrongly, launched as a user would and compared with PyTorch."""

import pytest
from as_triton import import_script
from laid_out import on_chips

import headrace

hard_loops = import_script("hard_loops", "tests/support")
CASES = [name.removeprefix("case_") for name in vars(hard_loops) if name.startswith("case_")]


@on_chips
@pytest.mark.parametrize("case", CASES)
def test_hard_loop(engine, case, request):
    """The simulator is slow, so each chip takes two of the depths."""
    request.addfinalizer(lambda: headrace.set_allocator(None))
    for stages in {"sm_90": (2, 5), "sm_80": (1, 3)}.get(engine.name, hard_loops.STAGE_COUNTS):
        getattr(hard_loops, f"case_{case}")(engine.device, stages)
