"""Plans launches of the tile kernel (cuda_src/tile), on which casts and activations are built."""

from te_rtc.ops.tile.job import Amax, ScaleGrid, TileJob, Values
from te_rtc.ops.tile.launch import copy, plan_job
from te_rtc.ops.tile.matrix import Matrix

__all__ = ["Amax", "Matrix", "ScaleGrid", "TileJob", "Values", "copy", "plan_job"]
