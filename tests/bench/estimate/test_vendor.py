"""Huawei's model reads our programs, and agrees with the estimate on a decode."""

import pytest

from ascend_attn.chips import CHIPS
from ascend_attn_bench.benchmark.estimator import Estimator, VendorEstimator
from ascend_attn_bench.benchmark.implementations import ASCEND_ATTN
from ascend_attn_bench.estimate.vendor import model, package
from ascend_attn_bench.workloads.catalog import custom
from ascend_attn_bench.workloads.models import model_layers
from tests.kernels.support import interpreted

pytestmark = interpreted
CHIP = CHIPS["910B3"]
DECODE = custom(model_layers("qwen3-8b", tp=2)[0], 8, 2048, 1)  # other tests compile it too


def test_the_two_models_are_within_a_quarter_of_each_other():
    (ours,), (theirs,) = (m(CHIP).time(DECODE, ASCEND_ATTN) for m in (Estimator, VendorEstimator))
    assert theirs.time_us == pytest.approx(ours.time_us, rel=0.25)


def test_a_launch_that_is_too_long_for_it_is_named_and_left_out(monkeypatch, capsys):
    monkeypatch.setattr(model, "MOST_STEPS", 10)
    assert VendorEstimator(CHIP).time(DECODE, ASCEND_ATTN) == []
    assert "custom/8x2K, ascend-attn: left out" in capsys.readouterr().err


def test_a_chip_that_it_lacks_and_a_missing_package_are_errors(monkeypatch):
    with pytest.raises(ValueError, match="cannot time A5"):
        VendorEstimator(CHIPS["A5"])
    monkeypatch.setattr(package, "VERSION", "0")
    with pytest.raises(ValueError, match="not installed"):
        VendorEstimator(CHIP)
