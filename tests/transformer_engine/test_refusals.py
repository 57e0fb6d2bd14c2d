"""Every argument that is not acted on is refused by name, or changes nothing. The page agrees."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import te_rtc.torch as tet
import te_rtc.transformer_engine.pytorch as te
from te_rtc.transformer_engine.arguments import INERT, LIMITS
from te_rtc.transformer_engine.common import recipe
from te_rtc.transformer_engine.pytorch.attention import apply_rotary_pos_emb
from tests.transformer_engine.passes import assert_same, normal, randomized

PAGE = (Path(__file__).parents[2] / "docs/transformer-engine.md").read_text("utf-8")
PAIR = SimpleNamespace(size=lambda: 2)  # a process group

LINEAR, NORMED, MLP = (partial(x, 16, 16) for x in (te.Linear, te.LayerNormLinear, te.LayerNormMLP))
GROUPED, CORE = partial(te.GroupedLinear, 2, 16, 16), partial(te.DotProductAttention, 1, 16)
MULTIHEAD, LAYER = partial(te.MultiheadAttention, 16, 1), partial(te.TransformerLayer, 16, 16, 1)
GEMMS, ATTENTIONS = [LINEAR, NORMED, MLP, GROUPED], [CORE, MULTIHEAD, LAYER]
RECIPES = [
    recipe.DelayedScaling,
    recipe.Float8CurrentScaling,
    recipe.MXFP8BlockScaling,
    recipe.Float8BlockScaling,
]


def forward(make, inputs=1):
    def call(**options):
        x = normal(4, 1, 1, 16) if inputs == 3 else normal(4, 1, 16)
        return make().eval().to(x)(*[x] * inputs, **options)

    return call


def autocast(**options):
    with te.autocast(**options):
        pass


def adam(**options):
    return te.optimizers.FusedAdam([normal(4)], **options)


def adam_group(**options):
    return te.optimizers.FusedAdam([{"params": [normal(4)], **options}])


def rope(**options):
    return apply_rotary_pos_emb(normal(4, 1, 1, 16), normal(4, 1, 1, 16), **options)


CALLS = [forward(CORE, 3), forward(MULTIHEAD), forward(LAYER)]
CHECKPOINT, GRAPHS = partial(te.checkpoint, abs, 1), partial(te.make_graphed_callables, (), ())
REFUSED = [
    ("parallel_mode", "diagonal", [LINEAR, NORMED, GROUPED]),
    ("dist_process_group", PAIR, [partial(te.parallel_cross_entropy, None, None)]),
    ("delay_wgrad_compute", True, GEMMS),
    ("fp8_output", True, [forward(LINEAR), forward(NORMED), CALLS[0]]),
    ("fp8_grad", True, [forward(LINEAR), forward(NORMED)]),
    ("activation_params", {"limit": 3}, [MLP, LAYER]),
    ("fuse_wgrad_accumulation", True, [MULTIHEAD, LAYER]),
    ("parallel_attention_mlp", True, [partial(LAYER, layer_type="decoder")]),
    ("calibrating", True, [autocast, GRAPHS]),
    ("fp8_mha", True, RECIPES),
    ("fp8_format", recipe.Format.E5M2, RECIPES),
    ("fp8_format", recipe.Format.E2M1, RECIPES),
    ("amax_compute_algo", max, [recipe.DelayedScaling]),
    ("scaling_factor_compute_algo", max, [recipe.DelayedScaling]),
    ("margin", 1, [recipe.MXFP8BlockScaling]),
    ("x_block_scaling_dim", 2, [recipe.Float8BlockScaling]),
    ("w_block_scaling_dim", 1, [recipe.Float8BlockScaling]),
    ("grad_block_scaling_dim", 2, [recipe.Float8BlockScaling]),
    ("return_max_logit", True, [CORE]),
    ("alibi_slopes", torch.ones(2), CALLS),
    ("inference_params", object(), CALLS),
    ("amsgrad", True, [adam]),
    ("adam_w_mode", False, [partial(adam, weight_decay=0.1)]),
    ("bias_correction", False, [adam, adam_group]),
    ("use_decoupled_grad", True, [adam]),
    ("set_grad_none", False, [adam]),
    ("master_weight_dtype", torch.half, [adam]),
    ("exp_avg_dtype", torch.uint8, [adam]),
    ("exp_avg_sq_dtype", torch.half, [adam]),
    ("sample_kwargs", {"is_first_microbatch": True}, [GRAPHS]),
    ("cache_quantized_params", True, [GRAPHS]),
    ("enabled", (True, False), [GRAPHS]),
]


@pytest.mark.parametrize(("name", "value", "takers"), REFUSED, ids=[row[0] for row in REFUSED])
def test_an_argument_is_refused_by_name(name, value, takers):
    for take in takers:
        with pytest.raises(ValueError, match=rf"^{name} is .*; \w+"):
            take(**{name: value})


def test_the_page_and_these_tests_have_every_argument_that_is_not_acted_on():
    table, rest = PAGE.partition("## What is refused")[2].split("\n## ")[0].split("do nothing")
    assert LIMITS.keys() <= {row[0] for row in REFUSED}
    assert LIMITS.keys() <= set(re.findall(r"`(\w+)", table))
    assert {"ub_" if x.startswith("ub_") else x for x in INERT} == set(re.findall(r"`(\w+)`", rest))


def test_what_is_missing_says_so():
    for take in *GEMMS, *ATTENTIONS, *CALLS, partial(te.RMSNorm, 4), adam, GRAPHS:
        with pytest.raises(TypeError, match="biass"):
            take(biass=False)
    with pytest.raises(TypeError, match="recipe is"):
        autocast(recipe=recipe.DelayedScaling().native)
    with pytest.raises(TypeError, match="both its names"):
        GRAPHS(enabled=True, fp8_enabled=False)
    with pytest.raises(TypeError, match="Module"):
        te.make_graphed_callables(LINEAR().forward, ())
    with pytest.raises(ValueError, match="fuse_wgrad_accumulation"):
        te.make_graphed_callables(LINEAR(fuse_wgrad_accumulation=True), ())


def test_te_rtcs_own_layers_say_where_their_recipes_of_the_same_names_are():
    with pytest.raises(TypeError, match=r"from te_rtc\.torch"):
        tet.Linear(16, 16, recipe=recipe.DelayedScaling())


def test_amaxes_are_reduced_over_all_processes_or_not_at_all(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: group.size() if group else 4)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    autocast(recipe=recipe.DelayedScaling(), amax_reduction_group=SimpleNamespace(size=lambda: 4))
    autocast(recipe=recipe.DelayedScaling(reduce_amax=False), amax_reduction_group=PAIR)
    with pytest.raises(ValueError, match="amax_reduction_group"):
        autocast(recipe=recipe.DelayedScaling(), amax_reduction_group=PAIR)
    with pytest.raises(ValueError, match="reduce_amax"):
        GRAPHS(enabled=True, recipe=recipe.DelayedScaling())


def test_options_for_speed_and_a_group_of_one_change_nothing(device):
    inert = dict.fromkeys(INERT, True)
    alone = {"tp_group": SimpleNamespace(size=lambda: 1), "softcap": 0.0}
    plain, layer, x = randomized(LAYER()), LAYER(**inert, **alone).bfloat16(), normal(4, 2, 16)
    layer.load_state_dict(plain.state_dict())
    assert_same(layer.eval()(x, inference_params=None, **inert), plain.eval()(x))
