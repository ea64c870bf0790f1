"""`ascend-attn check` passes right kernels, and catches faults that only hardware would show."""

import itertools
import json
import platform
import shlex
from functools import partial
from pathlib import Path

import pytest

import ascend_attn
from ascend_attn.launch import intercept
from ascend_attn_bench.check import operations as checks
from ascend_attn_bench.cli import main
from ascend_attn_bench.output.machine import anonymous
from ascend_attn_bench.simulator import run as simulation

SMALL = "--heads 4 --kv-heads 1 --head-dim 16 --page-size 16 --window 40 --requests 1"


def check(flags):
    return main(["check", *shlex.split(flags)])


def test_right_kernels_pass_with_a_report(tmp_path, capsys):
    assert check(f"{SMALL} --kv-dtype int8 --repeats 2 --report {tmp_path}/report.json") == 0
    output = capsys.readouterr()
    assert "3 of 3 checks passed" in output.out and "[3/3] merge" in output.err
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 1
    assert [entry["fault"] for entry in report["checks"]] == [None] * 3


MINE = """
import triton
import triton.language as tl

@triton.jit
def key_bounds(request, query, tensors):
    return query - 20, query

@triton.jit
def mask_mod(request, head, query, key, tensors):
    return key >= query - {reach}
"""


@pytest.mark.parametrize(("reach", "status"), [(20, 0), (21, 1)], ids=["right", "past its bounds"])
def test_a_users_file_is_checked(tmp_path, capsys, automatic, reach, status):
    (path := tmp_path / "my mask.py").write_text(MINE.format(reach=reach))
    assert check(f"{SMALL} --only attention --mods '{path}'") == status
    assert (f"--mods '{path}'" in capsys.readouterr().out) == bool(status)


def test_a_users_function_is_compiled_and_simulated(capsys):
    assert (
        check(f"--compiled --chip A5 {SMALL} --only attention --mods ascend_attn.examples.tree")
        == 0
    )
    assert "1 of 1 checks passed in a simulation" in capsys.readouterr().out


def test_a_mismatch_prints_a_command_that_finds_it_again(monkeypatch, capsys):
    right = ascend_attn.paged_attention
    monkeypatch.setattr(ascend_attn, "paged_attention", partial(right, softmax_scale=0.5))
    assert check(f"{SMALL} --sinks --seed 3 --only attention") == 1
    fault, command, _ = capsys.readouterr().out.splitlines()
    assert "values differ" in fault
    assert check(command.partition("ascend-attn check")[2]) == 1
    assert capsys.readouterr().out.splitlines()[0] == fault


def test_a_rare_change_within_the_tolerance_is_a_race(monkeypatch, capsys):
    right, calls = ascend_attn.merge_attn_states, itertools.count(1)

    def racy(*tensors, **options):
        out, lse = right(*tensors, **options)
        return out, lse + 1e-4 * (next(calls) == 3)

    monkeypatch.setattr(ascend_attn, "merge_attn_states", racy)
    assert check(f"{SMALL} --only merge --repeats 4") == 1
    assert "eager, run 3: the bits differ" in capsys.readouterr().out


@pytest.mark.parametrize("operation", ["attention", "write"])
def test_a_value_frozen_into_the_graph_is_caught(monkeypatch, capsys, operation):
    """Lengths or slots are read as they stood at capture, as by an operator with host arguments."""
    refresh, write = ascend_attn.Plan.refresh, ascend_attn.reshape_and_cache
    captured, seen, frozen = checks.captured, [], []

    def noted(tensor):
        seen.append(tensor)
        return frozen[0] if frozen else tensor

    def refresh_from_snapshot(plan, offsets, lengths, *rest, **named):
        snapshot = noted(lengths)

        def run(launch):
            launch._replace(args=tuple(snapshot if a is lengths else a for a in launch.args)).run()

        with intercept(run):
            refresh(plan, offsets, lengths, *rest, **named)

    def snapshot_then_capture(device):
        frozen.append(seen[-1].clone())
        return captured(device)

    monkeypatch.setattr(checks, "captured", snapshot_then_capture)
    monkeypatch.setattr(ascend_attn.Plan, "refresh", refresh_from_snapshot)
    monkeypatch.setattr(
        ascend_attn, "reshape_and_cache", lambda *args: write(*args[:4], noted(args[4]))
    )
    assert check(f"{SMALL} --only {operation}") == 1
    assert "graph replay 1: " in capsys.readouterr().out


def test_a_report_of_a_crash_names_no_host_or_folder(tmp_path, monkeypatch):
    def crash(*_, **__):
        raise OSError(f"{Path.home()}/secret-project/kernel.o on {platform.node()} is bad")

    monkeypatch.setattr(ascend_attn, "merge_attn_states", crash)
    monkeypatch.setenv("HF_TOKEN", "secret-token")
    assert check(f"{SMALL} --only merge --report {tmp_path}/report.json") == 1
    text = (tmp_path / "report.json").read_text()
    assert "OSError: .../kernel.o on <name> is bad" in text and "secret" not in text


def test_addresses_are_left_out_and_shapes_are_kept():
    message = "32/8x128 failed at https://user:key@host.example/x from 10.1.2.3"
    assert anonymous(message) == "32/8x128 failed at <address> from <address>"


def test_compiled_programs_pass_on_each_chip_that_is_named(tmp_path, capsys):
    model = "--model qwen3-8b --tp 2"
    assert check(f"--compiled --chip 910b3 A5 {model} --report {tmp_path}/report.json") == 0
    assert "6 of 6 checks passed in a simulation of 910B3 and A5" in capsys.readouterr().out
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert checks[0]["check"] == "attention 16/4x128, simulated on 910B3"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hivm.hir.vadd", "hivm.hir.vsub", "values differ"),
        ("hivm.hir.vadd", "hivm.hir.vnovel", "does not know vnovel at line"),
        ('"hivm.hir.pipe_barrier"', "", "race: "),
    ],
)
def test_a_miscompilation_fails_with_a_command_that_finds_it_again(
    monkeypatch, capsys, old, new, message
):
    translate = simulation._translate
    monkeypatch.setattr(simulation, "_translate", lambda text: translate(text.replace(old, new)))
    assert check(f"--compiled {SMALL} --only merge") == 1
    fault, command, _ = capsys.readouterr().out.splitlines()
    assert message in fault
    assert check(command.partition("ascend-attn check")[2]) == 1
    assert capsys.readouterr().out.splitlines()[0] == fault


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--chip A3", "--chip needs --compiled"), ("--compiled --kv-dtype fp8", "910B3 has no FP8")],
)
def test_a_chip_that_cannot_be_meant_is_refused(capsys, flags, message):
    assert check(flags) == 2
    assert message in capsys.readouterr().err
