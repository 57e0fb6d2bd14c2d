import pytest
import torch

from tests.torch.conftest import process_group  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where tensors and parameters are made, from one seed. The layers take any GPU they see."""
    torch.manual_seed(0)
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    else:
        torch.set_default_device(request.param)
    yield request.param
    torch.set_default_device(None)
