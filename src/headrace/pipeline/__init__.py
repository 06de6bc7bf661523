"""Software pipelining: schedules, rings, waits and expansion.

A *schedule* gives each op of a loop's body a stage and a cluster. After expansion, one trip runs stage `s` of iteration
`i + last - s`, and clusters fix the order within the trip. Values that cross stages travel in registers, except for
loaded tiles, which travel through *rings* in shared memory. One law sizes every ring and places every wait: a slot is
not rewritten before its last reader, asynchronous ones included, has finished.
"""

from headrace.pipeline.counters import promote_counters
from headrace.pipeline.expand import expand_loops
from headrace.pipeline.rings.loads import make_loads_asynchronous
from headrace.pipeline.rings.maps import TensorMaps
from headrace.pipeline.rings.operands import stage_dot_operands
from headrace.pipeline.rings.stores import make_stores_asynchronous
from headrace.pipeline.rings.waits import wait_for_dots
from headrace.pipeline.rings.warp_stores import store_by_warps
from headrace.pipeline.schedules.conditional import hoist_conditional_loads
from headrace.pipeline.schedules.levels import schedule_loops
from headrace.pipeline.schedules.overlap import overlap_dots
from headrace.pipeline.schedules.stream import stream_loops
from headrace.pipeline.schedules.turns import take_turns
from headrace.pipeline.teams.alternation import STAGING_BYTES, alternate_consumers, choose_alternation
from headrace.pipeline.teams.multicast import multicast_loads
from headrace.pipeline.teams.occupancy import foresee_depth, report_shallower, share_registers
from headrace.pipeline.teams.partitions import is_partitioned, tag_loops
from headrace.pipeline.teams.producer import choose_producer
from headrace.pipeline.teams.split import split_into_teams
from headrace.pipeline.tensor_memory.accumulators import move_sums_to_tensor_memory
from headrace.pipeline.tensor_memory.columns import assign_columns
from headrace.pipeline.tensor_memory.completions import wait_for_mmas
from headrace.pipeline.tensor_memory.handover import hand_over_tensor_memory
from headrace.pipeline.tensor_memory.latencies import overlap_mmas
from headrace.pipeline.tensor_memory.lending import release_by_commits
from headrace.pipeline.tensor_memory.reads import sink_tensor_reads
from headrace.pipeline.tensor_memory.seeding import partition_around_mmas
