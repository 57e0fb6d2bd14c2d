"""The GPT of scripts/convergence, at its tiny size."""

import math

import pytest

from scripts.convergence import corpus, jax_gpt, report


@pytest.mark.usefixtures("jax_on_cpu")
def test_fp8_learns_what_plain_jax_does():
    runs = report.BASELINE, "DelayedScaling"
    plain, fp8 = (math.log(corpus.VOCABULARY) - jax_gpt.train(r, corpus.TINY, "cpu") for r in runs)
    assert plain > 0.1
    assert fp8 == pytest.approx(plain, rel=0.02)
    assert fp8 != plain
