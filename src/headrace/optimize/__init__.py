"""Rewrites of tile IR. Each pass is a function whose arguments are all that it knows."""

from headrace.optimize.accesses.edges import split_edges
from headrace.optimize.accesses.hints import bind_hints, drop_hints
from headrace.optimize.accesses.prefetch import prefetch_loads
from headrace.optimize.accesses.realign import realign_rows
from headrace.optimize.accesses.repeats import shrink_repeating_loads
from headrace.optimize.accesses.revisits import mark_revisits
from headrace.optimize.accesses.sectors import widen_to_sectors
from headrace.optimize.accesses.to_boxes import infer_boxes
from headrace.optimize.accesses.to_buffers import use_buffers
from headrace.optimize.accesses.to_pointers import boxes_to_pointers
from headrace.optimize.accesses.vectors import prove_vectors, report_narrow_accesses
from headrace.optimize.cleanup.dead import remove_dead_code
from headrace.optimize.cleanup.orderings import relax_accumulations
from headrace.optimize.cleanup.ranges import fold_comparisons, mark_natural_divisions
from headrace.optimize.cleanup.simplify import hoist_divisions, simplify
from headrace.optimize.counts.channels import limit_channels
from headrace.optimize.counts.producer import weigh_producer
from headrace.optimize.counts.stages import (
    deepen_pipelines,
    deepen_streams,
    make_room_for_two,
    report_shallower,
)
from headrace.optimize.counts.warps import weigh_warps
from headrace.optimize.dots.chaining import chain_dots
from headrace.optimize.dots.fusion import fuse_accumulators
from headrace.optimize.dots.matrix_cores import choose_matrix_cores
from headrace.optimize.dots.narrowing import narrow_dequantisation
from headrace.optimize.dots.parking import park_operands
from headrace.optimize.dots.restarts import restart_accumulators
from headrace.optimize.dots.rolling import ROLLED_OPERAND, roll_large_dots
from headrace.optimize.dots.scaled import place_scaled_dots
from headrace.optimize.dots.swapping import swap_operands
from headrace.optimize.dots.tensor_cores import choose_tcgen05_dots
from headrace.optimize.dots.units import choose_dot_units, choose_warps
from headrace.optimize.grid.clusters import spread_over_cluster
from headrace.optimize.grid.order import interleave_rows, keep_neighbours_on_a_die, start_longest_first, walk_in_bands
from headrace.optimize.grid.persistence import make_persistent
from headrace.optimize.grid.sharing import programs_to_a_cta
from headrace.optimize.grid.splitting import split_tiles
from headrace.optimize.layouts.assign import assign_layouts
from headrace.optimize.layouts.rows import order_rows
from headrace.optimize.loops.batches import batch_trips
from headrace.optimize.loops.flatten import flatten_loops
from headrace.optimize.loops.inductions import carry_offsets
from headrace.optimize.loops.masks import skip_true_masks
from headrace.optimize.loops.unroll import mark_unrolled_loops
