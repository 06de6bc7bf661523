import random

import torch

from headrace import ir
from headrace.ir.intervals import bounds
from headrace.runtime.launch.plans import Memo


class Bounds(Memo):
    def work_out(self, lows, highs):
        return lows[0], highs[0]


def expression(rng, depth):
    if depth == 0:
        return rng.choice([("param", 0), ("param", 1), ("grid", 2), ("program", 2), ("constant", rng.randint(-3, 3))])
    dtype = rng.choice([ir.I8, ir.I32, ir.U32, ir.I64, ir.U64]).name
    kind = rng.choice(["add", "sub", "mul", "div", "rem", "min", "max", "cast", "either", "index"])
    return kind, dtype, *(expression(rng, rng.randrange(depth)) for _ in range({"cast": 1, "index": 3}.get(kind, 2)))


def test_compiled_expressions_agree_with_the_compilers_own_evaluation():
    rng = random.Random(0)
    for _ in range(2000):
        tree, known = (
            expression(rng, 4),
            {"param": [rng.randint(-(2**31), 2**31), rng.randint(-9, 9)], "grid": [1, 1, 7]},
        )
        memo = Bounds([tree])
        found = memo[tuple(known[kind][index] for kind, index in memo.inputs)]
        assert found == bounds(tree, known["param"], known["grid"]), tree


def test_a_tensor_in_a_grid_is_read_anew_at_each_launch():
    memo, size = Bounds([("grid", 0)]), torch.tensor(3)
    assert memo[size,] == (3, 3)
    size += 1
    assert memo[size,] == (4, 4)
