"""The L2 cache keeps what fits it, and the cores that are busy share its bandwidth."""

from dataclasses import replace

import pytest

from ascend_attn.chips import CHIPS
from ascend_attn_bench.estimate import estimate
from ascend_attn_bench.estimate.hardware import HARDWARE
from ascend_attn_bench.estimate.sharing import stretched
from tests.bench.estimate.by_hand import PAGE, sum_scores

CHIP = CHIPS["910B3"]


@pytest.fixture
def l2(monkeypatch):
    def change(**figures):
        old = HARDWARE[CHIP.name]
        monkeypatch.setitem(HARDWARE, CHIP.name, replace(old, l2=old.l2._replace(**figures)))

    return change


def key_pages(work):
    """That come from HBM, given that nothing else does but the queries, and the output goes."""
    result = estimate(sum_scores(work), CHIP)
    return (result.hbm_bytes - result.bytes_written["out"]) / PAGE - 1


def test_neither_scratch_nor_untouched_pages_come_from_hbm():
    assert key_pages([[range(30), range(10, 40)]] * 3) == pytest.approx(40)


@pytest.mark.parametrize(("pages", "passes"), [(60, 1), (120, 3)])
def test_what_is_read_again_comes_from_hbm_if_it_does_not_fit(l2, pages, passes):
    l2(size=100 * PAGE)
    assert key_pages([[range(pages)] * 3]) == pytest.approx(passes * pages)


def test_cores_that_read_the_same_pages_together_fetch_them_once(l2):
    l2(size=100 * PAGE)
    assert key_pages([[range(200), range(200, 400)]] * 2) == pytest.approx(400)
    crossed = [[range(200), range(200, 400)], [range(200, 400), range(200)]]
    assert key_pages(crossed) == pytest.approx(800)


def test_scratch_that_does_not_fit_goes_to_hbm_and_back(l2):
    l2(size=8 * PAGE)  # half of the ring that one core uses
    assert key_pages([[range(100)]]) == pytest.approx(100 + (200 + 200) / 2)


@pytest.mark.parametrize(
    ("rate", "name", "per_page"),
    [("read_gigabytes", "L2 read", 3 * PAGE), ("write_gigabytes", "L2 write", 2 * PAGE)],
)
def test_the_bandwidth_binds_many_cores_and_not_one(l2, rate, name, per_page):
    one, many = (sum_scores([[range(400)]] * cores) for cores in (1, 20))
    alone = estimate(one, CHIP).time_us
    l2(**{rate: (500, 500)})
    assert estimate(one, CHIP).time_us == alone
    result = estimate(many, CHIP)
    assert result.shared[name] == pytest.approx(20 * 400 * per_page / 500e3, rel=0.01)
    assert result.time_us == pytest.approx(result.shared[name], rel=0.01)


def test_a_limit_slows_the_cores_only_while_they_ask_too_much():
    assert stretched([10, 30], [4, 15]) == 30
    assert stretched([10, 30], [10, 15], [1, 1]) == 10 * 1.5 + 20
