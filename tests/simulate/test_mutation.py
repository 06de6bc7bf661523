"""A slice of `tools/mutate.py`: breaking the synchronisation of compiled kernels is noticed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
TOOL = Path(__file__).parents[2] / "tools" / "mutate.py"


def mutate(variant, *cases):
    command = [sys.executable, TOOL, "--show", "--variants", variant, "-k", *cases]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert "caught" in done.stdout, done.stderr
    return done


def test_every_mutant_of_some_specialised_kernels_is_reported():
    """Some only in harder launches: `short_trips` has a barrier for an output that overlaps its bounds, and the ring
    that `odd_steps` stores from goes round only if a block runs several programs."""
    done = mutate("sm_90", "loops/distance_two", "loops/odd_steps", "loops/short_trips", "loops/descriptor_two_stores")

    assert re.search(r"^all +\d+ +0 +0 ", done.stdout, re.MULTILINE), done.stdout
    assert done.returncode == 0
    kinds = "bar.sync", "bar.warp.sync", "fence.proxy.async", "mbarrier.try_wait", "wgmma.fence"
    for kind in *(f"delete {name}" for name in kinds), "loosen wgmma.wait_group", "shrink ring":
        assert re.search(rf"^{kind} +[1-9]", done.stdout, re.MULTILINE), f"{kind}\n{done.stdout}"


def test_a_producer_that_ends_before_its_copies_is_reported():
    assert re.search(r"^delete cp.async.wait_all +1 ", mutate("sm_90", "loops/gather_two_levels").stdout, re.MULTILINE)


def test_a_survivor_is_explained_and_fails_a_run_that_is_short_of_the_goal():
    done = mutate("sm_80", "loops/update_in_place")

    assert re.search(r"1: It orders global accesses .*\n.*update_in_place.*delete bar.sync", done.stdout), done.stdout
    assert done.returncode == 1
