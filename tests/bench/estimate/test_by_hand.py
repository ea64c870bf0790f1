"""A schedule written by hand is estimated as if every core were walked in full."""

import random

import pytest

from ascend_attn.chips import CHIPS
from ascend_attn_bench.estimate import estimate, model
from tests.bench.estimate.by_hand import PAGE, sum_scores
from tests.bench.simulator.faulty_kernels import ring


@pytest.mark.parametrize("chip", ["910B3", "A5"])
def test_the_least_detail_agrees_with_a_full_walk(chip, monkeypatch):
    draw = random.Random(0).randint
    work = [[range(draw(1, 60)) for _ in range(40)] for _ in range(6)]

    def with_budget(steps):
        for budget in ("COARSE_STEPS", "FINE_STEPS", "LONG_CORE"):
            monkeypatch.setattr(model, budget, steps)
        return estimate(sum_scores(work), CHIPS[chip])

    least, full = with_budget(0), with_budget(10**9)
    assert least.time_us == pytest.approx(full.time_us, rel=0.02)
    assert least.dmas == full.dmas
    pages = sum(len(item) for core in work for item in core)
    assert least.bytes_read == {"q": 6 * PAGE, "k": pages * PAGE, "ring": 2 * pages * PAGE}


def test_units_that_wait_for_each_other_have_no_time():
    launch, _, _ = ring("no flag")
    with pytest.raises(RuntimeError, match="wait for each other"):
        estimate(launch, CHIPS["910B3"])
