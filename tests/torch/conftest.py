import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where tensors and parameters are made, from one seed."""
    torch.manual_seed(0)
    torch.set_default_device(request.param)
    yield request.param
    torch.set_default_device(None)
