"""Plans launches of the tile kernel (cuda_src/tile), on which casts and activations are built."""

from te_rtc.ops.tile.job import TileJob, Values
from te_rtc.ops.tile.launch import copy, plan_job

__all__ = ["TileJob", "Values", "copy", "plan_job"]
