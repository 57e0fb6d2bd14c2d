import pytest

from tests import backends


@pytest.fixture(
    params=[
        backends.Torch("reference-torch"),
        pytest.param(backends.GPU_TORCH, marks=pytest.mark.gpu),
    ],
    ids=repr,
)
def gpu_or_reference(request):
    """PyTorch's tensors. The emulator meets the same cases in each operator's own tests."""
    if request.param.on_gpu and (reason := request.param.missing()):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def gpu():
    if reason := backends.GPU_TORCH.missing():
        pytest.skip(reason)
    return backends.GPU_TORCH
