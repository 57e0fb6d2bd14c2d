"""The launches of attention's two passes."""

from dataclasses import fields, replace
from typing import Any

from te_rtc.core.dtypes import float32, int32
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Argument, Launch, Plan, Zero, f32, i32, i64
from te_rtc.core.spec import Buffer, ceil_div, pointer_to
from te_rtc.ops.attention import tuning
from te_rtc.ops.attention.arguments import (
    heads_argument,
    lse_argument,
    map_argument,
    parts_argument,
    scores_argument,
    sinks_argument,
    strides,
)
from te_rtc.ops.attention.config import (
    AttentionConfig,
    FinishConfig,
    MergeConfig,
    ShapeConfig,
    StartConfig,
)
from te_rtc.ops.attention.key_split import KeySplit
from te_rtc.ops.attention.paths import backward_path, forward_path, is_aligned
from te_rtc.ops.attention.problem import Gradients, Heads, Problem, has_long_sums
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention.tuning import WARP, Job, Tuning
from te_rtc.ops.attention.walks import Walks
from te_rtc.ops.sum_rows import PARTIAL_SUMS, sum_rows

_PIECE_COLS = 64
_PIECE = 16 * _PIECE_COLS  # floats


def plan_forward(gpu: Gpu, problem: Problem) -> Plan:
    q, k, v, o = problem.q, problem.k, problem.v, problem.o
    out = problem.outputs
    hopper = forward_path(gpu, problem).name == "wgmma"
    job = _job("sm90_forward" if hopper else "forward", problem, (q, k, v))
    config = _configure(gpu, problem, job, tuning.choose(gpu, job))
    schedule = Schedule(problem, config.query_tile, config.key_tile)
    section = schedule.section(k, 2 * (k.dim + v.dim) * k.heads / max(q.heads, 1))
    places = gpu.sms * (1 if hopper else config.min_blocks)
    split = KeySplit.of(problem, schedule.query_slots * q.heads, places, config.value_width)
    config = replace(config, splits_keys=split.parts is not None)
    results = (
        heads_argument(o),
        pointer_to(out.o_low),
        lse_argument(problem, out.lse),
        pointer_to(out.lse_terms),
    )
    arguments = (
        *_inputs(config, hopper, q, k, v),
        results,
        schedule.argument(q.heads * split.count, section, draws=hopper),
        scores_argument(problem),
        split.argument(),
    )
    tiles = schedule.query_slots * q.heads
    items = max(tiles * split.count, 1)  # one block saves the generator's state
    plan = _prepare(schedule, out.o, out.o_low, out.lse, out.lse_terms)
    plan += _launch(job.kernel, config, min(items, gpu.sms) if hopper else items, arguments)
    if split.parts:
        rows, gain = min(q.tokens, config.query_tile), 1 / (1 - problem.dropout)
        plan += Plan((), {split.parts.name: split.parts}) + _small_launch(
            "merge",
            MergeConfig(**_shape_of(config), saves=config.saves),
            tiles * rows,
            config.value_width,
            (split.argument(), results, schedule.argument(q.heads, q.heads), i32(rows), f32(gain)),
        )
    return plan


def plan_backward(gpu: Gpu, problem: Problem, gradients: Gradients) -> Plan:
    q, k, v = problem.q, problem.k, problem.v
    do, dq, dk, dv = gradients.do, gradients.dq, gradients.dk, gradients.dv
    hopper = backward_path(gpu, problem, do).name == "wgmma"
    job = _job("sm90_backward" if hopper else "backward", problem, (q, k, v, do))
    config = _configure(gpu, problem, job, tuning.choose(gpu, job))
    config = replace(config, deterministic=gradients.deterministic)
    schedule = Schedule(problem, config.query_tile, config.key_tile)

    tiles, pieces = schedule.query_slots * q.heads, config.query_tile * config.width // _PIECE
    words = tuning.statistics_bytes(config.query_tile) // float32.size
    statistics = Buffer((tiles, words), float32, name="statistics")
    dq_sums = Buffer((tiles, pieces, _PIECE), float32, name="dq_sums")
    shares = Buffer((tiles, pieces), int32, name="dq_shares") if gradients.deterministic else None
    walks = Walks(schedule, gpu.sms * (1 if hopper else config.min_blocks))
    parts = walks.best_parts() if hopper else 1  # of each group of heads; see group_split.cuh
    parts_shape = *k.shape[:2], k.heads * parts, 2 * config.width
    part_sums = Buffer(parts_shape, float32, name="group_parts") if parts > 1 else None
    split = parts_argument(part_sums), i32(parts)
    scratch = {x.name: x for x in (statistics, dq_sums, shares, part_sums) if x}
    sums = statistics.pointer, dq_sums.pointer, pointer_to(shares), i32(schedule.query_slots)

    # The passes before and after take all heads of a token together, as they mostly lie.
    out = gradients.buffers
    by_queries = schedule.argument(q.heads, q.heads)
    o_low = problem.o_low or problem.o
    start = _small_launch(
        "backward_start",
        StartConfig(
            **_shape_of(config, aligned=all(map(is_aligned, (problem.o, o_low, do)))),
            lse_gradient=gradients.dlse is not None,
            sink=(out.dsinks or q).dtype,
            sink_gradient=out.dsinks is not None,
        ),
        tiles,
        4 * config.query_tile,
        (
            heads_argument(problem.o),
            (pointer_to(problem.outputs.o_low), *map(i64, strides(o_low))),
            heads_argument(do),
            lse_argument(problem, problem.outputs.lse),
            pointer_to(problem.outputs.lse_terms),
            sums,
            by_queries,
            lse_argument(problem, gradients.dlse),
            sinks_argument(problem),
            PARTIAL_SUMS if out.dsinks else None,
        ),
        shared_bytes=WARP * float32.size if out.dsinks else 0,
    )
    key_pieces = k.heads * schedule.key_slots * 2 * config.width // _PIECE_COLS
    finish = _small_launch(
        "backward_finish",
        FinishConfig(**_shape_of(config, aligned=True), splits_groups=hopper),
        tiles + (key_pieces if part_sums else 0),
        pieces * WARP,
        (
            *map(heads_argument, (dq, dk, dv)),
            sums,
            split,
            by_queries,
            schedule.argument(k.heads, k.heads),
            i32(tiles),
            f32(problem.scale),
        ),
    )

    inputs = _inputs(config, hopper, q, k, v, do)
    arguments = (
        inputs,
        (heads_argument(dk), heads_argument(dv), sums),
        walks.argument(
            6 * q.dim + 2 * v.dim,
            parts,
            draws=hopper or gradients.deterministic,
            in_order=hopper and gradients.deterministic,
        ),
        scores_argument(problem, parts),
        *([split] if hopper else []),
    )
    items = schedule.key_slots * k.heads * parts * config.slices
    main = _launch(job.kernel, config, min(items, gpu.sms) if hopper else items, arguments)
    plan = _prepare(schedule, out.dq, out.dk, out.dv) + Plan((), scratch)
    if out.dsinks:
        total = sum_rows(schedule.query_slots, q.heads, (out.dsinks.pointer,), out.dsinks.dtype)
        if schedule.padded and tiles:  # some slots then have no tile
            plan += Plan((Zero(PARTIAL_SUMS, tiles * float32.size),))
        finish += total
    plan += start + main + finish
    if problem.bias and out.dbias:
        job = replace(job, kernel="dbias")
        own = _configure(gpu, problem, job, Tuning(config.query_tile, key_tile=64, warps=4))
        batch, heads, queries, keys = problem.bias.shape
        blocks = batch * heads * ceil_div(queries, own.query_tile) * ceil_div(keys, own.key_tile)
        inputs = _inputs(own, False, q, k, v, do)
        results: tuple[Argument, ...] = out.dbias.pointer, *map(i32, problem.bias.shape)
        scores = scores_argument(problem)
        plan += _launch("dbias", own, blocks, (inputs, sums, by_queries, scores, *results))
    return plan


def _shape_of(config: AttentionConfig, **changes: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(ShapeConfig)} | changes


def _job(kernel: tuning.KernelName, problem: Problem, inputs: tuple[Heads, ...]) -> Job:
    return Job(
        kernel,
        problem.q.dim,
        problem.v.dim,
        aligned=all(map(is_aligned, inputs)),
        plain=not (problem.bias or problem.dropout),
        capped=problem.softcap is not None,
    )


def _configure(gpu: Gpu, problem: Problem, job: Job, t: Tuning) -> AttentionConfig:
    hopper = job.kernel.startswith("sm90")
    forward, capped = job.kernel.endswith("forward"), job.capped
    threads, shared_bytes = (t.warps + 4 * hopper) * WARP, tuning.shared_bytes(job, t)
    return AttentionConfig(
        problem.q.dtype,
        job.dim,
        job.value_dim,
        *tuning.widths(job),
        t.query_tile,
        t.key_tile,
        aligned=job.aligned,
        run=4 if hopper else 1,
        long_sums=has_long_sums(problem.q, problem.k, problem.sequences),
        bias=(problem.bias or problem.q).dtype,
        biased=problem.bias is not None,
        alibi=problem.alibi,
        capped=capped,
        caps_bias=capped and problem.bias is not None and problem.scales_bias,
        sink=((problem.inputs.sinks if forward else None) or problem.q).dtype,
        sinks=forward and problem.inputs.sinks is not None,
        splits_keys=False,
        drops=problem.dropout > 0,
        positive_scale=capped or 2**-120 <= problem.scale <= 2**120,  # with a reciprocal in float32
        saves=problem.outputs.lse is not None,
        deterministic=False,
        threads=threads,
        min_blocks=gpu.resident_blocks(threads, t.registers, shared_bytes),
        registers=t.registers,
        stages=t.stages,
        outer_stages=t.outer_stages,
        slices=tuning.slices(job),
        takes_turns=t.takes_turns,
        keeps_queries=t.keeps_queries,
        shared_bytes=shared_bytes,
    )


def _inputs(config: AttentionConfig, hopper: bool, *inputs: Heads) -> tuple[Argument, ...]:
    """q, k, v and, in the backward pass, do."""
    if not hopper:
        return tuple(map(heads_argument, inputs))
    rows = config.query_tile, config.key_tile, config.key_tile, config.query_tile
    return tuple(map(map_argument, inputs, rows))


def _prepare(schedule: Schedule, *results: Buffer | None) -> Plan:
    """No kernel visits padding, so where there can be any, the results start as zeros."""
    clear = (Zero(x.pointer, x.nbytes) for x in results if x and x.size and schedule.padded)
    return Plan(tuple(clear)) + schedule.plan()


def _launch(name: str, config: AttentionConfig, blocks: int, args: tuple[Argument, ...]) -> Plan:
    return _small_launch(name, config, blocks, config.threads, args, config.shared_bytes)


def _small_launch(
    name: str,
    config: ShapeConfig,
    blocks: int,
    threads: int,
    args: tuple[Argument, ...],
    shared_bytes: int = 0,
) -> Plan:
    kernel = Kernel(f"attention/{name}.cu", f"attention_{name}", config)
    return Plan((Launch(kernel, blocks, threads, args, shared_bytes),) if blocks else ())
