import pytest
import torch
import torch.distributed as dist


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where tensors and parameters are made, from one seed."""
    torch.manual_seed(0)
    if request.param != "cpu":  # a default device, even the CPU, puts Python before every call
        torch.set_default_device(request.param)
    yield request.param
    torch.set_default_device(None)


@pytest.fixture
def process_group():
    """Of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
