"""What only a real driver can show. The mock's tests cover the same code on other machines."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from devices import HAS_GPU

import headrace as triton
import headrace.language as tl
from headrace.runtime.devices.buffers import DeviceArray

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def adder():
    @triton.jit
    def add(x, amount, BLOCK: tl.constexpr = 128):
        at = x + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + amount)

    return add


def test_a_launch_is_ordered_on_the_current_stream():
    add, x = adder(), torch.zeros(128, device="cuda")
    add[(1,)](x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(5)
        add[(1,)](x, 2.0)
    torch.cuda.synchronize()
    assert x.tolist() == [7] * 128


def test_a_first_launch_and_warm_ones_can_be_captured():
    add, x, graph = adder(), torch.zeros(128, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for amount in (1.0, 10.0, 100.0):
            add[(1,)](x, amount)
    graph.replay()
    graph.replay()
    assert x.tolist() == [222] * 128


def test_threads_that_have_never_used_cuda():
    add, rows = adder(), torch.zeros(4, 128, device="cuda").unbind()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: [add[(1,)](rows[n], float(n)) for _ in range(500)], range(4)))
    assert [row[0].item() for row in rows] == [0, 500, 1000, 1500]


@pytest.mark.parametrize("option", ["launch_pdl", "launch_cooperative_grid"])
def test_launch_attributes(option):
    x = torch.zeros(128, device="cuda")
    torch.cuda.synchronize()
    adder()[(1,)](x, 3.0, **{option: True})
    assert x.tolist() == [3] * 128


def test_arrays_that_are_not_pytorchs():
    class OnlyDLPack:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    add, own, x = adder(), DeviceArray.of(np.ones(128, np.float32)), torch.ones(128, device="cuda")
    add[(1,)](own, 2.0)
    add[(1,)](OnlyDLPack(x), 2.0)
    assert own.numpy().tolist() == x.tolist() == [3] * 128


def test_autotuning_times_candidates_and_restores_what_they_wrote():
    configs = [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (1, 2, 4, 8)]
    tuned, x = triton.autotune(configs, key=[], restore_value=["x"])(adder()), torch.zeros(128, device="cuda")
    tuned[(1,)](x, 1.0)
    assert x.tolist() == [1] * 128
    assert all(0 < median < float("inf") for median, _, _ in tuned.configs_timings.values())
    assert triton.testing.do_bench_cudagraph(lambda: tuned[(1,)](x, 1.0), rep=1) > 0
