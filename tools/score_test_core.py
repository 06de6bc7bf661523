"""Run Triton 3.6.0's own test_core.py under Headrace, and print a score.

    python tools/score_test_core.py --device cpu --one-in 50        # in the simulator
    python tools/score_test_core.py --prepare build/triton-tests    # fetch now, for a machine with no network
    python tools/score_test_core.py --from build/triton-tests --triton --workers 16 --save triton.json
    python tools/score_test_core.py --from build/triton-tests --workers 16 --baseline triton.json

The score is the share of Triton's passes that Headrace passes too; a skip is no pass. With no baseline, every case that
does not skip itself counts. A case is left out only at the moment that it asks for Triton's IR or PTX text, so one
that fails on its values before then still counts as a failure.

This file is also the pytest plugin that samples the cases and records their outcomes.
"""

import argparse
import collections
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import urllib.request
import zipfile
import zlib
from pathlib import Path

import pytest

PACKAGE = "https://conda.anaconda.org/conda-forge/linux-64/triton-3.6.0-cuda129py313h246eb7c_1.conda"
SHA256 = "bd11c53ca07ab3f5e6fc3d922b0b4660178b56c91ba086509f4063b8adafffe9"
TESTS, HELPERS = "etc/conda/test-files/triton/1/python/test", "lib/python3.13/site-packages/triton/_internal_testing.py"
LEFT_OUT = "asserts on Triton's IR or PTX text"
_TORCH_NAMES = {"bool": "u1", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


def fetch(into):
    """Lay out the language tests, their conftest.py and their helper module."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        archive, _ = urllib.request.urlretrieve(PACKAGE, scratch / "triton.conda")
        with open(archive, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
                sys.exit(f"{PACKAGE} does not have the expected checksum")
        with zipfile.ZipFile(archive) as package:
            payload = package.extract(next(each for each in package.namelist() if each.startswith("pkg-")), scratch)
        subprocess.run(["tar", "--zstd", "-xf", payload, "-C", scratch, TESTS, HELPERS], check=True)
        shutil.copytree(scratch / TESTS / "unit/language", into, dirs_exist_ok=True)
        for extra in (scratch / TESTS / "conftest.py", scratch / HELPERS):
            shutil.copy(extra, into)


def stage(fetched, into, device):
    """Copy the tests, making each look at `.asm` end its case. Line numbers stay as they are."""
    shutil.copytree(fetched, into)
    for path in [*into.glob("test_*.py"), into / "_internal_testing.py"]:
        text = re.sub(r"\b\w+\.asm\b", f"__import__('pytest').skip({LEFT_OUT!r})", path.read_text())
        if device == "cpu":
            text = re.sub(r"""(device ?= ?|device (not )?in \[|device [!=]= )(["'])cuda\3""", r"\1'cpu'", text)
        path.write_text(text)
    (into / "pytest.ini").write_text("[pytest]\n")


def run(options, tests):
    """The outcome of each case, and its message."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name) / "tests"
        stage(tests, work, options.device)
        paths = [Path(__file__).parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in paths if entry),
            "SCORE_SAMPLE": f"{options.offset}/{options.one_in}",
            "SCORE_RESULTS": str(work / "results.jsonl"),
            **({"HEADRACE_INTERPRET": "1"} if options.interpreter else {}),
        }
        launcher = [] if options.triton else ["-m", "headrace", "run"]
        command = [sys.executable, *launcher, "-m", "pytest", "-p", Path(__file__).stem, "-p", "no:cacheprovider"]
        command += ["-q", "--tb=short" if options.verbose else "--tb=no", "-rN", "--continue-on-collection-errors", "--disable-warnings"]
        command += ["--device", options.device, "-k", options.k, *options.file.split(",")]
        command += ["-n", str(options.workers), "--max-worker-restart=1000"] if options.workers > 1 else []
        command += [f"--timeout={options.timeout}"] if importlib.util.find_spec("pytest_timeout") else []
        with subprocess.Popen(
            command, cwd=work, env=environment, stdout=None if options.verbose else sys.stderr
        ) as child:
            try:
                child.wait(options.stop_after)
            except subprocess.TimeoutExpired:
                child.terminate()
                print(f"\nStopped after {options.stop_after} s: only the cases that finished are counted.")
        if not (work / "results.jsonl").exists():
            sys.exit("No case ran.")
        return dict(json.loads(line) for line in (work / "results.jsonl").read_text().splitlines())


def report(results, baseline):
    if baseline is None:
        counted = [case for case, (outcome, _) in results.items() if outcome != "skipped"]
    else:
        counted = [case for case in results if baseline.get(case, ["skipped"])[0] in ("passed", "left out")]
    missed = collections.defaultdict(list)
    for case in counted:
        if results[case][0] in ("failed", "skipped"):
            missed[case.partition("[")[0]].append(case)
    for cases in sorted(missed.values(), key=len, reverse=True):
        print(f"{len(cases):5} {cases[0]}\n        {results[cases[0]][1][:200]}")
    tally = collections.Counter(results[case][0] for case in counted)
    total = len(counted) - tally["left out"]
    print(f"\n{tally['passed']} of {total} cases pass: {100 * tally['passed'] / max(total, 1):.1f}%", end="")
    print(" of those that do not skip themselves." if baseline is None else " of those that the baseline passes.")
    print(f"{tally['left out']} more passed every check before one on Triton's IR or PTX text, and are left out.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prepare", type=Path, metavar="DIR", help="only fetch the tests, into DIR")
    parser.add_argument("--from", dest="fetched", type=Path, metavar="DIR", help="use what --prepare left in DIR")
    parser.add_argument("--file", default="test_core.py", help="other files of unit/language, with commas between")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="pytest's filter on the names of cases")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of one case in N")
    parser.add_argument("--offset", type=int, default=0, metavar="I", help="which of the N samples")
    parser.add_argument("--workers", type=int, default=1, help="processes to run in; above 1 needs pytest-xdist")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is the simulator, as an H100")
    parser.add_argument("--interpreter", action="store_true", help="with --device cpu, interpret instead")
    parser.add_argument("--triton", action="store_true", help="run the installed Triton, to make a baseline")
    parser.add_argument("--timeout", type=int, default=120, metavar="S", help="seconds for one case")
    parser.add_argument("--stop-after", type=int, metavar="S", help="seconds for all cases")
    parser.add_argument("--save", type=Path, metavar="JSON", help="write each case's outcome here")
    parser.add_argument("--baseline", type=Path, metavar="JSON", help="what --triton --save wrote")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if options.prepare:
        fetch(options.prepare)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.fetched is None:
            fetch(Path(scratch))
        results = run(options, options.fetched or Path(scratch))
    if options.save:
        options.save.write_text(json.dumps(results, indent=0))
    report(results, json.loads(options.baseline.read_text()) if options.baseline else None)


def pytest_sessionstart(session):
    """Supply `triton._internal_testing`. On the CPU, have the tests choose the cases that they would for an H100."""
    import torch
    import triton

    ours = triton.__name__ == "headrace"
    if ours:  # The helpers lean on two of Triton's internals: this table, and the way that its settings are stored.
        names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)] + ["int1", "bfloat16"]
        names += [name for name in dir(triton.language) if name.startswith("float")]
        table = {name: getattr(triton.language, name).mangle() for name in names}
        importlib.import_module("triton.runtime.jit").type_canonicalisation_dict = table | _TORCH_NAMES
    on_cpu = session.config.getoption("--device") == "cpu"
    torch.set_num_threads(1)
    if on_cpu:
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.cuda.get_device_name = lambda device=None: "H100"
    spec = importlib.util.spec_from_file_location("triton._internal_testing", "_internal_testing.py")
    helpers = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(helpers)
    if on_cpu:
        helpers.get_current_target = lambda: types.SimpleNamespace(backend="cuda", arch=90, warp_size=32)
        helpers.supports_tma, helpers.requires_tma = lambda **_: True, pytest.mark.skipif(False, reason="")
    if ours:
        groups = [group for group in vars(triton.knobs).values() if hasattr(type(group), "reset")]
        helpers._fresh_knobs_impl = lambda **_: (lambda: triton.knobs, lambda: [group.reset() for group in groups])


def pytest_collection_modifyitems(items):
    """Sample by name, and run in the order of a hash, so that a run which is cut short is still a fair sample."""
    offset, period = map(int, os.environ["SCORE_SAMPLE"].split("/"))
    hashes = {item: zlib.crc32(item.nodeid.encode()) for item in items}
    items[:] = sorted((item for item in items if hashes[item] % period == offset), key=hashes.get)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """A fault on the GPU spoils its process. Ending the worker makes xdist start a sound one."""
    import torch

    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
        return
    crash = getattr(report.longrepr, "reprcrash", None)
    message = " ".join(str(crash.message if crash else report.longrepr or "").split())
    outcome = "left out" if report.skipped and LEFT_OUT in message else report.outcome
    with open(os.environ["SCORE_RESULTS"], "a") as results:
        print(json.dumps([report.nodeid, [outcome, message[:1000]]]), file=results)


if __name__ == "__main__":
    main()
