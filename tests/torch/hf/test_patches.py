"""A vision model's patch embedding as one matmul."""

import copy
import pickle

import pytest
import torch
from torch import nn

import te_rtc.torch as tet
from tests.torch.hf.models import tiny
from tests.torch.steps import passes
from tests.torch.toy_models import converted

NAME = "vit.embeddings.patch_embeddings.projection"


def both(**options):
    plain = tiny("vit", torch.float32, **options)
    model, report = converted(plain, None)
    assert report.fused[NAME] == "the patches, as one matmul"
    return (each.get_submodule(NAME).double() for each in (model, plain))


def assert_same(ours, theirs, shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        *(passes(lambda m=m: m(x), x, *m.parameters()) for m in (ours, theirs))
    )


@pytest.mark.parametrize("shape", [(2, 3, 12, 12), (2, 3, 14, 9), (3, 12, 12), (0, 3, 12, 12)])
@pytest.mark.parametrize("patch_size", [4, (2, 3)])
def test_it_equals_the_convolution(shape, patch_size):
    assert_same(*both(patch_size=patch_size), shape)


def test_no_convolution_runs():
    ours, _ = both()
    with torch.profiler.profile() as profile:
        ours(torch.randn(2, 3, 12, 12, dtype=torch.float64))
    names = {event.name for event in profile.events()}
    assert "aten::linear" in names
    assert "aten::conv2d" not in names


def test_a_stride_that_is_changed_later_counts():
    ours, theirs = both()
    ours.stride = theirs.stride = 2, 2
    assert_same(ours, theirs, (2, 3, 12, 12))


def test_it_can_be_skipped_copied_and_undone():
    model, _ = converted(tiny("vit"), None, skip=NAME)
    assert type(model.get_submodule(NAME)) is nn.Conv2d
    ours, theirs = both()
    for copied in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_same(copied, theirs, (2, 3, 12, 12))
    assert type(tet.unconvert(ours)) is nn.Conv2d
