"""Install Headrace outside the checkout, from a wheel and from a git URL, and run the demo from each.

    python tests/cli/check_install.py

It fetches the dependencies into a fresh environment, so it is no part of the test suite. The git URL sees only what is
committed.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def main():
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        programs = Path(folder, "bin")
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HEADRACE"))}

        def run(program, *words):
            subprocess.run([programs / program, *words], cwd=folder, env=env, check=True)

        run("pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        (wheel,) = Path(folder).glob("headrace-*.whl")
        for number, source in enumerate([wheel, f"git+{CHECKOUT.as_uri()}"]):
            print(f"== {source}", flush=True)
            env["HEADRACE_CACHE_DIR"] = f"{folder}/cache{number}"
            run("pip", "install", "--quiet", source)
            run("headrace", "demo")
            run("headrace", "doctor")
            run("headrace", "run", "-c", "import triton.language, triton.tools.tensor_descriptor")
            run("pip", "uninstall", "--quiet", "--yes", "headrace")
    print("Both installations work")


if __name__ == "__main__":
    sys.exit(main())
