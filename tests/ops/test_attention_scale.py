"""Attention at sizes that only a GPU can take."""

import numpy as np
import pytest
import torch

import te_rtc as te


@pytest.fixture(autouse=True)
def _seeded_and_freed(main_loop):
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def causal_rows(q, k, v, do, first, dtype):
    """Plain PyTorch on one head, for the queries from `first` on: o, dq, dk and dv."""
    q, k, v = (x.detach().to(dtype).requires_grad_() for x in (q[first:], k, v))
    hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(first + 1)
    o = (q @ k.T * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v
    dq, dk, dv = torch.autograd.grad(o, (q, k, v), do[first:].to(dtype))
    return o.detach(), dq, dk[first:], dv[first:]  # no earlier query sees these keys


def assert_last_rows(inputs, results, first):
    exact, plain = (causal_rows(*inputs, first, dtype) for dtype in (torch.float64, torch.bfloat16))
    for ours, wanted, theirs in zip(results, exact, plain, strict=True):
        assert (ours[first:] - wanted).abs().max() <= 2 * (theirs - wanted).abs().max()


def run(q, k, v, do, deterministic=False, **options):
    o, saved = te.attention(q, k, v, causal="top_left", **options)
    grads = te.attention_bwd(do, q, k, v, o, saved, deterministic=deterministic)
    return [o, *(grad for grad in grads if grad is not None)]


@pytest.mark.parametrize("deterministic", [False, True])
def test_131072_tokens(deterministic):
    inputs = randn(4, 1, 131072, 2, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(*inputs, deterministic)
    assert torch.cuda.max_memory_allocated() - before < 3 * inputs.nbytes
    assert all(x.isfinite().all() for x in results)
    assert_last_rows(inputs[:, 0, :, 1], [x[0, :, 1] for x in results], 131072 - 300)


@pytest.mark.parametrize("dim", [64, 128])
def test_many_more_tiles_than_the_gpu_has_sms(dim):
    inputs = randn(4, 9, 1000, 16, dim)
    results = run(*inputs)
    for batch, head in np.ndindex(9, 16):
        if (batch + head) % 8 == 7:
            own = [x[batch, :, head] for x in results]
            assert_last_rows(inputs[:, batch, :, head], own, 0)


def test_offsets_beyond_32_bits():
    buffer = torch.empty(2, 2**31 + 2**20, device="cuda", dtype=torch.bfloat16)
    inputs = buffer[:, : 4 * 300 * 64].unflatten(1, (4, 300, 1, 64)).transpose(0, 1).normal_()
    assert_last_rows(inputs[:, 1, :, 0], [x[1, :, 0] for x in run(*inputs)], 0)


@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
def test_deterministic_gives_the_same_bits_20_times(biased):
    (q, do), (k, v) = randn(2, 32, 1024, 4, 128), randn(2, 32, 1024, 2, 128)
    options = {"bias": randn(4, 1024, 1024)} if biased else {}
    first = run(q, k, v, do, True, **options)
    assert len(first) == 4 + biased
    for _ in range(20):
        assert all(map(torch.equal, run(q, k, v, do, True, **options), first))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (700, 300)], ids=str)
@pytest.mark.parametrize("lengths", [(8000,), (3000, 0, 1, 4500, 499)], ids=["one", "ragged"])
def test_blocks_that_wait_for_each_other_add_every_share_once(lengths, window, dim):
    (q, do), (k, v) = randn(2, 8000, 12, dim), randn(2, 8000, 4, dim)
    sums = torch.tensor((0, *lengths), device="cuda").cumsum(0).int()
    o, saved = te.attention(
        q, k, v, layout="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums, window=window
    )
    default, first, *others = (
        te.attention_bwd(do, q, k, v, o, saved, deterministic=run > 0)[:3] for run in range(6)
    )
    assert all(all(map(torch.equal, grads, first)) for grads in others)
    for ours, wanted in zip(first, default, strict=True):
        torch.testing.assert_close(ours, wanted, rtol=2**-7, atol=1e-4)


def errors_against_float64(queries, keys, dim, dtype, mean):
    """Of o, dq, dk and dv, as shares of their norms."""
    q, k, v, do = (randn(1, n, 1, dim, dtype=dtype) for n in (queries, keys, keys, queries))
    v += mean
    do += mean
    o, saved = te.attention(q, k, v)
    results = o, *te.attention_bwd(do, q, k, v, o, saved)[:3]
    q, k, v = (x[0, :, 0].double().requires_grad_() for x in (q, k, v))
    o = (q @ k.T * dim**-0.5).softmax(-1) @ v
    exact = o.detach(), *torch.autograd.grad(o, (q, k, v), do[0, :, 0].double())
    pairs = zip(results, exact, strict=True)
    # What is left once the result's own rounding is taken out, which grows for subnormal numbers.
    return [
        (((ours[0, :, 0] - x).norm() - (x.to(dtype) - x).norm()) / x.norm()).item()
        for ours, x in pairs
    ]


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("side", ["keys", "queries"])
def test_a_million_tokens_are_as_accurate_as_16384(side, dtype, dim, mean):
    # With 256 queries the short run does not split its keys, which would shorten its sums further.
    short, long = (
        errors_against_float64(*((few, n) if side == "keys" else (n, 64)), dim, dtype, mean)
        for few, n in ((256, 1 << 14), (64, 1 << 20))
    )
    slack = torch.finfo(dtype).eps / 8
    assert all(b <= 1.5 * a + slack for a, b in zip(short, long, strict=True)), (short, long)
