"""Software pipelining: schedules, rings, waits and expansion.

A *schedule* gives each op of a loop's body a stage and a cluster. After expansion, one trip runs stage `s` of iteration
`i + last - s`, and clusters fix the order within the trip. Values that cross stages travel in registers, except for
loaded tiles, which travel through *rings* in shared memory. One law sizes every ring and places every wait: a slot is
not rewritten before its last reader, asynchronous ones included, has finished.
"""

from headrace.pipeline.accumulators import move_sums_to_tensor_memory, sink_tensor_reads
from headrace.pipeline.columns import assign_columns
from headrace.pipeline.completions import wait_for_mmas
from headrace.pipeline.conditional import hoist_conditional_loads
from headrace.pipeline.counters import promote_counters
from headrace.pipeline.expand import expand_loops
from headrace.pipeline.handover import hand_over_tensor_memory, release_by_commits
from headrace.pipeline.latencies import overlap_mmas
from headrace.pipeline.maps import TensorMaps
from headrace.pipeline.multicast import multicast_loads
from headrace.pipeline.occupancy import foresee_depth, report_shallower, share_registers
from headrace.pipeline.operands import stage_dot_operands
from headrace.pipeline.overlap import overlap_dots
from headrace.pipeline.partitions import partition_around_mmas
from headrace.pipeline.producer import choose_producer, is_partitioned
from headrace.pipeline.rings import make_loads_asynchronous
from headrace.pipeline.schedule import schedule_loops
from headrace.pipeline.stores import make_stores_asynchronous
from headrace.pipeline.stream import stream_loops
from headrace.pipeline.teams import split_into_teams
from headrace.pipeline.turns import take_turns
from headrace.pipeline.waits import wait_for_dots
from headrace.pipeline.warp_stores import store_by_warps
