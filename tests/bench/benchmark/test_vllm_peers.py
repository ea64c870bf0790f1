"""vLLM's kernels give right results as we call them, so their times are fair to compare."""

import ast
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ascend_attn.layers.mask import Mask
from ascend_attn.runtime import device_type
from ascend_attn_bench.benchmark.implementations import vllm_kernels
from ascend_attn_bench.benchmark.recording import record
from ascend_attn_bench.benchmark.verify import spoil, verify
from ascend_attn_bench.workloads.batches import Batch
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.shapes import Shape
from tests.bench.benchmark.fake_device import workload

PLAIN = Shape(4, 2, 32)
DECODE, DRAFTS, MIXED = Batch((1, 1), (150, 7)), Batch((3,), (140,)), Batch((1, 40), (150, 70))


@pytest.mark.parametrize(
    ("calls", "case"),
    [
        (vllm_kernels.unified, workload(Shape(2, 1, 32), DRAFTS)),
        (vllm_kernels.unified, workload(PLAIN, MIXED)),
        (
            vllm_kernels.unified,
            workload(Shape(3, 1, 32, sinks=True, mask=Mask.of(window=20)), MIXED),
        ),
        (
            vllm_kernels.unified,
            workload(Shape(2, 1, 32, softcap=2.0, alibi=True, mask=Mask.of(chunk=32)), MIXED),
        ),
        (vllm_kernels.unified, workload(Shape(2, 1, 32), MIXED, kv_dtype=torch.int8)),
        (
            vllm_kernels.unified,
            workload(
                Shape(1, 1, 32, cached=False, mask=Mask.of(causal=False)), Batch((9, 9), (128, 256))
            ),
        ),
        (vllm_kernels.mla_decode, workload(Shape(2, 1, 64, rope_dim=16), DECODE)),
        (vllm_kernels.write, workload(PLAIN, DECODE, "write")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value.layer),
)
def test_every_setting_is_right(calls, case):
    inputs = Inputs(case.layer, case.batch, device_type())
    settings = calls(case, inputs)
    assert settings
    for call in settings:
        spoil(case.operation, inputs, inputs.out)
        with call.context():
            verify(case.operation, inputs, call.run())


@pytest.mark.skipif(device_type() == "cuda", reason="a GPU keeps vLLM's default loads")
def test_the_settings_reach_the_unified_kernel():
    case = workload(PLAIN, DRAFTS)
    for call in vllm_kernels.unified(case, Inputs(case.layer, case.batch)):
        with call.context():
            launch, *merge = record(call.run).launches
        given = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
        assert call.settings.startswith(f"tile {given['BLOCK_M']}x{given['TILE_SIZE']}")
        assert given["USE_TD"]
        assert given["IS_3D"] == bool(merge) == call.settings.endswith("split")


@pytest.mark.parametrize("shape", [PLAIN, Shape(4, 2, 32, cached=False)])
def test_flash_attention_gets_only_arguments_that_it_declares(monkeypatch, shape):
    """Its module loads only beside a CUDA driver, so the declaration is read from the source."""
    folder = Path(importlib.util.find_spec("vllm").origin).parent / "vllm_flash_attn"
    source = ast.parse((folder / "flash_attn_interface.py").read_text())
    (function,) = [f for f in source.body if getattr(f, "name", "") == "flash_attn_varlen_func"]
    declared = [argument.arg for argument in function.args.args]
    flash = SimpleNamespace(flash_attn_varlen_func=dict, is_fa_version_supported=lambda v: v == 2)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", flash)

    case = workload(shape, MIXED)
    (call,) = vllm_kernels.flash_attention(case, Inputs(case.layer, case.batch))
    given = call.run()
    assert set(declared[: -len(function.args.defaults)]) <= set(given) <= set(declared)
    assert (given.get("cu_seqlens_k") is None) != (given["seqused_k"] is None)
