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
    return request.param.usable()


@pytest.fixture
def gpu():
    return backends.GPU_TORCH.usable()
