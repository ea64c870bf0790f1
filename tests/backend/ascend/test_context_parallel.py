"""Both kinds of context parallelism, on two of vllm-ascend's workers."""

from unittest import mock

import pytest

from tests.backend.ascend.engine import POSITIONS, Engine, graphs, speculation
from tests.backend.cpu.deepseek import add_mtp_layer, save_deepseek
from tests.backend.cpu.models import prompts, save_model

WORKSPACE = "vllm_ascend.attention.mla_v1.ascend_chunked_prefill_workspace_size"


def graphs_and_their_updates(worker):
    captured = worker.model_runner.cudagraph_manager.graphs.values()
    return len(captured), sum(len(graph.tasks) for graph in captured)


@pytest.mark.parametrize("interleave", [128, pytest.param(1, marks=pytest.mark.slow)])
def test_a_sharded_latent_cache_with_mtp_and_chunks_of_context(tmp_path, interleave):
    """With an interleave of 128, the second rank never holds a key of the short prompt."""
    model = save_deepseek(tmp_path)
    add_mtp_layer(tmp_path, model)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    options = speculation("mtp") | graphs("FULL_DECODE_ONLY", [4, 8])
    with mock.patch(WORKSPACE, return_value=256):
        engine = Engine(tmp_path, **ranks, cp_kv_cache_interleave_size=interleave, **options)
    assert engine.on_each_rank(graphs_and_their_updates) == [(2, 0)] * 2
    engine.assert_matches(model, prompts(300, 6))
    assert engine.counter("num_drafts") > 0


@pytest.mark.parametrize("kind", ["GQA", "MLA"])
def test_prompts_split_between_ranks(tmp_path, kind):
    """The last request decodes alone, so that one rank is idle."""
    if kind == "MLA":
        model = save_deepseek(tmp_path)
    else:
        model = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)
    engine = Engine(tmp_path, prefill_context_parallel_size=2, **graphs("FULL_DECODE_ONLY", [1, 4]))
    assert engine.on_each_rank(graphs_and_their_updates) == [(2, 0)] * 2
    engine.assert_matches(model, prompts(9, 1, 7, 140))


@pytest.mark.slow
def test_split_prompts_with_mtp(tmp_path):
    model = save_deepseek(tmp_path)
    add_mtp_layer(tmp_path, model)
    options = speculation("mtp") | graphs("FULL_DECODE_ONLY", [4, 8])
    engine = Engine(tmp_path, prefill_context_parallel_size=2, **options)
    engine.assert_matches(model, prompts(30, 6))
    assert engine.counter("num_drafts") > 0
