"""What only NVIDIA's chips need: policies, rings in shared memory, teams of warps, and TMEM."""

from headrace.pipeline.nvidia.buffers.edge_rows import skip_edge_rows
from headrace.pipeline.nvidia.buffers.loads import make_loads_asynchronous
from headrace.pipeline.nvidia.buffers.operands import stage_dot_operands
from headrace.pipeline.nvidia.buffers.scalars import widen_scalar_loads
from headrace.pipeline.nvidia.buffers.stores import STAGING, make_stores_asynchronous
from headrace.pipeline.nvidia.buffers.warp_stores import store_by_warps
from headrace.pipeline.nvidia.ping_pong import ping_pong_warpgroups
from headrace.pipeline.nvidia.policies.overlap import overlap_dots
from headrace.pipeline.nvidia.policies.prefetch import prefetch_in_loops
from headrace.pipeline.nvidia.teams.multicast import multicast_loads
from headrace.pipeline.nvidia.teams.occupancy import share_registers
from headrace.pipeline.nvidia.teams.partitions import is_partitioned, tag_loops
from headrace.pipeline.nvidia.teams.ping_pong import choose_ping_pong, ping_pong_consumers
from headrace.pipeline.nvidia.teams.producer import choose_producer, decline_producer
from headrace.pipeline.nvidia.teams.split import split_into_teams
from headrace.pipeline.nvidia.teams.stealing import steal_programs
from headrace.pipeline.nvidia.tmem.accumulators import move_accumulators_to_tmem
from headrace.pipeline.nvidia.tmem.columns import TENSOR_MEMORY, assign_columns, columns_needed
from headrace.pipeline.nvidia.tmem.halves import cut_into_halves
from headrace.pipeline.nvidia.tmem.ownership import release_by_commits
from headrace.pipeline.nvidia.tmem.pairs import pair_ctas, signal_leader
from headrace.pipeline.nvidia.tmem.partitioning import partition_around_mmas
from headrace.pipeline.nvidia.tmem.planning import plan_tmem
from headrace.pipeline.nvidia.tmem.reads import sink_tmem_reads
from headrace.pipeline.nvidia.tmem.rings import overlap_mmas
from headrace.pipeline.nvidia.tmem.scales import copy_scales
from headrace.pipeline.nvidia.tmem.waits import wait_for_mmas
from headrace.pipeline.nvidia.wgmma.waits import wait_for_wgmma
