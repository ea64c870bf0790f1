"""The budget makes tiles smaller where a layer needs it, and nowhere else."""

import pytest
import torch

from ascend_attn import Geometry, Plan
from ascend_attn.chips import CHIPS
from ascend_attn.device.attend.call import Scoring
from ascend_attn.samples import Sample
from ascend_attn.tiling.automatic import built_in
from ascend_attn.tiling.budget import SAFEST, Budget
from ascend_attn.tiling.tiling import Tile, Tiling
from tests.kernels.support import BF16, DEVICE, assert_right, layer_options

pytestmark = pytest.mark.usefixtures("automatic")
USUAL = Geometry(32, 2, 128, 128, BF16)
SLOPES = Scoring(1.0, alibi_slopes=torch.ones(32))


def tiles(geometry, chip, scoring, **settings):
    plan = Plan(geometry, max_rows=1, max_tokens=1, device=DEVICE, chip=CHIPS[chip], **settings)
    return [(tile.height, tile.span) for tile in plan.constants_for(scoring).tiles]


def test_a_change_to_the_scores_shrinks_only_the_tiles_that_it_overfills():
    assert tiles(USUAL, "910B3", Scoring(1.0)) == [(16, 2), (32, 2), (64, 2), (128, 2), (128, 2)]
    assert tiles(USUAL, "910B3", Scoring(1.0, 50.0))[-2:] == [(128, 1), (128, 2)]
    assert tiles(USUAL, "A5", SLOPES) == [(16, 1), (32, 1), (64, 1), (64, 1)]


def test_a_change_that_the_budget_does_not_know_counts_as_the_dearest():
    budget, tile = Budget(CHIPS["A5"]), Tile("prefill", 128, 128)
    assert budget.fitted(USUAL, tile, ["scale", "sinks"]) == tile
    assert budget.fitted(USUAL, tile, ["scale", "temperature"]).passes == 2


def test_tuned_tiles_may_take_more_than_the_budget():
    assert tiles(USUAL, "910B3", Scoring(1.0), tiling=Tiling(0, (16,), 256, 128))[-1] == (256, 1)


def test_batch_invariant_tiles_stay_alike():
    geometry = Geometry(32, 2, 128, 128, BF16, batch_invariant=True)
    tall = Tiling(0, (128,), 128, 128, 2, 2)
    assert tiles(geometry, "910B3", Scoring(1.0, 50.0), tiling=tall) == [(128, 1)] * 2


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_more_caution_gives_smaller_tiles(chip):
    tilings = [built_in(USUAL, Budget(chip, caution)) for caution in range(SAFEST + 1)]
    sizes = [tiling.prefill * tiling.keys * tiling.span for tiling in tilings]
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("size", [80, 128])
def test_tiles_in_several_passes_are_right(size):
    geometry = Geometry(24, 2, size, 128, BF16)
    options = layer_options(geometry, alibi=True, softcap=1000.0)
    sample = Sample(geometry, [(1, 140), (9, 150), (140, 200)], **options)
    assert_right(sample, sample.plan(chip=CHIPS["A5"]))
