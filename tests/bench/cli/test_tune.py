"""`ascend-attn tune` saves the fastest tiling that passes the gate, where a plan finds it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from ascend_attn import Plan
from ascend_attn.chips import CHIPS
from ascend_attn.tiling import tuned
from ascend_attn.tiling.automatic import built_in
from ascend_attn.tiling.budget import Budget
from ascend_attn.tiling.candidates import candidates
from ascend_attn_bench.benchmark import tuning
from ascend_attn_bench.cli import main
from ascend_attn_bench.compiler import Finding
from ascend_attn_bench.workloads.batches import uniform
from ascend_attn_bench.workloads.shapes import Shape
from tests.bench.benchmark.fake_device import fake_stopwatch, interpreted, workload

pytestmark = interpreted

CHIP = CHIPS["910B3"]
CASE = workload(Shape(4, 1, 64), uniform(8, 4096))
TUNE = ["tune", "--chip", CHIP.name, "--heads", "4", "--kv-heads", "1", "--head-dim", "64"]
FAST = built_in(CASE.layer.geometry, Budget(CHIP))
SLOW = replace(FAST, keys=32)


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch, automatic):
    """A search of two tilings on one workload, in which the shipped one is the slower."""
    monkeypatch.setattr(tuning, "candidates", lambda *_: [SLOW, FAST])
    monkeypatch.setattr(tuning, "for_tuning", lambda _: [CASE])
    monkeypatch.setenv("ASCEND_ATTN_TILES", str(tmp_path / "new" / "tiles.json"))
    return tuned.default_path()


def fail_the_gate(monkeypatch, *tilings):
    finding = Finding("overflow", "planted")
    monkeypatch.setattr(tuning, "variants_of", lambda *arguments: [arguments[-1]])
    monkeypatch.setattr(
        tuning,
        "compile_launch",
        lambda tiling, _: SimpleNamespace(findings=[finding] * (tiling in tilings)),
    )


def test_the_fastest_tiling_is_saved(path, capsys):
    assert main([*TUNE, "--dry-run"]) == 0
    assert "estimated" in capsys.readouterr().out and not path.exists()
    assert main(TUNE) == 0
    assert tuned.load(path) == {(CHIP.name, CASE.layer.geometry, "automatic"): FAST}


def test_a_faster_tiling_that_fails_the_gate_loses_and_plans_use_the_winner(monkeypatch, capsys):
    fail_the_gate(monkeypatch, FAST)
    assert main(TUNE) == 0
    assert "overflow: planted" in capsys.readouterr().out
    plan = Plan(CASE.layer.geometry, max_rows=1, max_tokens=1, device="meta", chip=CHIP)
    assert plan.tiling == SLOW


def test_the_schedule_in_use_is_the_one_that_is_tuned(path, monkeypatch):
    monkeypatch.delenv("ASCEND_ATTN_SCHEDULE")
    monkeypatch.setattr(tuning, "candidates", candidates)
    monkeypatch.setattr(tuning, "_time", lambda layers, tiling, clock: tiling.span)
    fail_the_gate(monkeypatch)
    assert main(TUNE) == 0
    plan = Plan(CASE.layer.geometry, max_rows=1, max_tokens=1, device="meta", chip=CHIP)
    assert (plan.tiling.schedule, plan.tiling.span) == ("pipelined", 4)


def test_nothing_is_saved_if_nothing_passes(path, monkeypatch):
    fail_the_gate(monkeypatch, FAST, SLOW)
    assert main(TUNE) == 1
    assert not path.exists()


def test_a_device_is_measured_under_replay(monkeypatch):
    fail_the_gate(monkeypatch)
    monkeypatch.setattr(tuning, "for_tuning", lambda _: [replace(CASE, batch=uniform(1, 40))])
    times = iter([9.0] * 4 + [4.0] * 4 + [9.0] * 4 + [2.0] * 4)  # eager, then replayed, for each
    clock = fake_stopwatch(monkeypatch)
    clock._sample = lambda _: next(times)
    trials = [(trial.tiling, trial.time_us) for trial in tuning.search([CASE.layer], clock)]
    assert trials == [(SLOW, pytest.approx(2)), (FAST, pytest.approx(1))]


@pytest.mark.parametrize("command", [TUNE, ["bench"], ["check"]], ids=lambda words: words[0])
def test_a_damaged_file_stops_a_command_at_once_and_is_kept(path, capsys, command):
    path.parent.mkdir()
    path.write_text('{"format_version": 1, "entr')
    assert main(command) == 2
    error = capsys.readouterr().err
    assert str(path) in error and len(error.splitlines()) == 1
    assert path.read_text() == '{"format_version": 1, "entr'
