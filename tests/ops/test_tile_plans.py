"""Every way of cutting the tile kernel's work fits every GPU."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.plan import Launch
from tests.ops.arrays import assert_same, normal
from tests.ops.formulas import BF16
from tests.tracing import abstract, calls_of

QUANTIZERS = (
    te.Unscaled,
    te.Current,
    te.Rowwise,
    te.MXFP8,
    te.Block,
    partial(te.Block, (128, 128)),
    te.NVFP4,
    partial(te.NVFP4, (16, 16)),
)


def halves(dtype, view, count):
    """An array of `count` halves, laid out as `view` says."""
    cols = count * (259 if view == "ragged" else 256)
    return abstract(dtype, 512, cols + 8).narrow(1, view == "shifted", cols)


def casts(dtype, view):
    half, whole = halves(dtype, view, 1), halves(dtype, view, 2)
    te.transpose(whole)
    layouts = "rowwise", "colwise", "both"
    quantizers = [kind(layout=layout) for kind, layout in product(QUANTIZERS, layouts)]
    for how in None, te.NVFP4(layout="both", hadamard=True), *quantizers:
        if view == "ragged" and isinstance(how, te.NVFP4 | te.MXFP8):
            continue  # their widths are whole blocks
        if how and not isinstance(how, te.Unscaled):
            te.quantize(whole, how)
            te.quantize_dbias(whole, how)
        for name, dy in ("gelu", whole), ("geglu", half):
            te.activation(whole, name, quantize=how)
            for dbias in False, True:
                te.activation_bwd(dy, whole, name, quantize=how, dbias=dbias)


@pytest.mark.parametrize("view", ["aligned", "shifted", "ragged"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_launch_fits_its_gpu(dtype, view):
    for call, gpu in product(calls_of(partial(casts, dtype, view)), ARCHITECTURES.values()):
        for launch in call.plan(gpu).steps:
            if isinstance(launch, Launch):
                assert launch.threads in range(32, 1025, 32)
                assert launch.shared_bytes <= gpu.shared_bytes, (gpu.capability, launch.kernel)


@pytest.mark.every_arch
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_tile_that_is_cut_to_fit_gives_the_same_results(backend, dtype):
    """Two wide results in both layouts are more than capability 8.9 has room for."""
    x, dy = (backend.put(normal(261, cols, dtype=dtype, seed=cols)) for cols in (142, 71))
    plain, dbias = map(backend.get, te.activation_bwd(dy, x, "reglu", dbias=True))
    q, fused = te.activation_bwd(dy, x, "reglu", dbias=True, quantize=te.Unscaled(layout="both"))
    assert_same(backend.get(q.data), plain)
    assert_same(backend.get(q.colwise_data), plain.T)
    np.testing.assert_allclose(backend.get(fused).astype("f4"), dbias.astype("f4"), rtol=2**-7)
