"""The profiler and the cuBLAS binding, as Triton's tutorials use them."""

import pytest
import torch
from headrace._C.libtriton import nvidia
from headrace.profiler import viewer
from mock_driver import MockDriver

import headrace as triton
import headrace.language as tl
from headrace import profiler


@triton.jit(launch_metadata=lambda grid, kernel, args: {"name": f"fill [{args['n']}]", "flops16": 1e9 * args["n"]})
def fill(x, n):
    tl.store(x, n)


def test_a_profile_adds_up_scopes_and_launches_while_it_is_active(monkeypatch, tmp_path, capsys):
    gpu = MockDriver(monkeypatch)  # on which each launch takes a millisecond
    x, session = gpu.tensor(torch.zeros(1)), profiler.start(str(tmp_path / "run"), hook="triton")
    with profiler.scope("twice", {"bytes": 8}):
        fill[(1,)](x, 5)
        fill[(1,)](x, 5)
    profiler.deactivate(session)
    fill[(1,)](x, 7)
    profiler.finalize()
    tree, metrics = viewer.parse(["time/ms", "count"], tmp_path / "run.hatchet")
    assert tree == [(["twice"], {"time/ms": 2, "count": 1}), (["twice", "fill [5]"], {"time/ms": 2, "count": 2})]
    viewer.print_tree(*viewer.parse(["tflop16/s", *metrics], tmp_path / "run.hatchet"))
    assert capsys.readouterr().out.splitlines()[-1].split() == ["5.000", "2.000", "2.000", "fill", "[5]"]
    assert not triton.knobs.runtime.launch_enter_hook and not gpu.faults


def test_a_profile_of_an_unknown_format_is_refused(tmp_path):
    (tmp_path / "later.hatchet").write_text('{"format": 2, "spans": []}')
    with pytest.raises(ValueError, match="format 1"):
        viewer.parse(["count"], tmp_path / "later.hatchet")


def test_the_cublas_binding_takes_its_second_operand_transposed(device):
    a, b = (torch.tensor(rows, device=device) for rows in ([[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]))
    product, total, cublas = torch.empty_like(a), torch.empty_like(a), nvidia.cublas.CublasLt(None)
    cublas.matmul(a, b, product)
    cublas.gemm(a, b, a, total, 2.0, 10.0)
    assert (product.tolist(), total.tolist()) == ([[11, 17]], [[32, 54]])
