"""Programs written from the manual of a release, and the files that it wrote, keep working.

The files in `v1/` were written by commit a709b1b. Never write them again.
"""

import inspect
import json
import pkgutil
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ascend_attn
from ascend_attn import Geometry, Plan
from ascend_attn.chips import CHIPS
from ascend_attn.runtime import device_type
from ascend_attn.samples import Arrangement, Sample
from ascend_attn.tiling import tuned
from ascend_attn.tiling.tiling import Tiling
from ascend_attn_bench.benchmark.report import changes
from ascend_attn_bench.benchmark.results import Results
from ascend_attn_bench.cli import main

V1 = Path(__file__).with_name("v1")
OPERATIONS = "paged_attention mla_attention varlen_attention reshape_and_cache merge_attn_states"
NAMES = {
    "ascend_attn": f"{OPERATIONS} plan_attention Geometry Plan",
    "ascend_attn.reference": OPERATIONS,
    "ascend_attn.chips": "CHIPS",
    "ascend_attn.interpreter": "watch",
    "ascend_attn.launch": "Launch intercept",
    "ascend_attn.pieces": "pieces",
    "ascend_attn.samples": "Arrangement Sample",
    "ascend_attn.selfcheck": "check",
    "ascend_attn.validate": "validate_paged validate_slots validate_varlen",
    "ascend_attn_bench.compiler": "compile_launch",
    "ascend_attn_bench.estimate": "estimate",
    "ascend_attn_vllm.cpu.graph": "Graph",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_names_in_the_manual_import(module):
    for name in NAMES[module].split():
        found = pkgutil.resolve_name(f"{module}:{name}")
        assert found is not None and not inspect.ismodule(found)


def test_masks_are_still_plain_keywords():
    mask = {"causal": False, "window_size": (9, 2), "attention_chunk": 24}
    geometry = Geometry(q_heads=4, kv_heads=2, head_dim=16, page_size=16, dtype=torch.half, **mask)
    sample = Sample(geometry, [(1, 30), (20, 37)], Arrangement(layout="HND"))
    tensors = sample.q, sample.k, sample.v
    batch = {name: sample.arguments[name] for name in ("cu_seqlens_q", "seqused_k", "block_table")}
    plan = ascend_attn.plan_attention(*tensors, **batch, **mask)
    out = ascend_attn.paged_attention(*tensors, **batch, **mask, plan=plan)
    assert sample.mismatch(out) is None
    expected = ascend_attn.reference.paged_attention(*tensors, **batch, **mask)
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)


def test_tuned_tiles_serve_the_automatic_schedule_and_are_kept(tmp_path, monkeypatch, automatic):
    path = shutil.copy(V1 / "tiles.json", tmp_path)
    monkeypatch.setenv(tuned.VARIABLE, path)
    monkeypatch.setattr("ascend_attn.tiling.automatic.built_in", lambda *_: None)
    geometry = Geometry(8, 1, 128, 128, torch.bfloat16)
    plan = Plan(geometry, max_rows=1, max_tokens=1, device=device_type(), chip=CHIPS["910B3"])
    options = ("enable_ubuf_saving", True), ("tile_mix_vector_loop", 1)
    assert plan.tiling == Tiling(16, (32, 64), 128, 128, 2, 2, options)
    tuned.save(path, {("A5", geometry): Tiling(16, (32,), 32, 128)})
    assert tuned.load(path)["910B3", geometry, "automatic"] == plan.tiling


def test_benchmark_results_open_whole(tmp_path):
    old = json.loads((V1 / "bench.json").read_text())
    Results.load(V1 / "bench.json").save(tmp_path / "bench.json")
    new = json.loads((tmp_path / "bench.json").read_text())
    assert {name: new[name] for name in old} == old | {"format_version": 2}


def test_benchmark_results_serve_as_a_baseline():
    old = Results.load(V1 / "bench.json")
    faster = Results({}, [replace(row, time_us=row.time_us / 2) for row in old.rows])
    assert changes(old, faster).count("-50.0%") == len(old.rows) > 0


def test_a_command_in_a_check_report_gives_the_same_entry(tmp_path, monkeypatch):
    old = json.loads((V1 / "check.json").read_text())
    entry = old["checks"][1]
    variable, _, *arguments = shlex.split(entry["command"])
    monkeypatch.setenv(*variable.split("="))
    assert main([*arguments, "--report", str(tmp_path / "check.json")]) == 0
    new = json.loads((tmp_path / "check.json").read_text())
    assert (new.keys(), new["format_version"]) == (old.keys(), 1)
    assert new["checks"][0] | {"tiling": ""} == entry | {"tiling": ""}
