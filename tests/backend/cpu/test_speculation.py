"""Speculative decoding inside graphs, through `vllm serve`."""

import pytest
import torch
from safetensors.torch import save_file

from tests.backend.cpu.deepseek import add_mtp_layer, save_deepseek
from tests.backend.cpu.models import assert_matches, prompts, save_model
from tests.backend.cpu.server import graphs, serve, speculation

DRAFTED = "spec_decode_num_draft_tokens_total"
ACCEPTED = "spec_decode_num_accepted_tokens_total"


@pytest.mark.slow
def test_ngram_with_widths_that_no_bucket_has(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    ngram = speculation("ngram", prompt_lookup_min=1, prompt_lookup_max=2)
    with serve(tmp_path, *ngram, *graphs("FULL", [1, 6, 18])) as server:
        assert_matches(server, model, prompts(50, 5, 30), max_tokens=6)
        assert server.counter(DRAFTED) > server.counter(ACCEPTED)


def test_draft_steps_in_one_graph_see_their_own_lengths(tmp_path):
    """Verification hides a wrong draft, so the model drafts for itself: all must be accepted."""
    model = save_model(tmp_path, "LlamaForCausalLM")
    itself = speculation("draft_model", model=str(tmp_path))
    with serve(tmp_path, *itself, *graphs("FULL_DECODE_ONLY", [2, 8])) as server:
        assert "Capturing decode CUDA graphs (FULL)" in server.log
        assert_matches(server, model, prompts(12, 3), max_tokens=9)
        assert server.counter(ACCEPTED) == server.counter(DRAFTED) >= 12


@pytest.mark.slow
def test_eagle(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    head = save_model(tmp_path / "eagle", "LlamaForCausalLM", num_hidden_layers=1)
    weights = {f"layers.{name}": value for name, value in head.model.layers.state_dict().items()}
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.randn(64, 128) * 0.1
    save_file(weights, tmp_path / "eagle" / "model.safetensors")

    eagle = speculation("eagle", model=str(tmp_path / "eagle"))
    with serve(tmp_path, *eagle, *graphs("FULL", [2, 8])) as server:
        assert "takes 3 of 3 layers" in server.log
        assert "Capturing decode CUDA graphs (FULL)" in server.log
        assert_matches(server, model, prompts(12, 3))
        assert server.counter(DRAFTED) > 0


@pytest.mark.slow
def test_mtp(tmp_path):
    model = save_deepseek(tmp_path)
    add_mtp_layer(tmp_path, model)
    with serve(tmp_path, *speculation("mtp"), *graphs("FULL", [2, 8])) as server:
        assert "takes 3 of 3 layers" in server.log
        assert_matches(server, model, prompts(12, 3))
        assert server.counter(DRAFTED) > 0
