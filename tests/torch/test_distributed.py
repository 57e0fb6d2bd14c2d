"""DDP and FSDP2, in two CPU processes over gloo."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import te_rtc.torch as tet
from tests.torch.steps import DELAYED, assert_near, batch, loss, small_model

STEPS = 3


def alone(model):
    """One process takes both processes' batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    for step in range(STEPS):
        for rank in range(2):
            loss(model, batch(2 * step + rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def together(model, wrapped, collectives):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)  # gradients are averaged, not summed
    for step in range(STEPS):
        with tet.cached_weights(model):
            loss(wrapped, batch(2 * step + dist.get_rank())).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
        optimizer.zero_grad()
        assert all_reduce.call_count == collectives
    return {
        n: t.full_tensor() if hasattr(t, "full_tensor") else t
        for n, t in model.state_dict().items()
    }


def agree(tensor):
    dist.all_gather(copies := [torch.empty_like(tensor) for _ in range(2)], tensor)
    return torch.equal(*copies)


def sharded(model):
    for part in (*model[1:], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model


def process(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    start = small_model(DELAYED)
    local = small_model(tet.DelayedScaling(amax_history_len=4, reduce_amax=False))
    local.load_state_dict(start.state_dict())
    expected = alone(copy.deepcopy(local))
    names = [name for name, _ in start.named_parameters()]

    for wrap in (DistributedDataParallel, sharded):
        model = copy.deepcopy(start)
        state = together(model, wrap(model), collectives=1)
        assert all(map(agree, state.values()))
        moves = ([end[n] - start.state_dict()[n] for n in names] for end in (state, expected))
        assert_near(*moves, 1e-3)

    # FSDP's layers keep no whole copy of a weight for the backward pass.
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(batch(0))
    assert all(24 in t.shape for t in kept if t.element_size() == 1)

    state = together(local, DistributedDataParallel(local), collectives=0)
    assert not agree(state["2.fp8_state"])
    dist.destroy_process_group()


def test_two_processes_train_as_one(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path / "store",), nprocs=2)
