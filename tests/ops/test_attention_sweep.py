"""Every pair of attention's options, on the reference and on both main loops of the GPU.

The kernels on the CPU would take far too long to compile for it.
"""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests import backends
from tests.ops.attention_cases import Case
from tests.ops.attention_formula import check
from tests.pairwise import pairwise

# These pick the kernels, so they come in as few combinations as will do.
COMPILED = {
    "dims": ((64, 64), (128, 128), (256, 256), (192, 128), (40, 96), (19, 7)),
    "dtype": (ml_dtypes.bfloat16, np.float16),
    "causal": (None, "top_left", "bottom_right"),
    "window": ((-1, -1), (70, -1), (33, 150)),
    "biased": (None, "own", "float32"),
    "alibi": (False, True),
    "dropout": (0.0, 0.3),
    "scale": (None, -0.11),
    "deterministic": (False, True),
}
FREE = {
    "layout": ("bshd", "sbhd", "bhsd", "thd", "thd_bshd_bshd", "sbhd_sbh2d", "thd_t2hd", "bs3hd"),
    "lengths": (((401, 77), (401, 77)), ((130, 1, 210), (395, 40, 0)), ((390, 0), (197, 64))),
    "heads": ((2, 2), (3, 1), (4, 2)),
    "padding": (None, "tail", "gaps"),
    "view": ("dense", "pitched", "swapped"),
    "bias": ("bhqk", "1hqk", "b1qk", "qk", "b11k", "hq1"),
    "bias_type": ("post_scale", "pre_scale"),
}
KERNELS = pairwise(COMPILED)


@cache
def rows():
    return pairwise(COMPILED | FREE, KERNELS)


def case_of(biased, bias, lengths, **options):
    bias_dtype = np.float32 if biased == "float32" else None
    queries, keys = lengths
    return Case(queries=queries, keys=keys, bias=biased and bias, bias_dtype=bias_dtype, **options)


def check_all(backend, index):
    """The cases that share kernels stay in one test, so that one process compiles them."""
    own = [row for row in rows() if KERNELS[index].items() <= row.items()]
    assert own
    for row in own:
        check(backend, case_of(**row))


@pytest.mark.parametrize("index", range(len(KERNELS)))
def test_every_pair_on_the_reference(index):
    check_all(backends.REFERENCES[0], index)


@pytest.mark.parametrize("index", range(len(KERNELS)))
def test_every_pair_on_the_gpu(index, main_loop):
    check_all(main_loop, index)
