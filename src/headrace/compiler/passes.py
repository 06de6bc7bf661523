"""The list of passes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from headrace import ir, optimize, pipeline
from headrace.analysis import Guards
from headrace.backends.amd.machine import Amd
from headrace.backends.nvidia.machine import Nvidia
from headrace.compiler.fitting import Budget
from headrace.ir import Kernel, OutOfResources, Remark, Remarks
from headrace.ir.plan import Guard, LaunchPlan
from headrace.ir.text import print_kernel
from headrace.lower import Lowering, lower_kernel
from headrace.pipeline.columns import TENSOR_MEMORY
from headrace.targets import Options, Target

_MACHINES: dict[str, type[Nvidia | Amd]] = {"cuda": Nvidia, "hip": Amd}


@dataclass(frozen=True)
class Compilation:
    plan: LaunchPlan
    texts: dict[str, str]  # the kernel at several points on its way, the assembly among them
    remarks: tuple[Remark, ...]


def compile_kernel(
    kernel: Kernel, target: Target, options: Options, refused: frozenset[Guard] = frozenset()
) -> Compilation:
    """Compile without assuming any of the guards that launches have `refused`. `kernel` is left as it is."""
    deepest = max([options.num_stages, *(loop.num_stages or 1 for loop in kernel.find(ir.For))])
    budget: Budget | None = Budget()
    while True:
        assert budget is not None
        remarks = Remarks()
        budget.explain(kernel, deepest, remarks)
        try:
            return _compile(kernel.clone(), target, options, budget, Guards(refused, options.guards), remarks)
        except OutOfResources as error:
            if error.name == TENSOR_MEMORY:
                budget = budget.tighter_in_tensor_memory()
            elif (budget := budget.tighter(kernel, deepest, options.num_ctas)) is None:
                raise


def _use_tensor_memory(kernel: Kernel, budget: Budget) -> None:
    if pipeline.move_sums_to_tensor_memory(kernel, budget.tensor_factors):
        optimize.remove_dead_code(kernel)
        pipeline.sink_tensor_reads(kernel)


def _compile(
    kernel: Kernel, target: Target, options: Options, budget: Budget, guards: Guards, remarks: Remarks
) -> Compilation:
    def stages_of(loop: ir.For) -> int:
        return min(options.num_stages if loop.num_stages is None else loop.num_stages, budget.stages)

    target = target if budget.tensor_memory else replace(target, tensor_columns=0)
    optimize.place_scaled_dots(kernel, target, options.num_warps, remarks)
    optimize.simplify(kernel)
    texts = {"tile": print_kernel(kernel)}
    blocks = optimize.spread_over_cluster(kernel, options.num_ctas if budget.cluster else 1, target, remarks)
    optimize.boxes_to_pointers(kernel, target, guards, remarks)
    optimize.carry_offsets(kernel)
    optimize.fuse_dot_sums(kernel)
    pipeline.hoist_conditional_loads(kernel, stages_of)
    optimize.simplify(kernel)
    alignment = optimize.prove_vectors(kernel, guards, remarks)
    warps = optimize.enough_warps(kernel, options.num_warps, target, remarks)
    optimize.choose_tensor_dots(kernel, target, warps, remarks)
    if target.matrix_cores:
        optimize.choose_matrix_cores(kernel, target, options, warps, remarks)
    optimize.choose_dot_units(kernel, target, warps, remarks)
    if target.bulk_copies and options.infer_boxes:
        optimize.infer_boxes(kernel, alignment, guards, remarks)
    optimize.start_longest_first(kernel, remarks)
    optimize.simplify(kernel)

    maps, persistent, paired = pipeline.TensorMaps(guards, remarks), False, False
    asked = any(loop.warp_specialize for loop in kernel.find(ir.For))
    if target.bulk_copies and budget.specialize and blocks == 1:
        pipeline.choose_producer(kernel, warps, options.specialize, stages_of, guards, remarks)
    if pipeline.is_partitioned(kernel):
        if budget == Budget() and (
            two := pipeline.room_for_two_blocks(kernel, warps, stages_of, target, guards, remarks)
        ):
            budget = Budget(*two)
        if options.overlap_dots:
            pipeline.overlap_dots(kernel, warps * target.lanes, remarks)
        persistent = options.persistent and optimize.make_persistent(kernel, guards, remarks)
        optimize.restart_accumulators(kernel)
        _use_tensor_memory(kernel, budget)
        pipeline.partition_around_mmas(kernel, warps)
        pipeline.hand_over_tensor_memory(kernel, warps, budget.tensor_rings, stages_of, remarks)
        pipeline.split_into_teams(kernel, warps, target, stages_of, maps, remarks)
        pipeline.release_by_commits(kernel)
        optimize.remove_dead_code(kernel)
        paired = persistent and options.multicast and pipeline.multicast_loads(kernel, maps, guards, remarks)
    else:
        optimize.flatten_loops(kernel, remarks)
        optimize.simplify(kernel)
        optimize.restart_accumulators(kernel)
    if target.streams:
        pipeline.stream_loops(kernel, stages_of, target, options, warps, guards, remarks)
    else:
        pipeline.schedule_loops(kernel, stages_of, guards, remarks)
    if target.cache_prefetch and options.prefetch:
        optimize.prefetch_loads(kernel, remarks)
    _use_tensor_memory(kernel, budget)
    pipeline.overlap_mmas(kernel, budget.tensor_rings and options.overlap_dots, remarks)
    texts["scheduled"] = print_kernel(kernel)
    pipeline.make_stores_asynchronous(kernel, maps, budget.staging_bytes, guards, remarks)
    if not target.streams:
        pipeline.make_loads_asynchronous(kernel, maps, remarks)
    optimize.remove_dead_code(kernel)
    pipeline.stage_dot_operands(kernel)
    pipeline.wait_for_mmas(kernel)
    pipeline.expand_loops(kernel, peel=target.streams)
    optimize.simplify(kernel)
    optimize.assign_layouts(kernel, target.lanes, warps)
    pipeline.store_by_warps(kernel, maps)
    pipeline.wait_for_dots(kernel)
    if options.overlap_dots:
        pipeline.take_turns(kernel)
    pipeline.promote_counters(kernel)
    pipeline.assign_columns(kernel, target.tensor_columns)
    maps.drop_unused(kernel)
    occupancy = pipeline.share_registers(kernel, target)
    texts["expanded"] = print_kernel(kernel)

    if occupancy:
        warps, options = occupancy.warps, replace(options, maxnreg=occupancy.registers)
    machine = _MACHINES[target.vendor](target, options)
    cx = Lowering(kernel, machine, target, warps, remarks)
    cx.exchange_bytes = budget.exchange_bytes
    lowered = lower_kernel(cx, guards, blocks)
    plan = LaunchPlan(
        machine.entry_name(kernel.name),
        tuple(param.dtype.name for param in kernel.params),
        warps * target.lanes,
        lowered.shared_bytes,
        tuple(guards.assumed),
        tuple(maps.on_host),
        maps.scratch_bytes,
        cluster=2 if paired else blocks,
        resident=occupancy.resident if occupancy and persistent else 0,
        ambitious=occupancy is not None and not asked,
    )
    texts[machine.language] = machine.print(lowered.code, plan)
    return Compilation(plan, texts, tuple(remarks.entries))
