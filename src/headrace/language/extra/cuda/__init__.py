"""What only NVIDIA's chips have."""

from headrace.language.extra.cuda import libdevice
from headrace.language.extra.cuda.gdc import gdc_launch_dependents, gdc_wait
from headrace.language.extra.cuda.utils import globaltimer, num_threads, num_warps, smid
