"""The Cfg of each kernel in cuda_src/attention."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType


@dataclass(frozen=True)
class SequencesConfig:
    threads: int = 256


@dataclass(frozen=True)
class ShapeConfig:
    element: DType
    dim: int
    value_dim: int
    width: int  # the two head sizes, padded
    value_width: int
    query_tile: int
    key_tile: int
    aligned: bool  # whether every row of every input is whole, aligned vectors
    run: int  # see Piece in query_sums.cuh
    long_sums: bool  # see long_sums.cuh


@dataclass(frozen=True)
class StartConfig(ShapeConfig):
    lse_gradient: bool
    sink: DType
    sink_gradient: bool


@dataclass(frozen=True)
class FinishConfig(ShapeConfig):
    splits_groups: bool  # whether it may; see group_split.cuh


@dataclass(frozen=True)
class MergeConfig(ShapeConfig):
    saves: bool


@dataclass(frozen=True)
class AttentionConfig(ShapeConfig):
    """For the kernels that compute scores. Masks and lengths come at run time."""

    bias: DType
    biased: bool
    alibi: bool
    capped: bool
    caps_bias: bool  # whether the bias is added before the cap
    sink: DType
    sinks: bool
    splits_keys: bool  # see key_split.cuh
    drops: bool
    positive_scale: bool
    saves: bool  # whether the forward pass writes what the backward pass reads
    deterministic: bool
    threads: int
    min_blocks: int
    registers: int
    stages: int
    outer_stages: int
    slices: int
    takes_turns: bool
    keeps_queries: bool
    shared_bytes: int
