"""Tensor, sequence and context parallelism, and FSDP2's gather in FP8, against one process.

Four CPU processes run every check over gloo, in pairs and all together. A GPU runs them over NCCL.
"""

import copy
import io
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import te_rtc.torch as tet
from tests.torch.processes import in_processes
from tests.torch.steps import CURRENT, DELAYED, RECIPES, assert_identical, assert_near
from tests.torch.toy_models import converted, error
from tests.transformer_engine import parallel_checks

BLOCKS = RECIPES["block"]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def gradients(model):
    return [whole(p.grad) for p in model.parameters()]


def mlp(ours=False, inner=512):
    """An outlier gives each shard another amax."""
    torch.manual_seed(0)
    linear, norm = (tet.Linear, tet.LayerNorm) if ours else (nn.Linear, nn.LayerNorm)
    model = nn.Sequential(norm(128), linear(128, inner), nn.GELU(), linear(inner, 128))
    model[1].weight.data[0, 0] = model[3].weight.data[0, 0] = 0.37
    for parameter in model[0].bias, model[1].bias, model[3].bias:
        parameter.data.normal_(std=0.1)
    return model


def tokens(seed=1):
    torch.manual_seed(seed)
    return torch.randn(2, 16, 128)


def with_recipe(model, recipe):
    tet.set_recipe(model, recipe) if isinstance(model[1], tet.Linear) else tet.convert(
        model, recipe
    )
    return model


def split(model, mesh, sequence):
    layout = {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}
    plan = {"1": ColwiseParallel(**layout[0] if sequence else {})}
    plan["3"] = RowwiseParallel(**layout[1] if sequence else {})
    return parallelize_module(model, mesh, plan | ({"0": SequenceParallel()} if sequence else {}))


def outcome(model, x, run=None):
    x = x.clone().requires_grad_()
    y = (run or model)(x)
    y.sin().sum().backward()
    return [y.detach(), x.grad, *gradients(model)]


def check_columns_rows_and_sequences(meshes):
    for mesh, recipe, ours, sequence, converts_first in (
        (meshes["all"], CURRENT, False, False, True),
        (meshes["all"], CURRENT, True, True, True),
        (meshes["tp"], CURRENT, False, True, False),
        (meshes["tp"], None, False, True, True),
        (meshes["all"], BLOCKS, False, False, False),
        (meshes["tp"], DELAYED, True, False, True),
    ):
        y, dx, *expected = outcome(with_recipe(mlp(ours), recipe), tokens())
        model = with_recipe(mlp(ours), recipe) if converts_first else mlp()
        model = split(model, mesh, sequence)
        model = model if converts_first else with_recipe(model, recipe)
        own = (lambda x, m=mesh: x.chunk(m.size(), 1)[m.get_local_rank()]) if sequence else whole
        got = outcome(model, own(tokens()))
        assert_near(got, [own(y), own(dx), *expected], 0.1 if recipe is DELAYED else 0.004)
        assert all(
            p.grad.placements == p.placements for p in model.parameters() if isinstance(p, DTensor)
        )


def check_uneven_shards_checkpointing_and_steps(meshes):
    mesh, single = meshes["all"], with_recipe(mlp(inner=51), CURRENT)
    model = with_recipe(mlp(inner=51), CURRENT)
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(use_local_output=False)}
    parallelize_module(model, mesh, plan | {"3": RowwiseParallel()})
    optimizers = [tet.optim.AdamW(each.parameters(), eps=1e-3) for each in (single, model)]
    for step in range(3):
        single(tokens(step)).sin().sum().backward()
        own = tokens(step).chunk(mesh.size(), 1)[mesh.get_local_rank()]
        checkpoint(model, own, use_reentrant=False).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_near([whole(p) for p in model.parameters()], list(single.parameters()), 0.004)
    dist.all_gather(
        copies := [torch.empty(128) for _ in range(mesh.size())],
        model[0].weight.to_local().detach(),
    )
    assert_identical(copies, [copies[0]] * mesh.size())


def check_a_whole_state_dict_with_delayed_scales(meshes):
    outcome(single := with_recipe(mlp(ours=True), DELAYED), tokens())
    model = split(with_recipe(mlp(ours=True), DELAYED), meshes["tp"], False)
    set_model_state_dict(model, single.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_identical(list(map(whole, model.state_dict().values())), [*single.state_dict().values()])


def check_frozen_weights_are_split_as_their_values(meshes):
    tet.convert(model := mlp().requires_grad_(False), CURRENT, frozen="fp8")
    values, expected = model[1].weight.dequantize(), model(tokens())
    assert_near([split(model, meshes["tp"], False)(tokens())], [expected], 0.004)
    assert_identical([whole(model[1].weight)], [values])


def check_tensor_parallelism_with_fsdp2(meshes):
    single, data = with_recipe(mlp(), CURRENT), meshes["dp"]
    (sum(single(tokens(rank)).sin().sum() for rank in range(data.size())) / data.size()).backward()
    model = fully_shard(split(with_recipe(mlp(), CURRENT), meshes["tp"], False), mesh=data)
    model(tokens(data.get_local_rank())).sin().sum().backward()
    assert_near(gradients(model), gradients(single), 0.004)


def check_gathering_in_fp8(meshes):
    def run(recipe, mesh, in_fp8):
        model = with_recipe(mlp(), recipe)
        for part in model[1], model[3], model:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        left = tet.gather_in_fp8(model) if in_fp8 else None
        model.bfloat16()  # which replaces the shards
        optimizer, sizes = torch.optim.SGD(model.parameters(), 1e-3), []
        name = (
            "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        )
        with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
            for step in range(2):
                optimizer.zero_grad()
                model(tokens(step + 2 * mesh.get_local_rank())).float().sin().sum().backward()
                optimizer.step()
                model.to(torch.bfloat16)
            sizes = [(call.args or [*call.kwargs.values()])[0].nbytes for call in gather.mock_calls]
        found = gradients(model)
        optimizer.zero_grad()
        torch.save(parameters := list(model.parameters()), file := io.BytesIO())
        assert b"te_rtc" not in file.getvalue()
        for twins in torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(parameters):
            assert_identical(*([p.to_local() for p in each] for each in (twins, parameters)))
        return found, sum(sizes), left

    for recipe, mesh in (CURRENT, meshes["all"]), (DELAYED, meshes["dp"]), (BLOCKS, meshes["dp"]):
        (got, moved, left), (expected, plain, _) = (run(recipe, mesh, x) for x in (True, False))
        assert_identical(got, expected)
        if mesh.size() > 1:
            assert list(left) == (["3.weight"] if recipe is BLOCKS else [])
            assert moved / plain == pytest.approx(0.75 if left else 0.5, abs=0.01)

    if (mesh := meshes["all"]).size() == 4:
        model = fully_shard(with_recipe(mlp(), CURRENT), mesh=mesh, reshard_after_forward=2)
        with pytest.raises(ValueError, match="reshard_after_forward is a number"):
            tet.gather_in_fp8(model)


def check_transformers(meshes):
    """A fused block scales q, k and v together, so these round otherwise than one process does."""
    from tests.torch.hf import models

    def loss_and_gradients(model):
        loss = model(**models.batch(form="left")).loss
        loss.backward()
        return [loss.detach(), *gradients(model)]

    def assert_as_close(model):
        with models.rules_run() as counts:
            for got, alone, truth in zip(loss_and_gradients(model), in_one, exact, strict=True):
                assert error(got, truth) < 1.5 * error(alone, truth) + 0.01
        return counts

    plain = models.tiny(
        "qwen3", num_hidden_layers=1, num_key_value_heads=4, tie_word_embeddings=False
    )
    plain.save_pretrained(folder := meshes["folder"] / "model")
    dist.barrier()
    in_one, exact = map(loss_and_gradients, (converted(plain)[0], copy.deepcopy(plain).float()))

    model = converted(plain)[0]
    for part in model.model.layers[0], model:
        fully_shard(part, mesh=meshes["all"])
    assert not tet.gather_in_fp8(model)
    assert assert_as_close(model)["transformer_block"] == 1

    if (size := meshes["all"].size()) > 1:  # or transformers would not shard it
        from transformers.distributed import DistributedConfig

        model = type(plain).from_pretrained(
            folder, distributed_config=DistributedConfig(tp_size=size)
        )
        assert tet.convert(model).converted["model.layers.0.self_attn.o_proj"] == "FP8"
        counts = assert_as_close(model)
        assert (counts["linear_shard"], counts["attention"]) == (7, 1)
        prompts = models.batch()["input_ids"]
        first = model.generate(
            prompts, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
        assert error(first.logits[0], plain(prompts).logits[:, -1]) < 0.15


def check_transformer_engine(meshes):
    for group in meshes["tp"].get_group(), meshes["all"].get_group():
        parallel_checks.run(group)


def process(rank, size, device, folder):
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=200), size, rank)
    side = min(size, 2)
    grid = init_device_mesh(device, (size // side, side), mesh_dim_names=("dp", "tp"))
    meshes = {"all": init_device_mesh(device, (size,)), "dp": grid["dp"], "tp": grid["tp"]}
    if device == "cuda":
        torch.set_default_device(device)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(meshes | {"folder": folder})
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "device"), [(4, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
)
def test_every_check(tmp_path, size, device):
    in_processes(process, size, size, device, tmp_path)


def test_the_example_learns_under_torchrun():
    root, on_cpus = Path(__file__).parents[2], {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    printed = subprocess.check_output(
        [*launcher, "examples/parallel.py", "--tp=2", "--width=32"],
        cwd=root,
        env=os.environ | on_cpus | {"PYTHONPATH": str(root)},
        text=True,
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.7 * losses[0]


def test_a_lone_process_gathers_frozen_weights(process_group):
    model = mlp().requires_grad_(False)
    tet.convert(model, BLOCKS, frozen="fp8")
    expected = model(tokens())
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    assert_identical([model(tokens()), model(tokens())], [expected] * 2)


def test_a_copy_of_a_parameter_gathers_its_own_values(process_group):
    def sharded():
        return fully_shard(with_recipe(mlp(), CURRENT), mesh=init_device_mesh("cpu", (1,)))

    model, twin, expected = sharded(), sharded(), sharded()
    tet.gather_in_fp8(model)
    twin.load_state_dict(copy.deepcopy(dict(model.named_parameters())), strict=False, assign=True)
    with torch.no_grad():
        model[1].weight.zero_()
    assert_identical([twin(tokens())], [expected(tokens())])


def test_gather_in_fp8_refuses_what_it_cannot_do(process_group):
    def sharded(recipe):
        return fully_shard(with_recipe(mlp(), recipe), mesh=init_device_mesh("cpu", (1,)))

    with pytest.raises(ValueError, match="call fully_shard"):
        tet.gather_in_fp8(mlp())
    with pytest.raises(ValueError, match=r"1\.weight: its recipe's backward pass"):
        tet.gather_in_fp8(sharded(RECIPES["mxfp8"]))
    frozen = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).requires_grad_(False)
    with pytest.raises(ValueError, match="call convert first"):
        tet.gather_in_fp8(fully_shard(copy.deepcopy(frozen), mesh=init_device_mesh("cpu", (1,))))
    tet.convert(frozen, frozen="fp8")
    with pytest.raises(ValueError, match="already gathered as they are stored"):
        tet.gather_in_fp8(fully_shard(frozen, mesh=init_device_mesh("cpu", (1,))))
    model = sharded(CURRENT)
    tet.gather_in_fp8(twin := sharded(CURRENT))
    assert_identical(outcome(twin, tokens()), outcome(model, tokens()))
    with pytest.raises(ValueError, match="before its first pass"):
        tet.gather_in_fp8(model)
    tet.set_recipe(twin, None)
    with pytest.raises(RuntimeError, match="set it before"):
        twin(tokens())


def test_a_dtensor_for_a_layer_with_plain_weights_is_refused(process_group):
    x = DTensor.from_local(tokens(), init_device_mesh("cpu", (1,)))
    for layer in copy.copy(mlp(ours=True))[:2]:
        with pytest.raises(TypeError, match="give the layer a parallel style"):
            layer(x)
