"""The estimate's counts are exact, its sampling agrees with a full walk, and it sees each cost."""

import pytest
import torch

from ascend_attn.chips import CHIPS
from ascend_attn_bench.compiler import CompileError
from ascend_attn_bench.estimate import ceilings, estimate, model
from ascend_attn_bench.estimate.costs import padded_bytes
from ascend_attn_bench.simulator.scalars import divide
from tests.bench.compiler.sample_kernels import attention, copy, meta, sum_rows

PAGE = 128 * 128 * 2  # bytes of K, or of V
SKEWED = {"enable_dynamic_cv_pipeline": False}
PIPELINES = [("910B3", {}), ("A5", {}), ("A5", SKEWED)]


def time_us(launch, chip="910B3"):
    return estimate(launch, CHIPS[chip]).time_us


@pytest.mark.parametrize(("chip", "options"), PIPELINES)
def test_bytes_are_counted_by_tensor_and_by_core(chip, options):
    pages = (1, 0, 2, 77, 1000, 5)
    result = estimate(attention(pages, programs=3, **options), CHIPS[chip])
    tile = 16 * 128 * 2
    assert result.bytes_read == {"q": 6 * tile, "cache.k": 1085 * PAGE, "cache.v": 1085 * PAGE}
    assert result.bytes_written == {"out": 6 * tile}
    assert result.core_bytes == [2 * (tile + n * PAGE) for n in (1 + 77, 0 + 1000, 2 + 5)]
    assert not result.guessed


@pytest.mark.parametrize(("chip", "options"), PIPELINES)
@pytest.mark.parametrize("pages", [(150, 61, 3), tuple(1 + i % 7 for i in range(600))], ids=len)
def test_sampled_loops_agree_with_a_full_walk(chip, options, pages, monkeypatch):
    launch = attention(pages, **options)
    sampled = estimate(launch, CHIPS[chip])
    monkeypatch.setattr(model, "coarse", lambda _: {})
    monkeypatch.setattr(model, "FINE", {})
    full = estimate(launch, CHIPS[chip])
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.05)
    assert sampled.dmas == pytest.approx(full.dmas, rel=0.1)


@pytest.mark.parametrize("dim", [1024, 4096])
def test_a_scalar_copy_costs_22_cycles_for_each_element(dim):
    extra_us = time_us(sum_rows(dim)) - time_us(sum_rows(dim, aligned=True))
    assert extra_us == pytest.approx(22 * dim / 1800, rel=0.02)


@pytest.mark.parametrize("name", CHIPS)
def test_nothing_beats_the_ceilings(name):
    chip, peak = CHIPS[name], ceilings(CHIPS[name])
    result = estimate(attention((200,) * chip.cores, programs=chip.cores), chip)
    assert result.hbm_bytes >= 200 * chip.cores * 2 * PAGE
    assert result.time_us > 1e6 * result.hbm_bytes / peak.bandwidth
    flops = 200 * chip.cores * 4 * 16 * 128 * 128
    assert result.time_us > result.pipes["cube"] >= 1e6 * flops / peak.cube_flops


def test_the_ceilings_of_910b3():
    assert ceilings(CHIPS["910B3"]) == pytest.approx((1.6e12, 295e12), rel=1e-3)


def test_cores_share_the_bandwidth_and_one_core_cannot_take_it_all():
    chip = CHIPS["A5"]
    alone = estimate(attention((500,)), chip)
    assert alone.hbm_bytes / alone.time_us < 100 * 1650  # bytes per cycle, by cycles per us
    assert time_us(attention((500,) * 32, programs=32), "A5") > 2 * alone.time_us


def test_the_slowest_core_sets_the_time():
    even = time_us(attention((100,) * 4, programs=4))
    assert time_us(attention((10, 10, 370, 10), programs=4)) == pytest.approx(3.6 * even, rel=0.1)


def test_a_grid_larger_than_the_chip_is_walked_in_turns():
    looped = estimate(attention((8,) * 100, programs=20), CHIPS["910B3"])
    wide = estimate(attention((8,) * 100, programs=100), CHIPS["910B3"])
    assert wide.core_bytes == looped.core_bytes
    assert wide.time_us == pytest.approx(looped.time_us, rel=0.05)


def test_repeated_reads_come_from_the_l2_cache():
    distinct = attention((64,) * 32, programs=32)
    q, cache, out, table, *rest = distinct.args
    small = cache._replace(k=cache.k[:64], v=cache.v[:64])
    shared = distinct._replace(args=(q, small, out, table[:1].repeat(32, 1), *rest))
    cold, warm = (estimate(launch, CHIPS["A5"]) for launch in (distinct, shared))
    assert warm.bytes_read == cold.bytes_read
    assert warm.hbm_bytes == pytest.approx(64 * 2 * PAGE + 2 * q.nbytes)
    assert warm.time_us < cold.time_us / 2


@pytest.mark.parametrize(("chip", "options"), [("910B3", {}), ("A5", SKEWED)])
def test_cube_and_vector_overlap_only_where_the_program_lets_them(chip, options):
    def pipes_and_time(**fault):
        result = estimate(attention((64,), rows=128, **fault, **options), CHIPS[chip])
        return result.pipes["cube"] + result.pipes["vector"], result.time_us

    in_turns, staged = pipes_and_time(fault="while"), pipes_and_time()
    assert in_turns[1] > in_turns[0]
    assert staged[1] < 0.75 * in_turns[1]


def test_the_gate_s_faults_cost_time():
    assert time_us(attention(fault="gather")) > 3 * time_us(attention())
    rows, scatter = (estimate(copy(how), CHIPS["910B3"]) for how in ("rows", "scatter"))
    assert (rows.dmas, rows.scalar_loads) == (2 * 1024, 1024)
    assert scatter.dmas == 1024 * (2 + 1024)
    assert scatter.time_us > 100 * rows.time_us
    assert time_us(copy("strided")) > 3 * rows.time_us


def test_a_vector_kernel_spreads_over_the_vector_units():
    result = estimate(copy(programs=64), CHIPS["910B3"])
    assert len(result.core_bytes) == 40
    assert sum(result.core_bytes) == result.bytes_written["target"] == 1024 * 1024 * 2
    assert "cube" not in result.pipes


def test_lengths_without_values_are_refused_by_name():
    launch = attention()
    args = (*launch.args[:4], meta(1, dtype=torch.int32), *launch.args[5:])
    with pytest.raises(ValueError, match="needs the values of pages"):
        estimate(launch._replace(args=args), CHIPS["910B3"])


def test_a_kernel_that_does_not_fit_has_no_time():
    with pytest.raises(CompileError, match="overflow"):
        estimate(attention(rows=256), CHIPS["910B3"])


def test_short_runs_of_bytes_take_whole_bursts():
    assert padded_bytes((128, 80), (80, 1), 2) == 128 * 160
    assert padded_bytes((128, 80), (640, 1), 2) == padded_bytes((80, 128), (1, 640), 2) == 128 * 256
    assert padded_bytes((16,), (7,), 4) == 16 * 128


def test_division_rounds_towards_zero():
    assert [divide(7, 2), divide(-7, 2), divide(7, -2), divide(-7, -2)] == [3, -3, -3, 3]
