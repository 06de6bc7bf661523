"""Writes random kernels whose loops are hard to pipeline, each as a script that checks itself (see differential.py).

Every kernel has just one right answer. All its numbers are whole, and a bound on each is tracked so that none is ever
rounded, in whatever order it is summed. Programs share memory only through atomics that commute. Each access gets a
matrix of just the size that it needs, so running ahead of a loop or beyond a mask is out of bounds or reads a NaN.

A kernel is written from its results backwards: a statement asks for a tile of some shape, which is loaded, or reused,
or made of other tiles. Each kernel draws on only some of the features, so plain ones turn up as well as wild ones.
"""

import re
import textwrap

from hypothesis import strategies as st

from .accesses import Accesses
from .control import Control
from .formulas import HELPERS, Formulas
from .grids import Grids, Rows
from .observers import Observers
from .rarities import rarities_of
from .scaled import Scaled
from .sequences import Sequences
from .statements import Statements
from .streams import Streams
from .tiles import Tiles
from .weights import Weights
from .writer import F32, FEATURES

_WITH_TMEM = ("sm_10", "sm_11")
_SCRIPT = """\
import headrace as triton
import headrace.language as tl
from differential import Alias, Described, Listed, Matrix, OnChip, Sparse, compare


{helpers}@triton.jit
def kernel({parameters}):
{body}


ran = compare(
    kernel, {grid}, {engine!r}, {options},
{arguments})
"""


class _Kernel(Control, Statements, Tiles, Accesses, Observers):
    """Each part calls on all the others."""


def scripts(engine):
    """The Hypothesis strategy."""
    return st.randoms(use_true_random=False).map(lambda rng: write_script(rng, engine))


def _stream_options(kernel, stages, body):
    """A prefetch must be less than the depth of every loop."""
    least = min([stages, *(int(own) for own in re.findall(r"num_stages=(\d+)", body) if own != "1")])
    if kernel.one_in(2):  # ping-pong needs the default order
        return {"eager": True, "use_async_copy": kernel.one_in(2), "matrix_instr_nonkdim": kernel.pick(0, 16)}
    return {
        "global_prefetch": kernel.pick(0, 0, 1, 2) % least,
        "local_prefetch": kernel.pick(0, 0, 1, 2) % least,
        "use_async_copy": kernel.one_in(2),
        "matrix_instr_nonkdim": kernel.pick(0, 0, 16, 32),
        "kpack": kernel.pick(0, 0, 1, 2),
        "schedule_hint": kernel.pick("none", "interleave"),
    }


def _make_tall(kernel):
    """Attention on so many rows that it may be cut into halves, alone or among other statements."""
    kernel.m, kernel.warps = 256, kernel.pick(8, 8, 4)
    kernel.n, kernel.k = kernel.pick((32, 32), (64, 32), (32, 64))
    kernel.only_attends = not kernel.one_in(3)
    kernel.features |= {"attention"}
    kernel.features -= {"clusters", *("stores", "aliases", "atomics", "unaligned") * kernel.only_attends}


def _make_chained(kernel):
    """Dots in tf32 that feed each other, with too few warps for anything but `mma.sync`."""
    kernel.warps, kernel.m = kernel.pick((2, 32), (1, 16), (2, 64), (1, 32))
    kernel.n, kernel.k = kernel.pick(32, 16), kernel.pick(32, 16)
    kernel.operands = kernel.sums = F32
    kernel.features |= {"attention", "chains"}


def write_script(rng, engine, features=(), small=False):
    """The kernel may use the `features` given, besides some that are drawn. A `small` one is not assembled."""
    kernel = _Kernel(rng, features, small)
    kernel.ptx = not engine.startswith("gfx")
    if not kernel.ptx and kernel.one_in(4):  # AMD's policy puts a dot off only in a loop that does little else
        kernel.only_attends = True
        kernel.features -= {"stores", "aliases", "atomics", "disturbances", "branches"}
    if engine.startswith(_WITH_TMEM) and ("tall" in features or kernel.one_in(4)):
        _make_tall(kernel)
    elif kernel.ptx and not features and kernel.one_in(20):
        _make_chained(kernel)
    body = textwrap.indent("\n".join(kernel.body()), "    ")
    options = {"num_warps": kernel.warps, "num_stages": kernel.pick(3, 1, 2, 3, 4, 5, 6)}
    options |= {
        name: False
        for name in ("infer_boxes", "persistent", "specialize", "overlap_dots", "multicast")
        if kernel.one_in(5)
    }
    if kernel.one_in(2, "clusters"):
        options["num_ctas"] = kernel.pick(2, 2, 4)
    if kernel.one_in(3):
        options["seed"] = rng.randint(1, 99)
    if not small and kernel.one_in(8):
        options["assemble"] = True
    if kernel.one_in(6):
        options["pooled"] = True
    if engine.startswith("gfx"):
        options |= _stream_options(kernel, options["num_stages"], body)
    if kernel.only_attends:
        options["eager"] = True
        options.pop("specialize", None)
    return _script(kernel, body, engine, options)


def write_grid(rng, engine, small=False):
    """A grid of products or, now and then, of very long rows: see grids.py."""
    return _grid(rng.choices((Grids, Weights, Scaled, Rows), (6, 4, 2, 2))[0](rng, (), small), engine)


def _grid(kernel, engine):
    kernel.ptx = not engine.startswith("gfx")
    body = textwrap.indent("\n".join(kernel.body()), "    ")
    options = {"num_warps": kernel.warps, "num_stages": kernel.pick(3, 2, 4, 4, 5)}
    options |= {name: False for name in ("alternate", "choose_counts") if kernel.one_in(3)}
    if kernel.one_in(2):
        options["eager"] = True
        if not kernel.ptx and isinstance(kernel, Grids):
            options |= {"num_warps": 8, "num_stages": kernel.pick(2, 3)}
    if not kernel.waits and not kernel.one_in(4):
        options["multiprocessors"] = kernel.pick(2, 1, 3)
    if kernel.one_in(8):
        options["pooled"] = True
    if kernel.one_in(3):
        options["seed"] = kernel.rng.randint(1, 99)
    if kernel.ptx and type(kernel) in (Grids, Weights) and kernel.warps == 4 and not kernel.waits and kernel.one_in(3):
        options |= kernel.crowding_options()
    return _script(kernel, body, engine, options)


def write_sequences(rng, engine, small=False):
    """A grid over sequences whose places and lengths are loaded: see sequences.py."""
    return _sequences(Sequences(rng, (), small), engine)


def _sequences(kernel, engine):
    kernel.ptx = not engine.startswith("gfx")
    body = textwrap.indent("\n".join(kernel.body()), "    ")
    options = {"num_warps": kernel.warps, "num_stages": kernel.pick(3, 2, 1, 4)}
    options |= {name: False for name in ("specialize", "overlap_dots", "choose_counts") if kernel.one_in(5)}
    options |= {name: True for name in ("eager", "pooled") if kernel.one_in(2)}
    if not kernel.one_in(4):
        options["multiprocessors"] = kernel.pick(2, 1, 3)
    if kernel.one_in(3):
        options["seed"] = kernel.rng.randint(1, 99)
    return _script(kernel, body, engine, options)


def write_rarity(rng, engine, small=False):
    """A kernel for an optimisation of this chip's that the other kinds seldom reach: see rarities.py."""
    shares = rarities_of(engine)
    kernel = rng.choices(list(shares), list(shares.values()))[0](rng, (), small)
    finish = _formulas if isinstance(kernel, Formulas) else _sequences if isinstance(kernel, Sequences) else _grid
    return finish(kernel, engine)


def write_formulas(rng, engine, small=False):
    """A kernel of the other kind: see formulas.py and streams.py."""
    return _formulas(rng.choice((Formulas, Streams))(rng, (), small), engine)


def _formulas(kernel, engine):
    body = textwrap.indent("\n".join(kernel.body()), "    ")
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False, "assemble": not kernel.small and kernel.one_in(8)}
    if kernel.one_in(8):
        options["num_ctas"] = 2
    if kernel.one_in(5):
        options["widen_rows"] = False
    return _script(kernel, body, engine, options)


def _script(kernel, body, engine, options):
    options = {name: value for name, value in (options | kernel.wanted_options()).items() if value is not None}
    return _SCRIPT.format(
        helpers=HELPERS * ("compose" in body),
        parameters=", ".join(kernel.arguments),
        body=body,
        grid=kernel.grid,
        engine=engine,
        options=options,
        arguments="".join(f"    {name}={spec!r},\n" for name, spec in kernel.arguments.items()),
    )
