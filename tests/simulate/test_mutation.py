"""A seeded slice of `tools/mutate.py`: breaking the synchronisation of compiled kernels is noticed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
TOOL = Path(__file__).parents[2] / "tools" / "mutate.py"


def test_each_kind_of_mutant_is_reported():
    """The bar is below the whole run's, as one needless barrier in so few would move the share by several points."""
    cases = ["-k", "loops/distance_two", "loops/descriptor_two_stores", "loops/load_under_if"]
    command = [
        sys.executable,
        TOOL,
        *cases,
        "--variants",
        "sm_90-plain",
        "sm_90",
        "--share",
        "0.8",
        "--seed",
        "0",
        "--show",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)

    assert (score := re.search(r"caught (\d+) of (\d+)", done.stdout)), done.stderr
    assert int(score[1]) >= 0.75 * int(score[2]), done.stdout
    for kind in "delete bar", "delete fence", "delete mbarrier", "delete wgmma", "loosen cp.async", "shrink ring":
        assert re.search(rf"^{kind}\S* +[1-9]", done.stdout, re.MULTILINE), f"{kind}\n{done.stdout}"
