"""What reaches the driver, for each kind of argument and each part of a launch plan."""

import struct
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from headrace.tools.tensor_descriptor import TensorDescriptor
from mock_driver import put

import headrace as triton
import headrace.language as tl
from headrace import knobs
from headrace.ir.plan import PROGRAMS, Addressable, Disjoint, TensorMap, Within
from headrace.runtime import devices
from headrace.runtime.devices import streams
from headrace.runtime.devices.buffers import DeviceArray
from headrace.runtime.errors import DriverError, LaunchError
from headrace.runtime.kernels import code

pytestmark = pytest.mark.usefixtures("planner")


@pytest.fixture
def kernel():
    @triton.jit
    def takes(a, b=None, c=None, d=None, C: tl.constexpr = 0):
        pass

    return takes


@pytest.fixture
def x(gpu):
    return gpu.tensor(torch.zeros(64, 64))


@pytest.mark.parametrize("ctas", [8, 16])
def test_the_driver_is_asked_to_allow_a_cluster_of_over_eight(gpu, kernel, x, planner, ctas):
    planner.fields = {"cluster": ctas}
    kernel[(3,)](x)
    assert gpu.launches.pop().grid == (3 * ctas, 1, 1)
    assert ("large clusters" in gpu.functions[-1]) == (ctas == 16)


def test_configuration_and_parameters_arrive(gpu, kernel, x, monkeypatch):
    monkeypatch.setattr(streams, "_default_stream", lambda index: 0x7F0000001234)
    for _ in range(2):
        kernel[5, 6](x, True, -(1 << 40), 2.5, num_warps=8)
        launch = gpu.launches.pop()
        assert (launch.grid, launch.threads, launch.stream) == ((5, 6, 1), (256, 1, 1), 0x7F0000001234)
        assert launch.unpacked("Q?qf") == [x.data_ptr(), True, -(1 << 40), 2.5]


def test_a_warm_launch_makes_one_call_to_the_driver(gpu, kernel, x):
    kernel[(1,)](x, 3, (x, 1))
    gpu.calls.clear()
    kernel[(2,)](x, 5, (x, 1))
    assert gpu.calls == ["cuLaunchKernelEx"]


def test_warm_launches_tell_apart_all_that_cold_ones_do(gpu, kernel, x):
    Pair = namedtuple("Pair", "first second")
    numbers = [0, 1, 2, 16, -16, 2**31 - 1, 2**31, 2**31 + 1, -(2**31), -(2**31) - 1, 2**63, True, 1.0, np.int64(1)]
    numbers += [-1, 3, 2**30 - 1, 2**30, 2**30 + 1, 2**63 - 16, -(2**63)]
    arrays = [x, gpu.tensor(x[0, 1:]), gpu.tensor(x.half()), triton.reinterpret(x, tl.int32)]
    boxes = [TensorDescriptor.from_tensor(x, *rest) for rest in ([[8, 8]], [[8, 16]], [[8, 8], "nan"])]
    others = [None, (1, 2), (2, 1), Pair(2, 1), ((2,), 1), tl.constexpr(1), tl.constexpr(True)]
    constants = [0, 1, True, 1.0, 0.0, -0.0, "1", (1,), (1.0,), tl.float16, tl.bfloat16, None]
    calls = [{"b": value} for value in numbers + arrays + boxes + others] + [{"C": value} for value in constants]
    for call in calls * 2:
        assert kernel[(1,)](x, **call) is kernel._specialize(x, **call)[0], call


def test_annotated_scalars_are_packed_as_their_type(gpu, x):
    @triton.jit
    def typed(x, a: tl.int8, b: tl.bfloat16, c: tl.float16, d: tl.float64, e: tl.int64, f):
        pass

    typed[(1,)](x, -3, 1.5, 1e9, 0.1, 1, 1e300)
    assert gpu.launches[-1].unpacked("QbHedqf")[1:] == [-3, 0x3FC0, float("inf"), 0.1, 1, float("inf")]
    typed[(1,)](x, 3, 1.5, 1e9, 0.1, 1, 1e300)  # so that the next is warm
    with pytest.raises(LaunchError, match="typed: an argument does not fit"):
        typed[(1,)](x, 301, 1.5, 1.0, 0.1, 1, 1.0)
    assert len(gpu.launches) == 2


@pytest.mark.parametrize("grid", [(), (1, 1, 1, 1), 4, (1.5,), (-1,), (1, 65536), (2**32,), None])
def test_a_bad_grid_is_named(gpu, kernel, x, grid):
    with pytest.raises(LaunchError, match=r"takes: .*grid"):
        kernel[grid](x)
    assert not gpu.launches


def test_an_empty_grid_never_reaches_the_driver(gpu, kernel, x):
    kernel[4, 0](x)
    assert "cuLaunchKernelEx" not in gpu.calls


def test_clusters_attributes_and_shared_memory(gpu, kernel, x, planner):
    planner.fields = {"cluster": 2, "shared_bytes": 200_000}
    kernel[3, 2](x, launch_pdl=True)
    kernel[3, 2](x, launch_cooperative_grid=True)
    dependent, cooperative = gpu.launches
    assert (dependent.grid, dependent.shared) == ((6, 2, 1), 200_000)
    assert dependent.attributes == {"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 1}
    assert cooperative.attributes == {"CU_LAUNCH_ATTRIBUTE_COOPERATIVE": 1}


@pytest.mark.parametrize("dependent", [False, True])
def test_each_launch_decides_whether_its_ctas_come_in_pairs(gpu, kernel, x, planner, dependent):
    planner.fields = {"resident": 1, "paired_if": Within(("grid", 0), 8, 8)}
    for programs in 8, 6, 8:
        kernel[(programs,)](x, launch_pdl=dependent)

    sizes = [launch.attributes.get("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION") for launch in gpu.launches]
    assert sizes == [2, None, 2] and len(gpu.functions) == 1
    assert {"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION" in each.attributes for each in gpu.launches} == {
        dependent
    }


def test_overlap_is_judged_by_storage_and_compiles_one_variant(gpu, kernel, x, planner):
    planner.fields = {"guards": (Disjoint(0, 1), Disjoint(0, 2))}
    y, z, top, bottom = map(gpu.tensor, (x.clone(), x.clone(), x[:32], x[32:]))
    assert kernel[(1,)](x, 1, y, z).refused == set()
    for _ in range(2):
        assert kernel[(1,)](top, 1, y, bottom).refused == {Disjoint(0, 2)}
    assert kernel[(1,)](x, 1, x, x).refused == {Disjoint(0, 1), Disjoint(0, 2)}
    assert [launch.shared for launch in gpu.launches] == [0, 1, 1, 2]  # the planner's mark of each variant
    assert gpu.launches[1].unpacked("QQQ") == [top.data_ptr(), y.data_ptr(), bottom.data_ptr()]
    assert len(planner.compiled) == 3


def test_range_guards_follow_the_grid_and_the_arguments(gpu, kernel, x, planner):
    small = Within(("mul", "i64", ("program", 1), ("param", 1)), 0, 100)
    planner.fields = {"guards": (small, Addressable())}
    launches = [((1, 11), 10), ((1, 12), 10), ((1, 11), 11), ((1, 11), 10)]
    assert [kernel[grid](x, n).refused for grid, n in launches] == [set(), {small}, {small}, set()]


MATRIX = TensorMap(
    "a", "fp32", ("param", 0), (("param", 1), ("param", 2)), (("param", 3), ("constant", 1)), (8, 32), 128
)


def test_tensor_maps_go_innermost_first_and_are_encoded_once(gpu, kernel, x, planner):
    planner.fields = {"tensor_maps": (MATRIX,)}
    for rows in (64, 64, 30):
        kernel[(1,)](TensorDescriptor(x, [rows, 48], [64, 1], [8, 32]))
    assert gpu.encoded == [(7, x.data_ptr(), [48, rows], [256], [32, 8], 3, 0) for rows in (64, 30)]
    first, second, third = (launch.params[4] for launch in gpu.launches)
    assert len(first) == 128 and first == second != third


def test_a_map_that_cannot_be_encoded_fails_its_guard(gpu, kernel, x, planner):
    planner.fields = {"tensor_maps": (MATRIX,), "guards": (Addressable(),)}
    assert kernel[(1,)](x, 16, 16, 64).refused == set()
    assert kernel[(1,)](x, 0, 16, 64).refused == {Addressable()}
    assert kernel[(1,)](x, 16, 16, -64).refused == {Addressable()}


def test_a_misaligned_map_is_the_users_error(gpu, kernel, x, planner):
    planner.fields = {"tensor_maps": (MATRIX,), "guards": (Addressable(),)}
    with pytest.raises(LaunchError, match="descriptor of a: strides must be 16-byte aligned"):
        kernel[(1,)](x, 16, 16, 63)
    with pytest.raises(LaunchError, match="descriptor of a: base must be 16-byte aligned"):
        kernel[(1,)](gpu.tensor(x[0, 1:]), 16, 16, 64)
    assert not gpu.launches


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"strides": [63, 1]}, "strides must be 16-byte aligned"),
        ({"strides": [64, 2]}, "last dimension must be contiguous"),
        ({"shape": [0, 64]}, "shape must be positive"),
        ({"shape": [64]}, "rank mismatch"),
        ({"block_shape": [8, 24]}, "power of 2"),
        ({"block_shape": [8, 2]}, "at least 16 bytes"),
        ({"block_shape": [2048, 1024]}, "at most 1048576 elements"),
        ({"padding": "ones"}, "padding must be"),
    ],
)
def test_a_bad_descriptor_is_refused_even_after_a_good_one(gpu, kernel, x, change, rule):
    descriptor = TensorDescriptor.from_tensor(x, [8, 32])
    kernel[(1,)](descriptor)
    vars(descriptor).update(change)
    with pytest.raises(LaunchError, match=f"argument a: .*{rule}"):
        kernel[(1,)](descriptor)


def test_a_misaligned_map_that_the_user_never_asked_for_only_fails_its_guard(gpu, kernel, x, planner):
    aligned = Within(("rem", "u64", MATRIX.base, ("constant", 16)), 0, 0)
    planner.fields = {"tensor_maps": (replace(MATRIX, inferred=True),), "guards": (Addressable(), aligned)}
    assert kernel[(1,)](gpu.tensor(x[0, 1:]), 16, 16, 64).refused == {aligned}


def test_a_persistent_kernel_gets_few_blocks_and_the_whole_grid(gpu, kernel, x, planner):
    planner.fields = {"resident": 2}
    for grid in [(5, 3), (100, 2, 7)]:
        kernel[grid](x)
    seen = [(launch.grid, launch.unpacked("Qiii")[1:]) for launch in gpu.launches]
    assert seen == [((15, 1, 1), [5, 3, 1]), ((2 * 132, 1, 1), [100, 2, 7])]
    with pytest.raises(LaunchError, match="grid"):
        kernel[-2, -2](x)


@pytest.mark.parametrize(
    ("spills", "given_up"),
    [([64], None), ([65, 0], "overlap_dots"), ([99, 70, 8], "specialize"), ([99, 70, 80], "overlap_dots")],
)
def test_an_ambitious_kernel_that_spills_gives_way_to_a_plainer_one(
    gpu, kernel, x, planner, monkeypatch, spills, given_up
):
    planner.fields, assemble, reports = {"speculative": True}, code.cached_binary, iter(spills)
    monkeypatch.setattr(code, "cached_binary", lambda *job: replace(assemble(*job), spill_bytes=next(reports)))
    ran = kernel[(1,)](x)
    off = [name for name in ("overlap_dots", "specialize") if not getattr(ran.options, name)]
    assert off == [given_up] * bool(given_up)
    assert len(ran.remarks) == bool(given_up) and len(gpu.functions) == 1
    assert kernel[(1,)](x) is ran is kernel.warmup(x, grid=(1,))


def test_rounds_of_ctas_are_the_first_thing_that_a_spill_costs(gpu, kernel, x, planner, monkeypatch):
    planner.fields, assemble, reports = {"speculative": True, "longest_round": 8}, code.cached_binary, iter([99, 0])
    monkeypatch.setattr(code, "cached_binary", lambda *job: replace(assemble(*job), spill_bytes=next(reports)))
    options = kernel[(1,)](x).options
    assert (options.persistent, options.overlap_dots, options.specialize) == (False, True, True)


def test_a_grid_gets_the_variant_that_refuses_just_what_it_is_too_small_for(gpu, kernel, x, planner):
    some, many = Within(PROGRAMS, 200, 1 << 62), Within(PROGRAMS, 400, 1 << 62)
    planner.fields = {"guards": (many, some)}
    for grid, refused in [((199,), {some, many}), ((2, 100), {many}), ((399,), {many}), ((2, 2, 100), set())] * 2:
        assert kernel[grid](x).refused == refused
    assert len(planner.compiled) == 3


def test_scratch_comes_from_the_allocator(gpu, kernel, x, planner):
    planner.fields = {"scratch_bytes": 256, "cluster": 2}
    with pytest.raises(LaunchError, match="no allocator is set"):
        kernel[3, 2](x)
    pool, asked = torch.empty(4096, dtype=torch.int8), []
    aligned = gpu.tensor(pool[-pool.data_ptr() % 128 :])
    triton.set_allocator(lambda *request: asked.append(request) or aligned)
    kernel[3, 2](x)
    assert asked == [(3 * 2 * 2 * 256, 128, 0)]
    assert gpu.launches[0].unpacked("QQ")[1] == aligned.data_ptr()
    with pytest.raises(LaunchError, match="the allocator gave takes"):
        kernel[30, 2](x)
    triton.set_allocator(lambda *_: SimpleNamespace(data_ptr=aligned.data_ptr))
    kernel[3, 2](x)
    assert gpu.launches[1].unpacked("QQ")[1] == aligned.data_ptr()


def test_threads_without_a_context_each_launch_their_own_arguments(gpu, kernel, x):
    kernel[(1,)](x, 3)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: kernel[(n,)](x, n), range(3, 800, 2)))
    finally:
        sys.setswitchinterval(interval)
    seen = sorted((launch.grid[0], struct.unpack("i", launch.params[1])[0]) for launch in gpu.launches[1:])
    assert seen == [(n, n) for n in range(3, 800, 2)]


@pytest.mark.parametrize("gpu", [2], indirect=True)
def test_a_kernel_runs_where_its_arrays_are_and_leaves_the_device_as_it_was(gpu, kernel, x):
    far = gpu.tensor(torch.zeros(4), gpu=1)
    for arrays in [(x,), (far,), (far,), (x,), (far, x)]:
        kernel[(1,)](*arrays)
        assert devices.driver().current_index() == 0
    assert [launch.device for launch in gpu.launches] == [0, 1, 1, 0, 0]


def test_a_host_array_among_device_arrays_is_named(gpu, kernel, x):
    kernel[(1,)](x, x)
    with pytest.raises(LaunchError, match="argument b is on the host, but a is on a GPU"):
        kernel[(1,)](x, torch.zeros(4))


def test_the_cuda_array_interface(gpu, kernel):
    array = DeviceArray.of(np.arange(6, dtype=np.float16))
    assert kernel[(1,)](array).src.signature["a"] == "*fp16"
    assert gpu.launches[0].unpacked("Q") == [array.address]
    assert array.numpy().tolist() == [0, 1, 2, 3, 4, 5]


def test_hooks_set_after_a_warm_launch_are_called(gpu, x):
    @triton.jit(launch_metadata=lambda grid, metadata, args: {"n": args["n"], "warps": metadata.num_warps})
    def hooked(x, n):
        pass

    told = []
    hooked[(1,)](x, 3)
    with knobs.runtime.scope():
        knobs.runtime.launch_enter_hook = lambda details: told.append(details.get())
        hooked[(1,)](x, 5)
        hooked[(1,)](x, 7)
    hooked[(1,)](x, 9)
    assert [(details["name"], details["n"], details["warps"]) for details in told] == [("hooked", n, 4) for n in (5, 7)]


def test_a_compiled_kernel_is_launched_only_as_it_was_compiled(gpu, kernel, x):
    compiled = kernel.warmup(torch.float32, 32, 1, grid=(1,))
    assert not gpu.launches
    compiled[2, 3](x, 48, 1, stream=77)
    compiled.run(4, 1, 1, 78, compiled.function, compiled.packed_metadata, None, None, None, x, 64, 1, None, 0)
    seen = [(launch.grid, launch.stream, launch.unpacked("Qi")[1]) for launch in gpu.launches]
    assert seen == [((2, 3, 1), 77, 48), ((4, 1, 1), 78, 64)]
    for arguments, name in [((x, 33, 1), "b"), ((x, 32, 2), "c"), ((gpu.tensor(x[0, 1:]), 32, 1), "a")]:
        with pytest.raises(LaunchError, match=f"argument {name} is"):
            compiled[(1,)](*arguments)


def test_a_cuda_12_driver_is_told_what_is_needed(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuModuleLoadData", lambda out, image: 200)
    monkeypatch.setattr(gpu, "cuDriverGetVersion", lambda out: put(c_int, out, 12080))
    with pytest.raises(DriverError, match=r"CUDA 12\.8.*release 580"):
        triton.jit(nothing)[(1,)](gpu.tensor(torch.zeros(1)))


def test_warming_up_takes_stand_ins_for_arrays_on_the_gpu(gpu):
    kernel, x = triton.jit(nothing), gpu.tensor(torch.zeros(8))
    for address, real in (0, x), (1, gpu.tensor(torch.zeros(8)[1:])):
        warmed = kernel.warmup(SimpleNamespace(data_ptr=partial(int, address), dtype=torch.float32), grid=(1,))
        assert warmed._build._binary and kernel[(1,)](real) is warmed


def nothing(x):
    pass
