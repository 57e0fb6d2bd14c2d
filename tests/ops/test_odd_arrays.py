"""Arrays that are more than plain memory are read rightly, or refused."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import te_rtc as te
from tests.ops.arguments import CURRENT, on_each_device, ones_on
from tests.ops.arrays import normal


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


ODD_TENSORS = {
    "sparse": (torch.Tensor.to_sparse, TypeError, "sparse_coo"),
    "csr": (torch.Tensor.to_sparse_csr, TypeError, "sparse_csr"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[1:]]), TypeError, "no strided memory"),
    "jagged": (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), TypeError, "jagged"),
    "meta": (lambda x: x.to("meta"), ValueError, "on meta"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), TypeError, "FakeTensor"),
    "freed": (freed, TypeError, "no strided memory"),
    "negated": (torch._neg_view, ValueError, "resolve_neg"),
}


@on_each_device
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("make", "error", "message"), ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_tensor_whose_memory_does_not_hold_its_values(runs, device, make, error, message):
    x = ones_on(device)
    te.quantize(x, CURRENT)
    with pytest.raises(error, match=f"^x is .*{message}"):
        te.quantize(make(x), CURRENT)
    assert len(runs) == 1


@on_each_device
def test_a_parameter_is_read_and_results_are_detached(device):
    y = te.activation(torch.nn.Parameter(3 * ones_on(device)), "srelu")
    assert (y == 9).all()
    assert not y.requires_grad


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_advice_for_float64_works(kind):
    x = np.ones((8, 16))
    with pytest.raises(TypeError, match=r"^the dtype of x is float64.*such as float32") as error:
        te.quantize(kind(x), CURRENT)
    assert "int32" not in str(error.value)
    assert te.quantize(kind(x.astype("float32")), CURRENT).amax == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.ma.masked_greater(x, 0),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype("float64"),
        lambda x: x.astype(object),
    ],
    ids=["masked", "byte-swapped", "float64", "object"],
)
def test_numpy_array_that_would_be_misread(runs, make):
    x = normal(8, 16, dtype="float32")
    te.quantize(x, CURRENT)
    with pytest.raises(TypeError, match=r"\bx is"):
        te.quantize(make(x), CURRENT)
    assert len(runs) == 1
