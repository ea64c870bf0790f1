"""`ascend-attn compare`, with real servers on a tiny model."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ascend_attn_bench.cli import main
from ascend_attn_bench.comparison.agreement import Agreement, agreement
from ascend_attn_bench.comparison.load import LOADS, METRICS
from ascend_attn_bench.comparison.report import Comparison, Side
from ascend_attn_bench.output.table import table
from tests.backend.cpu.models import save_model
from tests.backend.cpu.server import DEFAULTS, environment
from tests.bench.benchmark.fake_device import interpreted


def start(folder, *flags):
    save_model(folder, "Qwen3ForCausalLM", num_hidden_layers=1)
    command = [sys.executable, "-m", "ascend_attn_bench", "compare", folder, *DEFAULTS, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment({}), cwd=folder, **pipes)


@interpreted
@pytest.mark.slow
def test_two_of_our_settings_where_stock_cannot_start(tmp_path):
    files = "--json", "run.json", "--markdown", "run.md", "--plot", "run.png"
    with start(tmp_path, "--repeats", "2", "--tokens", "12", *files) as command:
        report, progress = command.communicate()
    assert command.returncode == 0, progress
    assert "Stock cannot start, so two settings of ours are compared" in report

    saved = json.loads((tmp_path / "run.json").read_text())
    assert [load["name"] for load in saved["loads"]] == [load.name for load in LOADS]
    for load in saved["loads"]:
        assert list(load["runs"]) == ["automatic schedule", "ascend-attn"]
        for runs in load["runs"].values():
            assert len(runs) == 2 and all(run[name] > 0 for run in runs for name in METRICS)
    assert saved["agreement"]["same"] == saved["agreement"]["tokens"] == 10
    assert saved["agreement"]["largest_difference"] < 2e-4
    assert (tmp_path / "run.png").stat().st_size and "±" in (tmp_path / "run.md").read_text()
    assert str(tmp_path) not in json.dumps(saved)


@interpreted
@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interruption_stops_the_server(tmp_path, stop):
    with start(tmp_path) as command:
        while (
            not (servers := psutil.Process(command.pid).children())
            or "serve" not in servers[0].cmdline()
        ):
            assert command.poll() is None
            time.sleep(0.1)
        assert os.getpgid(servers[0].pid) != os.getpgid(command.pid)
        command.send_signal(stop)
        command.communicate()
    assert command.returncode == 130 and not servers[0].is_running()


@pytest.mark.parametrize("flag", ["--host=0.0.0.0", "--port 80", "--api_key k", "--plot x.doc"])
def test_a_flag_that_cannot_be_honoured_is_a_quick_error(flag, capsys):
    assert main(["compare", "model", *flag.split()]) == 2
    assert flag[:6] in capsys.readouterr().err


def test_tokens_after_a_difference_do_not_count():
    first = [[("a", -1.0), ("b", -2.0), ("c", -3.0)], [("d", -1.0)]]
    second = [[("a", -1.5), ("x", -2.0), ("c", -9.0)], [("d", -1.25)]]
    assert agreement(first, second) == Agreement(4, 2, 0.375, 0.5)


def test_a_gain_is_less_time_or_more_tokens():
    def side(name, *runs):
        return Side(name, {LOADS[0]: [dict(zip(METRICS, run, strict=True)) for run in runs]}, [])

    sides = side("stock", (90, 30, 100), (110, 30, 100)), side("ours", (50, 60, 400))
    text = " ".join(Comparison({"device": "NPU"}, "m", "", sides).as_text(table).split())
    assert "first token, ms 100 ± 10.0 50.0 ± 0 2.00x" in text
    assert "60.0 ± 0 0.500x" in text and "400 ± 0 4.00x" in text


@pytest.mark.parametrize("token_times", [(30, 0), (0, 30)])
def test_a_time_of_zero_has_no_gain(token_times):
    """vLLM's benchmark reports 0 for an answer that arrives in one chunk."""
    runs = [dict(zip(METRICS, (50, time_ms, 100), strict=True)) for time_ms in token_times]
    sides = tuple(Side(name, {LOADS[0]: [run]}, []) for name, run in zip("ab", runs, strict=True))
    lines = Comparison({"device": "CPU"}, "m", "", sides).as_text(table).splitlines()
    gains = [line.split()[-1] for line in lines if "±" in line]
    assert gains == ["1.00x", "n/a", "1.00x"]
