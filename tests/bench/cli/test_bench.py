"""`ascend-attn bench` with no accelerator, from its flags to its files."""

import json
import os
import signal
import subprocess
import sys

import pytest
from matplotlib.figure import Figure

from ascend_attn.chips import CHIPS
from ascend_attn_bench.benchmark import estimator, host
from ascend_attn_bench.benchmark.implementations import ASCEND_ATTN, Implementation
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.benchmark.timing import Timing
from ascend_attn_bench.cli import main
from ascend_attn_bench.compiler import CompileError
from ascend_attn_bench.output.table import markdown_table
from ascend_attn_bench.workloads.batches import uniform
from ascend_attn_bench.workloads.shapes import Shape
from tests.bench.benchmark.fake_device import interpreted, workload

pytestmark = [interpreted, pytest.mark.usefixtures("automatic")]  # it is quicker to compile

SMALL = "--heads 4 --kv-heads 1 --head-dim 64"


def bench(flags, folder):
    status = main(["bench", *flags.split(), "--json", str(folder / "run.json")])
    return status, json.loads((folder / "run.json").read_text())


def test_an_estimated_run_writes_its_table_and_files(tmp_path, capsys, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: figures.append(a[0]) or save(*a, **k))
    files = f"--plot {tmp_path}/run.PNG --markdown {tmp_path}/run.md"
    status, run = bench(f"{SMALL} --batch 1 5 --context 8K --chip 910b3 {files}", tmp_path)

    assert (status, run["format_version"], run["failures"]) == (0, 2, [])
    assert {"torch", "ascend-attn", "vllm"} <= set(run["machine"]["packages"])
    rows = {(row["workload"], row["implementation"]): row for row in run["rows"]}
    assert list(rows) == [
        (f"custom/{requests}x8K", name)
        for requests in (1, 5)
        for name in ("ascend-attn", "vllm-unified")
    ]
    assert {(row["basis"], row["device"]) for row in rows.values()} == {("estimated", "910B3")}
    one, five = rows["custom/1x8K", "ascend-attn"], rows["custom/5x8K", "ascend-attn"]
    assert 0 < one["time_us"] < five["time_us"] and five["bandwidth_share"] < 1
    kv_bytes = 5 * 8192 * 2 * 64 * 2
    assert five["counted"]["kv_bytes_read"] == pytest.approx(kv_bytes, rel=0.05)
    assert five["gb_per_s"] * five["time_us"] * 1e3 == pytest.approx(kv_bytes, rel=0.01)

    output = capsys.readouterr()
    counts, names = zip(*(line.split() for line in output.err.splitlines()[1:]), strict=True)
    assert counts == ("[1/2]", "[2/2]")
    assert sorted(names) == ["custom/1x8K", "custom/5x8K"]  # either may finish first
    assert "not measured" in output.out
    assert "| custom/5x8K | 4/1x64 |" in (tmp_path / "run.md").read_text()
    assert (tmp_path / "run.PNG").read_bytes().startswith(b"\x89PNG")
    ours = figures[0].axes[0].lines[0]
    assert ours.get_xydata().tolist() == [[1, one["time_us"]], [5, five["time_us"]]]


def test_a_run_records_its_subject_and_is_compared_with_a_baseline(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(estimator.Estimator, "time", lambda *_: [Timing(100.0, "device")])
    monkeypatch.delenv("ASCEND_ATTN_SCHEDULE")
    flags = "--model qwen3-8b --tp 2 --batch 3 --peers cann-fia vllm-write"
    _, run = bench(flags, tmp_path)
    assert (run["models"], run["ranks"]) == (["qwen3-8b"], [2])
    [tiles] = run["tiles"]
    assert (tiles["shape"], tiles["tuned"], tiles["tiling"]["keys"]) == ("16/4x128", False, 128)
    output = capsys.readouterr().out
    assert "cann-fia did not run: it needs an NPU" in output
    assert "vllm-write did not run: it can compute none" in output

    monkeypatch.setenv("ASCEND_ATTN_SCHEDULE", "automatic")
    monkeypatch.setattr(estimator.Estimator, "time", lambda *_: [Timing(80.0, "device")])
    bench(f"{flags} --baseline {tmp_path}/run.json", tmp_path)
    output = " ".join(capsys.readouterr().out.split())
    assert "100 80.0 -20.0% 16/4x128 on 910B3 had other tiles" in output


@pytest.mark.parametrize("text", ["[]", '{"format_version": 9}', '{"format_version": 1, "ro'])
def test_a_baseline_that_is_no_run_is_a_quick_error(tmp_path, capsys, text):
    (tmp_path / "old.json").write_text(text)
    assert main(["bench", "--baseline", str(tmp_path / "old.json")]) == 2
    assert "old.json is not a file of `bench --json`" in capsys.readouterr().err


def test_our_failure_fails_the_run_but_keeps_its_file(tmp_path, capsys, monkeypatch):
    def refuse(*_):
        raise CompileError("no room")

    monkeypatch.setattr(estimator, "estimate", refuse)
    status, run = bench(f"{SMALL} --batch 1 --peers", tmp_path)
    assert (status, run["rows"]) == (1, [])
    assert run["failures"][0]["reason"] == "CompileError: no room"
    assert "FAILED ascend-attn, custom/1x2K" in capsys.readouterr().out


def test_host_times_are_measured_rows(tmp_path, monkeypatch):
    samples = [("host/step", "ascend-attn", [1, 2, 9]), ("host/step", "stock", [20, 20, 20])]
    monkeypatch.setattr(host, "measure", lambda: samples)
    _, run = bench("--only host", tmp_path)
    found = [(row["implementation"], row["time_us"], row["basis"]) for row in run["rows"]]
    assert found == [("ascend-attn", 2, "measured"), ("stock", 20, "measured")]
    assert [(each["value"], each["met"]) for each in run["targets"]] == [(0.1, True)]


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        ("", "decode speculation prefill chunked mixed write plan prefix invariant mla host", ""),
        ("--model deepseek-v3 --tp 8", "decode prefill write prefix", "mla window mixed"),
        ("--model bert-base", "prefill", "decode write"),
        ("--model mistral-7b", "decode", "prefix"),
        ("--only MLA int8*", "mla int8 int8-channel", "decode host"),
    ],
)
def test_the_workloads_suit_the_model(flags, present, absent, capsys):
    assert main(["bench", "--list", *flags.split()]) == 0
    families = {line.partition("/")[0] for line in capsys.readouterr().out.splitlines()}
    assert set(present.split()) <= families and not families & set(absent.split())


def test_text_in_a_markdown_cell_stays_text():
    assert markdown_table(["a"], [["x | <b>"]]).splitlines()[-1] == r"| x \| \<b> |"


def test_a_users_function_is_timed_with_no_peer_and_on_the_keys_that_it_sees(tmp_path):
    status, run = bench(
        f"{SMALL} --mods ascend_attn.examples.documents --context 8K --chip A5", tmp_path
    )
    [row] = run["rows"]
    assert status == 0 and row["counted"]["kv_bytes_read"] == 1024 * 2 * 64 * 2
    assert row["gb_per_s"] * row["time_us"] * 1e3 == pytest.approx(1024 * 256, rel=0.01)


def test_ctrl_c_keeps_the_finished_rows_and_prints_no_traceback(tmp_path):
    path = tmp_path / "run.json"
    flags = [*SMALL.split(), "--peers", "--json", path, "--batch", *map(str, range(1, 200))]
    command = [sys.executable, "-m", "ascend_attn_bench", "bench", *flags]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as child:
        assert any(line.startswith("[3/") for line in child.stderr)
        os.killpg(child.pid, signal.SIGINT)
        assert "Traceback" not in child.stderr.read()
    run = json.loads(path.read_text())
    assert child.returncode == 130
    assert 3 <= len(run["rows"]) == 199 - len(run["failures"]) < 199
    assert {failure["reason"] for failure in run["failures"]} == {"interrupted"}


def test_an_estimate_counts_the_copies_that_a_call_makes():
    def copying(workload, inputs):
        (call,) = ASCEND_ATTN.calls(workload, inputs)
        return [Call(lambda: (inputs.k.clone(), inputs.v[1:], call.run()))]

    clock, each = estimator.Estimator(CHIPS["910B3"]), workload(Shape(4, 1, 64), uniform(64, 8192))
    [plain], [slower] = (clock.time(each, i) for i in (ASCEND_ATTN, Implementation("", copying)))
    read_and_written = 2 * 64 * 8192 * 64 * 2
    assert slower.time_us - plain.time_us == pytest.approx(read_and_written / 1.6e6, rel=0.03)
