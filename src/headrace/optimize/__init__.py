"""Rewrites of tile IR. Each pass is a function whose arguments are all that it knows."""

from headrace.optimize.boxes import boxes_to_pointers
from headrace.optimize.clusters import enough_blocks, spread_over_cluster
from headrace.optimize.dead import remove_dead_code
from headrace.optimize.dots import choose_dot_units, enough_warps, fuse_dot_sums
from headrace.optimize.flatten import flatten_loops
from headrace.optimize.inductions import carry_offsets
from headrace.optimize.infer_boxes import infer_boxes
from headrace.optimize.layouts import assign_layouts
from headrace.optimize.masks import skip_true_masks
from headrace.optimize.matrix_cores import choose_matrix_cores
from headrace.optimize.persistence import make_persistent
from headrace.optimize.prefetch import prefetch_loads
from headrace.optimize.program_order import start_longest_first, walk_in_bands
from headrace.optimize.restarts import restart_accumulators
from headrace.optimize.simplify import simplify
from headrace.optimize.tensor_dots import choose_tensor_dots, place_scaled_dots
from headrace.optimize.vectors import prove_vectors
