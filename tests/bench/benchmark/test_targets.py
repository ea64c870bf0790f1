"""Each target is judged on the right workloads, in the right direction."""

import pytest

from ascend_attn_bench.benchmark import targets
from ascend_attn_bench.benchmark.results import OURS, Row
from ascend_attn_bench.workloads.catalog import features, standard
from ascend_attn_bench.workloads.models import model_layers

WORKLOADS = {each.name: each for each in (*standard(*model_layers("qwen3-8b")), *features())}


def row(time_us, implementation=OURS, mode="graph", **figures):
    return Row("", implementation, time_us, "measured", mode, "", **figures)


def judge(name, rows, *baselines):
    workload = WORKLOADS[name]
    every = {each: [row(us)] for each, us in zip(workload.baselines, baselines, strict=True)}
    verdicts = targets.verdicts(workload, every | {workload: rows})
    return {each.target: (pytest.approx(each.value), each.met) for each in verdicts}


def test_peers_are_compared_under_replay():
    rows = [row(10), row(1, mode="eager"), row(19, "vllm-unified"), row(11, "a"), row(30, "b")]
    assert judge("prefill/2K", rows) == {
        str(targets.UNIFIED): (1.9, False),
        str(targets.OTHER_PEERS): (1.1, True),
    }


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("decode/6x2K", {targets.BUCKET: (0.2, True)}),
        ("decode/12x2K", {targets.BANDWIDTH: (0.8, False), targets.BUCKET: (0.2, True)}),
        ("speculation/8x16K", {targets.BANDWIDTH: (0.8, False)}),
        ("mla/32x16K", {targets.MLA: (0.8, True)}),
        ("prefill/2K", {}),
        ("prefill/4K", {targets.CUBE: (0.6, True)}),
        ("encoder/window-8K", {}),
    ],
)
def test_a_ceiling_applies_from_its_size(name, verdicts):
    rows = [row(1, bandwidth_share=0.8, compute_share=0.6)]
    assert judge(name, rows) == {str(target): each for target, each in verdicts.items()}


def test_mla_is_judged_by_whichever_ceiling_binds():
    rows = [row(1, bandwidth_share=0.3, compute_share=0.4)]
    assert judge("mla/128-heads-32x4K", rows) == {str(targets.MLA_CUBE): (0.4, False)}


def test_baselines():
    assert judge("mixed/64x2K+2K", [row(110)], 60, 40) == {str(targets.MIXED): (1.1, False)}
    assert judge("prefix/64x8K+256", [row(10)], 50) == {str(targets.PREFIX_SPEED): (5, True)}
    assert judge("plan/256x2K", [row(28)], 100, 0, 98) == {
        str(targets.PLANNING): (0.01, True),
        str(targets.NO_SHARING): (101 / 98, False),
    }


def test_nothing_is_judged_without_our_time():
    assert judge("decode/1x2K", [row(19, "vllm-unified")]) == {}
