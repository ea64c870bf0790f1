"""vllm-ascend's engine serves on the virtual NPU, with the self-check and the default schedule."""

from pathlib import Path

import pytest
import torch

from tests.backend.ascend.engine import POSITIONS, Engine, graphs
from tests.backend.cpu.deepseek import save_deepseek
from tests.backend.cpu.models import prompts, save_model
from tests.virtual_npu import runtime


def save_qwen(directory):
    return save_model(directory, "Qwen3ForCausalLM", **POSITIONS)


@pytest.mark.parametrize(
    ("chip", "save"), [("910B3", save_qwen), ("A5", save_qwen), ("910B3", save_deepseek)]
)
def test_a_prefill_and_then_decodes_in_a_captured_graph(chip, save):
    from tests.virtual_npu.vllm_host import prepare_host

    prepare_host()
    Engine.dtype, model = torch.bfloat16, save(Path("model"))
    engine = Engine("model", **graphs("FULL_DECODE_ONLY", [2]))
    assert f"takes 2 of 2 layers on Ascend {chip}," in engine.log
    assert "safer variant" not in engine.log

    binary_count = len(runtime.loaded_binaries)
    runtime.launch_counts.clear()
    runtime.run_counts.clear()
    engine.assert_matches(model, prompts(130, 5), max_tokens=4)
    assert len(runtime.loaded_binaries) == binary_count, "a kernel was compiled while serving"
    # A replay runs each layer's attention without a call of the launcher.
    replayed_counts = runtime.run_counts - runtime.launch_counts
    assert engine.replays == 3
    assert replayed_counts["ascend_attn_attend"] == 2 * engine.replays
