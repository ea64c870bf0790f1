"""The commands take their NPU branches."""

import contextlib
import io
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ascend_attn_bench import cli
from tests.bench.benchmark.torch_npu_wheel import stock_fused_attention
from tests.virtual_npu import runtime

SHAPE = ["--heads", "4", "--kv-heads", "2", "--head-dim", "64"]


def run_command(*argv, expected_status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(argv)
    assert status == expected_status, output.getvalue()
    return output.getvalue()


def test_doctor_finds_the_chip_the_toolkit_and_the_plugin():
    from tests.backend.cpu.models import save_model

    save_model(Path("model"), "Qwen3ForCausalLM")
    os.environ["ASCEND_ATTN_BACKEND"] = "triton"
    output = run_command("doctor", "--model", "model")
    assert "Ascend910B3 with 20 AI cores, on the tiles of 910B3" in output, output
    assert "ascend_attn_vllm.ascend.attention.AscendBackend" in output, output
    assert "taken: 4/2x64" in output and "No problem found" in output, output


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"VIRTUAL_NPU_COUNT": "0"}, "torch-npu is installed but no NPU answers"),
        ({"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET keeps the kernels off the NPU"),
    ],
    ids=["no NPU", "interpreter"],
)
def test_doctor_reports_why_the_kernels_would_not_reach_the_npu(variables, problem):
    os.environ.update(variables)
    assert problem in run_command("doctor", expected_status=1)


@pytest.mark.parametrize("chip", ["910B3", "A5"])
def test_check_runs_eagerly_and_under_replay(chip):
    output = run_command("check", *SHAPE, "--repeats", "2", "--requests", "2", "--report", "r.json")
    assert "3 of 3 checks passed on Ascend9" in output and f"tiled for {chip}." in output, output
    assert json.loads(Path("r.json").read_text())["machine"]["packages"]["torch-npu"]
    assert (runtime.run_counts - runtime.launch_counts)["ascend_attn_attend"] > 0


def test_bench_measures_eagerly_and_under_replay():
    run_command("bench", *SHAPE, "--context", "100", "--peers", "--json", "bench.json")
    rows = json.loads(Path("bench.json").read_text())["rows"]
    assert [(row["mode"], row["basis"], row["device"]) for row in rows] == [
        (mode, "measured", "Ascend910B3") for mode in ("eager", "graph")
    ]
    run_command("bench", "--chip", "A3", expected_status=2)


def test_bench_measures_the_host_beside_cann():
    """Its child process replaces torch-npu, and must not start Triton's driver."""
    run_command("bench", "--only", "host", "--json", "bench.json")
    results = json.loads(Path("bench.json").read_text())
    assert results["failures"] == []
    assert {row["mode"] for row in results["rows"]} == {"host"}


@pytest.mark.parametrize("chip", ["A5"])
def test_bench_runs_vllms_kernels_on_the_device(chip):
    lengths = ["--context", "100", "--json", "bench.json"]
    run_command("bench", *SHAPE, *lengths, "--peers", "vllm-unified")
    results = json.loads(Path("bench.json").read_text())
    assert results["failures"] == []
    assert {row["implementation"] for row in results["rows"]} == {"ascend-attn", "vllm-unified"}


def run_cann_attention(*tensors, **options):
    tensors, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (tensors, options))
    return tuple(each.npu() for each in stock_fused_attention(*tensors, **options))


@pytest.mark.parametrize("chip", ["A5"])
def test_tune_gates_measures_and_compares_prefill_with_cann(chip):
    """With one candidate and one short prompt, since the simulator is slow."""
    import torch_npu

    from ascend_attn_bench.benchmark import stopwatch, tuning
    from ascend_attn_bench.workloads.batches import prefill

    torch_npu.npu_fused_infer_attention_score = run_cann_attention
    list_candidates, stopwatch.MAX_LAYERS = tuning.candidates, 1
    tuning.candidates = lambda *arguments: list_candidates(*arguments)[:1]
    list_workloads = tuning.for_tuning
    tuning.for_tuning = lambda layer: [
        replace(workload, batch=prefill(20))
        for workload in list_workloads(layer)
        if workload.name == "prefill/1K"
    ]
    os.environ["ASCEND_ATTN_TILES"] = "tiles.json"
    output = run_command("tune", *SHAPE)
    assert "microseconds, measured" in output and "ASCEND_ATTN_PREFILL" in output, output
    assert re.search(r"prefill/1K +4/2x64 +[\d,.]+ +[\d,.]+", output), output
    assert [entry["chip"] for entry in json.loads(Path("tiles.json").read_text())["entries"]] == [
        chip
    ]
