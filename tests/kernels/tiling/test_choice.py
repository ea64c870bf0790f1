"""Which schedule a layer gets, and with whose tiles."""

from dataclasses import replace

import pytest

from ascend_attn.chips import CHIPS
from ascend_attn.tiling import tuned
from ascend_attn.tiling.choice import variant_for
from ascend_attn.tiling.tiling import SCHEDULES, Tiling
from tests.kernels.support import interpreted, small

pytestmark = interpreted


def tiling_on(chip, monkeypatch, wanted):
    monkeypatch.setenv("ASCEND_ATTN_SCHEDULE", wanted)
    return variant_for(small(), CHIPS[chip]).tiling


@pytest.mark.parametrize("chip", CHIPS)
def test_the_default_is_pipelined_but_on_a5_and_the_variable_overrides_it(chip, monkeypatch):
    default = "automatic" if chip == "A5" else "pipelined"
    assert tiling_on(chip, monkeypatch, "").schedule == default
    assert tiling_on(chip, monkeypatch, " Automatic\n").schedule == "automatic"


@pytest.mark.parametrize(
    ("chip", "wanted", "cause"), [("A3", "auto", "got 'auto'"), ("A5", "pipelined", "910B and A3")]
)
def test_a_schedule_that_cannot_be_had_is_an_error(chip, wanted, cause, monkeypatch):
    with pytest.raises(ValueError, match=cause):
        tiling_on(chip, monkeypatch, wanted)


def test_each_schedule_keeps_its_own_tuned_tiles(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.VARIABLE, str(path := tmp_path / "tiles.json"))
    tilings = [replace(Tiling(0, (48,), 48, 16), schedule=name) for name in SCHEDULES]
    for tiling in tilings:
        tuned.save(path, {("A3", small()): tiling})
    assert [tiling_on("A3", monkeypatch, name) for name in SCHEDULES] == tilings
