"""PTX that is known to work on hardware, and that Headrace's compiler has no part in, gives right results here."""

import hopper_gemm
import pytest
from ptx_launch import run_in_simulator

from headrace.simulate import Checks, MissingFenceError, RaceError, load

torch = pytest.importorskip("torch")
pytest.importorskip("triton.backends.nvidia.compiler")
from triton_on_simulator import load_with_warp_barriers, triton_on_simulator, workloads_for_triton  # noqa: E402

EVERY_CHECK = {"global_races": True, "global_warp_races": True}


def run(workload, arch, config=0, loader=load_with_warp_barriers, **checks):
    torch.manual_seed(0)
    problem = workload.build("cpu", *workload.small)
    for output in problem.outputs:
        output.fill_(float("nan"))
    with triton_on_simulator(arch, Checks(**checks), loader):
        problem.run(**workload.configs[config])
    for output, reference in zip(problem.outputs, problem.reference(), strict=True):
        assert (output.float() - reference).norm() < workload.tolerance * reference.float().norm()


# Triton 3.6 puts no proxy fence between a cp.async and the wgmma that reads its data.
UNFENCED = ["gemm/pointers ragged masked", "gemm/pointers thin", "gemm/experts", "attention/pointers d64 causal"]
UNFENCED += ["attention/backward d128", "recurrent/d64 backwards"]
STREAMING = [f"streaming/{name}" for name in ("gate", "softmax", "norm", "loss", "transpose", "scatter")]


@pytest.mark.parametrize("name", UNFENCED + STREAMING)
def test_pointer_workloads_for_ampere(name):
    run(workloads_for_triton()[name], 80, **EVERY_CHECK)


@pytest.mark.parametrize("name", [*UNFENCED, "gemm/pointers fp8"])
def test_pointer_workloads_for_hopper_are_right_but_lack_a_fence(name):
    run(workloads_for_triton()[name], 90, fences=False)
    with pytest.raises(MissingFenceError, match=r"(?s)wgmma.*cp\.async.*tl\.dot.*tl\.load"):
        run(workloads_for_triton()[name], 90)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gemm/descriptors 4096^3", 0),
        ("gemm/grouped", 0),
        ("attention/descriptors d128", 1),
        ("gemm/pointers 4096^3", 3),
        ("streaming/scatter", 0),
    ],
)
def test_workloads_for_hopper_pass_every_check(name, config, seed):
    run(workloads_for_triton()[name], 90, config, seed=seed)


@pytest.mark.parametrize("seed", [None, 1])
def test_specialised_warps_are_right_but_copy_over_an_old_mbarrier_with_no_fence(seed):
    workload = workloads_for_triton()["gemm/descriptors fp8"]  # its descriptors are made on the device
    run(workload, 90, 3, seed=seed, fences=False)
    with pytest.raises(MissingFenceError, match=r"(?s)bulk copy writes.*mbarrier\.init"):
        run(workload, 90, 3, seed=seed)


def test_a_tensor_map_made_on_the_device_lacks_a_warp_barrier():
    with pytest.raises(RaceError, match=r"(?s)warp barrier.*cp_fenceproxy.*tensormap\.replace"):
        run(workloads_for_triton()["gemm/grouped"], 90, loader=load)


@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize(("layout", "swizzle"), [("kn", 128), ("nk", 64), ("kn", 32)])
@pytest.mark.parametrize("rung", [*"abcde", "chain"])
def test_generated_gemm(rung, layout, swizzle, seed):
    config = hopper_gemm.Config(rung, layout, swizzle, debug=seed is None)
    shape = (64, 64, 64) if rung == "chain" else (300, 264, 200) if config.persistent else (128, 256, 384)
    job, want = hopper_gemm.problem(config, *shape)

    assert (run_in_simulator(job, seed=seed)[2] == want).all()
