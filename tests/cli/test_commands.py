import re
import subprocess
import sys

import pytest
from devices import SM90
from mock_driver import MockDriver

from headrace import store, testing
from headrace.cli import demo, main


def headrace(*words, **options):
    return subprocess.run([sys.executable, "-m", "headrace", *words], capture_output=True, text=True, **options)


PROGRAM = """
import sys, triton, neighbour
print(__name__, triton.__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"], ["-c", PROGRAM]])
def test_run_behaves_as_python_does(tmp_path, how):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    done = headrace("run", *how, "--help", "-m", "a b", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "__main__ headrace ['--help', '-m', 'a b']\n")


def test_child_processes_get_headrace_too(tmp_path):
    (tmp_path / "parent.py").write_text("""
import multiprocessing, subprocess, sys, triton
def name():
    return triton.__name__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(name), flush=True)
    subprocess.run([sys.executable, "-c", "import triton.language as tl; print(tl.__name__)"])
""")
    assert headrace("run", tmp_path / "parent.py").stdout.split() == ["headrace", "headrace.language"]


def test_a_traceback_starts_in_the_program(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    done = headrace("run", tmp_path / "broken.py")
    assert done.returncode == 1 and "broken.py" in done.stderr.splitlines()[1]


@pytest.mark.parametrize("words", [[], ["-m"], ["--fast", "x.py"], ["no such file.py"]])
def test_run_needs_a_program(words, capsys):
    assert main(["run", *words]) == 2
    assert "headrace run" in capsys.readouterr().err


def test_clearing_the_cache_spares_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    store.write("code", "0" * 64, b"kernel")
    (tmp_path / "notes.code").write_text("mine")
    assert main(["cache"]) == 0 and re.search(r"compiled kernels +1 ", capsys.readouterr().out)
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["notes.code"]


def test_the_demo_needs_no_pytorch(monkeypatch):
    SM90.select(monkeypatch)
    program = "import sys; sys.modules['torch'] = None; from headrace.cli import main; sys.exit(main(['demo']))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Matches NumPy" in done.stdout and "tl.load(a" in done.stdout


def test_the_demo_through_the_driver(monkeypatch, capsys):
    gpu = MockDriver(monkeypatch)
    gpu.simulate = True
    monkeypatch.setattr(demo, "_GPU_SIZES", (100, 144, 80))
    monkeypatch.setattr(testing, "do_bench", lambda *args, **options: 1.0)
    assert main(["demo"]) == 0 and not gpu.faults
    assert "Ran on Mock H100" in capsys.readouterr().out


def test_the_doctor_finds_a_missing_assembler(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    monkeypatch.setenv("HEADRACE_PTXAS", "no-such-ptxas")
    assert main(["doctor"]) == 1
    assert "FAULT  ptxas  HEADRACE_PTXAS is 'no-such-ptxas'" in capsys.readouterr().out
