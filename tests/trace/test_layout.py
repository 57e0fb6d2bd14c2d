"""Two arrays of a pass share memory only if one is done with before the other is first used."""

from itertools import combinations
from typing import NamedTuple

import pytest

from te_rtc import training
from te_rtc.core.dtypes import bfloat16, int32
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.spec import ARENA_ALIGN, Spec
from te_rtc.trace.layout import lay_out
from te_rtc.trace.program import Program
from te_rtc.training import layers, state
from te_rtc.training.heads import Heads
from te_rtc.training.linear import Linear

WIDTH, HEADS = 128, 4
APART = 1 << 40  # the addresses of the inputs, outputs and scratch arena
RECIPES = {
    "none": None,
    "delayed": training.DelayedScaling(amax_history_len=4),
    "current": training.Float8CurrentScaling(),
    "block": training.Float8BlockScaling(),
    "mxfp8": training.MXFP8BlockScaling(),
}


def transformer_layer(recipe, groups, tokens):
    keys, is_delayed = WIDTH // HEADS * groups, isinstance(recipe, training.DelayedScaling)
    matrices = [(n, WIDTH) for n in (WIDTH, keys, keys, WIDTH, 4 * WIDTH)] + [(WIDTH, 2 * WIDTH)]
    shapes = [(tokens, 2, WIDTH), (WIDTH,), (WIDTH,), *matrices]
    specs = [Spec(shape, bfloat16) for shape in shapes]
    needs_grad = [True] * len(specs) + [False] * 3 * is_delayed
    specs += [Spec((state.words(recipe, gemms),), int32) for gemms in (1, 1, 2) if is_delayed]

    def rule(x, gamma, bias, q, k, v, out, up, down, *vectors):
        norm = layers.Norm(gamma, None, 1e-5, False)
        states = [layers.ScalingState(vector, True) for vector in vectors] or [None] * 3
        qkv = layers.Dense((Linear((q, k, v), (), recipe),), norm, None, states[0])
        projection = layers.Dense((Linear((out,), (bias,), recipe),), state=states[1])
        linears = Linear((up,), (), recipe, recasts=True), Linear((down,), (bias,), recipe)
        mlp = layers.Dense(linears, norm, "swiglu", states[2])
        heads = Heads(HEADS, groups, False, "sb")
        return layers.transformer_layer(
            x, qkv, heads, layers.Attention(causal="top_left"), projection, mlp
        )

    return Program(rule, specs, needs_grad)


class Memory(NamedTuple):
    base: int
    start: int
    end: int


def uses_of(traced, layout, scratch):
    """For each whole array or scratch buffer, where it lies, and the calls that use it."""
    uses, owners = {}, len(traced.inputs + traced.outputs) + 1
    placed = layout.addresses([base * APART for base in range(owners)])
    for time, ((call, arrays), addresses) in enumerate(zip(traced.calls, placed, strict=True)):
        views = [arrays[name] for name in (*call.args, *call.fresh)]
        buffers = [(view.root, view.root.spec, view.offset) for view in views]
        buffers += [((time, name), spec, 0) for name, spec in scratch[time].items()]
        for (key, spec, skip), address in zip(buffers, addresses, strict=True):
            base, offset = divmod(address, APART)
            memory = Memory(base, offset - skip, offset - skip + spec.nbytes)
            first_seen, times = uses.setdefault(key, (memory, []))
            assert memory == first_seen
            times.append(time)
    return uses


@pytest.mark.parametrize(("capability", "groups", "tokens"), [(90, 2, 256), (80, 4, 37)])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_no_two_live_arrays_overlap(recipe, capability, groups, tokens):
    program = transformer_layer(recipe, groups, tokens)
    for traced in program.forward, program.backward:
        scratch = [call.plan(ARCHITECTURES[capability]).scratch for call, _ in traced.calls]
        layout = lay_out(traced, scratch)
        sizes = [x.spec.nbytes for x in traced.inputs + traced.outputs] + [layout.scratch_bytes]
        uses, reuses = uses_of(traced, layout, scratch), set()
        kept = {*traced.inputs, *traced.outputs, *traced.packed}
        for memory, _ in uses.values():
            assert memory.start % ARENA_ALIGN == 0
            assert 0 <= memory.start <= memory.end <= sizes[memory.base]
        for key, other_key in combinations(uses, 2):
            (one, times), (other, other_times) = uses[key], uses[other_key]
            if one.base == other.base and max(one.start, other.start) < min(one.end, other.end):
                earlier = key if times[0] < other_times[0] else other_key
                assert earlier not in kept, "what is given, saved or returned is never written over"
                assert times[-1] < other_times[0] or other_times[-1] < times[0]
                reuses.add(one.base == len(sizes) - 1)
        assert reuses == {True, False}, "scratch lies both in its arena and in later outputs"
