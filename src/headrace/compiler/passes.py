"""The passes over tile IR, in order. A row names its phase, its function, the forms that it needs and those it gives.

A row that names no form takes any valid IR. `forms.py` defines the forms, and `step.py` runs a row.
A Gluon kernel is *explicit*: it arrives with its pipeline written, and takes only the rows whose `kernels` say so.
"""

from __future__ import annotations

from headrace import optimize, pipeline
from headrace.compiler import conditions as c
from headrace.compiler.forms import Form
from headrace.compiler.step import Pass
from headrace.optimize import remove_dead_code, simplify
from headrace.pipeline import amd, explicit, nvidia

VECTORS, UNITS, TEAMS, SCHEDULED, TMEM, BUFFERED, EXPANDED, LAID_OUT, COUNTED, ALLOTTED = Form

PASSES = (
    Pass("simplify", pipeline.adopt_schedules, gives=SCHEDULED),
    Pass("simplify", optimize.bind_hints, kernels="all"),
    Pass("simplify", optimize.place_scaled_dots, then=simplify, kernels="all"),
    # Leave one CTA's share of the program, in the shapes that the analyses understand.
    Pass("canonicalize", optimize.mark_revisits, when=c.has_tma),
    Pass("canonicalize", optimize.spread_over_cluster),
    Pass("canonicalize", optimize.weigh_warps, when=c.may_recount, switch="choose_counts"),
    Pass("canonicalize", optimize.deepen_pipelines, when=c.may_redepth, switch="choose_counts"),
    Pass("canonicalize", optimize.narrow_dequantisation, when=c.on_nvidia, then=remove_dead_code),
    Pass("canonicalize", optimize.swap_operands, when=c.sums_in_registers, then=simplify, switch="swap_operands"),
    Pass("canonicalize", optimize.split_tiles, when=c.may_redepth, then=simplify, switch="choose_counts"),
    Pass("canonicalize", optimize.boxes_to_pointers),
    Pass("canonicalize", optimize.carry_offsets),
    Pass("canonicalize", optimize.fuse_accumulators),
    Pass("canonicalize", optimize.relax_accumulations),
    Pass("canonicalize", optimize.fold_comparisons),
    Pass("canonicalize", pipeline.hoist_conditional_loads, then=simplify),
    Pass("canonicalize", optimize.shrink_repeating_loads, then=simplify),
    # Choose the hardware for each access and each dot.
    Pass("select", optimize.prove_vectors, gives=VECTORS, kernels="all"),
    Pass("select", optimize.choose_warps),
    Pass("select", optimize.choose_tcgen05_dots, when=c.has_tma),
    Pass("select", optimize.choose_matrix_cores, when=c.on_amd),
    Pass("select", optimize.choose_dot_units, gives=UNITS),
    Pass("select", optimize.chain_dots, UNITS, when=c.on_nvidia),
    Pass("select", optimize.infer_boxes, VECTORS | UNITS, when=c.may_infer_tma, switch="infer_boxes"),
    Pass("select", optimize.drop_hints, VECTORS, kernels="all"),
    Pass("select", optimize.skip_true_masks, switch="overlap_dots"),
    Pass("select", optimize.start_longest_first, switch="persistent"),
    Pass("select", simplify),
    Pass("select", optimize.mark_natural_divisions),
    # Say which warps do what. A kernel that stays whole has its loops flattened instead.
    Pass("partition", optimize.weigh_producer, UNITS, when=c.may_redepth, switch="choose_counts"),
    Pass("partition", nvidia.choose_producer, VECTORS | UNITS, when=c.may_specialize),
    Pass("partition", nvidia.decline_producer, when=c.cannot_specialize),
    Pass("partition", optimize.deepen_streams, when=c.may_redepth, switch="choose_counts"),
    Pass("partition", optimize.make_room_for_two, UNITS, when=c.may_redepth, switch="choose_counts"),
    Pass("partition", optimize.flatten_loops, when=c.whole, then=simplify),
    Pass("partition", nvidia.overlap_dots, UNITS, SCHEDULED, when=c.has_wgmma, switch="overlap_dots"),
    Pass("partition", optimize.walk_in_bands, UNITS, when=c.partitioned, switch="persistent"),
    Pass("partition", optimize.keep_neighbours_on_a_die, when=c.has_dies, switch="persistent"),
    Pass("partition", optimize.make_persistent, UNITS, when=c.partitioned, switch="persistent"),
    Pass("partition", optimize.interleave_rows, when=c.one_program_each, switch="persistent"),
    Pass("partition", nvidia.choose_ping_pong, UNITS, when=c.persistent, switch="alternate"),
    Pass("partition", optimize.restart_accumulators, UNITS, when=c.uses_tmem),
    Pass("partition", nvidia.move_accumulators_to_tmem, UNITS, TMEM, when=c.tmem_teams, then=remove_dead_code),
    Pass("partition", nvidia.sink_tmem_reads, TMEM, when=c.tmem_teams),
    Pass("partition", nvidia.cut_into_halves, TMEM, when=c.tmem_teams, switch="alternate"),
    Pass("partition", nvidia.pair_ctas, TMEM, when=c.may_pair, switch="multicast"),
    Pass("partition", optimize.limit_channels, UNITS, when=c.partitioned),
    Pass("partition", nvidia.copy_scales, TMEM, when=c.tmem_teams, then=remove_dead_code),
    Pass("partition", nvidia.partition_around_mmas, TMEM, when=c.tmem_teams),
    Pass("partition", nvidia.tag_loops, TMEM, when=c.partitioned),
    # Give each partition warps and code of its own.
    Pass("split", nvidia.plan_tmem, TMEM, when=c.tmem_teams),
    Pass("split", nvidia.split_into_teams, TMEM | SCHEDULED, TEAMS, when=c.partitioned, then=remove_dead_code),
    Pass("split", nvidia.release_by_commits, TEAMS, when=c.uses_tmem),
    Pass("split", nvidia.signal_leader, TEAMS, when=c.has_pairs),
    Pass("split", nvidia.multicast_loads, TEAMS, when=c.may_multicast, switch="multicast"),
    Pass("split", nvidia.ping_pong_consumers, TEAMS, when=c.ping_pong, then=remove_dead_code),
    Pass("split", explicit.synchronize_ctas, when=c.several_ctas, kernels="explicit"),
    Pass("split", explicit.forks_to_teams, gives=TEAMS, when=c.has_forks, kernels="explicit"),
    # Give each op of a loop its stage, by the chip's policies.
    Pass("schedule", optimize.hoist_divisions, TEAMS, when=c.without_teams),
    Pass("schedule", nvidia.widen_scalar_loads, VECTORS | TEAMS, when=c.copies_for_itself),
    Pass("schedule", nvidia.prefetch_in_loops, VECTORS | TEAMS, SCHEDULED, when=c.on_nvidia),
    Pass("schedule", amd.stream_loops, VECTORS | UNITS, SCHEDULED, when=c.on_amd, then=remove_dead_code),
    Pass("schedule", nvidia.move_accumulators_to_tmem, UNITS, TMEM, when=c.tmem_whole, then=remove_dead_code),
    Pass("schedule", nvidia.sink_tmem_reads, TMEM, when=c.tmem_whole),
    Pass("schedule", nvidia.overlap_mmas, TMEM, SCHEDULED, when=c.tmem_whole),
    # Make the most of the accesses that no schedule runs ahead.
    Pass("widen", optimize.mark_unrolled_loops, SCHEDULED),
    Pass("widen", optimize.batch_trips, SCHEDULED, when=c.on_nvidia, then=simplify),
    Pass("widen", optimize.prefetch_loads, VECTORS, when=c.has_prefetch, switch="prefetch"),
    Pass("widen", optimize.split_edges, VECTORS, when=c.one_cta, switch="widen_rows"),
    Pass("widen", optimize.realign_rows, VECTORS, when=c.one_cta, switch="widen_rows"),
    Pass("widen", optimize.report_narrow_accesses, VECTORS, kernels="all"),
    Pass("widen", optimize.use_buffers, VECTORS, when=c.on_amd, then=remove_dead_code),
    # Pass tiles through shared memory: those being stored, those being loaded, and the operands of dots.
    Pass("rings", nvidia.make_stores_asynchronous, TEAMS, when=c.has_tma),
    Pass("rings", nvidia.make_loads_asynchronous, TEAMS | SCHEDULED, when=c.can_copy, then=remove_dead_code),
    Pass("rings", nvidia.skip_edge_rows, TEAMS, when=c.has_wgmma),
    Pass("rings", optimize.park_operands, UNITS, when=c.without_teams),
    Pass("rings", nvidia.stage_dot_operands, UNITS | TMEM, BUFFERED, when=c.has_tma),
    Pass("rings", nvidia.wait_for_mmas, BUFFERED, when=c.uses_tmem),
    Pass("rings", explicit.supply_tensor_maps, TEAMS, BUFFERED, then=remove_dead_code, kernels="explicit"),
    Pass("expand", pipeline.expand_loops, BUFFERED, EXPANDED, then=simplify),
    Pass("layouts", optimize.roll_large_dots, UNITS | EXPANDED),
    Pass("layouts", optimize.widen_to_sectors, EXPANDED, when=c.has_wide_accesses),
    Pass("layouts", optimize.order_rows, UNITS | EXPANDED, when=c.sums_in_registers, switch="swap_operands"),
    Pass("layouts", optimize.assign_layouts, UNITS | BUFFERED | EXPANDED, LAID_OUT, kernels="all"),
    Pass("layouts", explicit.share_among_ctas, LAID_OUT, LAID_OUT, when=c.several_ctas, kernels="explicit"),
    Pass("layouts", explicit.fit_copies, VECTORS | LAID_OUT, kernels="explicit"),
    Pass("layouts", nvidia.store_by_warps, LAID_OUT, when=c.has_tma),
    # From here on, no op may move.
    Pass("synchronize", nvidia.wait_for_wgmma, LAID_OUT, when=c.has_wgmma),
    Pass("synchronize", nvidia.ping_pong_warpgroups, LAID_OUT, when=c.has_teams, switch="overlap_dots"),
    Pass("synchronize", amd.ping_pong_waves, LAID_OUT, when=c.on_amd, switch="overlap_dots"),
    Pass("synchronize", explicit.name_awaited_buffers, BUFFERED, kernels="explicit"),
    Pass("synchronize", nvidia.steal_programs, TEAMS | EXPANDED, when=c.stealing),
    Pass("synchronize", pipeline.promote_counters, EXPANDED, COUNTED, kernels="all"),
    Pass("allot", nvidia.assign_columns, COUNTED, when=c.allocates_tmem, kernels="all"),
    Pass("allot", nvidia.share_registers, COUNTED, ALLOTTED, when=c.has_teams),
)

LOWERABLE = UNITS | TEAMS | TMEM | BUFFERED | EXPANDED | LAID_OUT | COUNTED | ALLOTTED
PHASES = tuple(dict.fromkeys(step.phase for step in PASSES))
