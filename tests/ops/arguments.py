"""Arguments for the tests of what a call refuses."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import te_rtc as te
from tests.backends import Torch

E4M3 = "float8_e4m3fn"
CURRENT = te.Current()


class Array(SimpleNamespace):
    """Stands for an array of ones, which `place` makes in the backend's kind."""

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


def array(*shape, dtype="float32"):
    return Array(shape=shape, dtype=dtype)


def place(backend, value):
    match value:
        case Array():
            return backend.put(np.ones(value.shape, value.dtype))
        case te.Quantized():
            return te.Quantized(*(place(backend, getattr(value, n)) for n in value.__slots__))
        case te.Delayed():
            return replace(value, scale=place(backend, value.scale))
        case tuple():
            return tuple(place(backend, each) for each in value)
    return value


on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def ones_on(device):
    Torch("torch", on_gpu=device == "cuda").usable()
    return torch.ones(8, 16, device=device)
