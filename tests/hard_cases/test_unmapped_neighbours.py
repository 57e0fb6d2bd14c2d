"""Arrays at the very start or end of mapped memory, where TMA's reads past an edge could fault."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import te_rtc as te
from te_rtc.runtime import driver
from te_rtc.runtime.driver import check

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["start", "end"])
def alone(request):
    """Copies a tensor to one end of a mapping that has nothing mapped on either side."""
    torch.zeros(1, device="cuda")
    cuda = driver.api()
    properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for each in properties, access:
        each.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        each.location.id = torch.cuda.current_device()
    least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    page = check(cuda.cuMemGetAllocationGranularity(properties, least))

    def copy(x):
        reserved = check(cuda.cuMemAddressReserve(3 * page, 0, 0, 0))
        stack.callback(cuda.cuMemAddressFree, reserved, 3 * page)
        memory, start = check(cuda.cuMemCreate(page, properties, 0)), int(reserved) + page
        stack.callback(cuda.cuMemRelease, memory)
        check(cuda.cuMemMap(start, page, 0, memory, 0))
        stack.callback(cuda.cuMemUnmap, start, page)
        check(cuda.cuMemSetAccess(start, page, [access], 1))
        address = start if request.param == "start" else start + page - x.nbytes
        interface = {"data": (address, False), "shape": (x.nbytes,), "typestr": "|u1", "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        assert flat.data_ptr() == address
        return flat.view(x.dtype).view(x.shape).copy_(x)

    with ExitStack() as stack:
        yield copy
        torch.cuda.synchronize()


@pytest.mark.parametrize("lengths", [None, (3, 77)], ids=["whole", "padded"])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (40, 96)])
def test_attention(alone, dim, value_dim, lengths):
    widths = dim, dim, value_dim, value_dim
    inputs = [torch.randn(2, 77, 2, n, device="cuda", dtype=torch.bfloat16) for n in widths]
    sums = lengths and torch.tensor((0, *lengths), device="cuda").cumsum(0).int()

    def run(q, k, v, do):
        o, saved = te.attention(q, k, v, cu_seqlens_q=sums, cu_seqlens_kv=sums)
        return o, *te.attention_bwd(do, q, k, v, o, saved)[:3]

    assert all(map(torch.equal, run(*map(alone, inputs)), run(*inputs)))


def test_a_cast(alone):
    x, how = torch.randn(77, 80, device="cuda", dtype=torch.bfloat16), te.Current(layout="both")
    ours, expected = (te.quantize(each, how).colwise_data for each in (alone(x), x))
    assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))
