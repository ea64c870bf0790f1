"""DeepSeek's attention through vllm-ascend's MLA layer."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.backend.ascend.engine import Engine, graphs, one_by_one, speculation
from tests.backend.cpu.deepseek import add_mtp_layer, save_deepseek
from tests.backend.cpu.models import prompts


@pytest.fixture
def model(tmp_path):
    return save_deepseek(tmp_path)


def test_decode_graphs_and_prefill_over_several_chunks_of_context(tmp_path, model):
    workspace = "vllm_ascend.attention.mla_v1.ascend_chunked_prefill_workspace_size"
    with mock.patch(workspace, return_value=128):
        engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [1, 4]))
    assert "takes 2 of 2 layers" in engine.log
    assert not any(graph.tasks for graph in engine.runner.cudagraph_manager.graphs.values())
    engine.assert_matches(model, prompts(4, 200, 9), max_tokens=5)
    assert engine.replays >= 3


def test_cached_context_with_no_rotary_channels():
    """No model that transformers builds has such a layer, so this calls the gather directly."""
    from ascend_attn_vllm.ascend.mla_prefill import _expand

    impl = SimpleNamespace(
        num_heads=1,
        qk_nope_head_dim=16,
        qk_rope_head_dim=0,
        v_head_dim=16,
        kv_descale=None,
        kv_b_proj=lambda latent: (latent,),
        get_context_seq_len_npu=lambda *_: torch.tensor([5]),
        _reorg_kvcache=lambda latent, rope, *_: (latent, rope),
    )
    chunks = SimpleNamespace(seq_tot=[5], starts=[torch.tensor([0])])
    prefill = SimpleNamespace(chunked_context=chunks, block_table=torch.tensor([[1]]))
    cache = torch.randn(2, 128, 1, 32)
    keys, values = _expand(impl, (cache, cache[..., :0]), SimpleNamespace(prefill=prefill), 0)
    assert torch.equal(torch.cat((keys, values), -1), cache[1, :5])


def test_mtp_steps_in_one_graph(tmp_path, model):
    draft_logits = one_by_one(add_mtp_layer(tmp_path, model))
    engine = Engine(tmp_path, **speculation("mtp"), **graphs("FULL_DECODE_ONLY", [2, 12]))
    assert engine.runner.speculator.supports_decode_metadata_update
    assert engine.runner.speculator.decode_cudagraph_manager.graphs
    engine.forbid_the_host_wait()
    engine.assert_drafts_match(model, prompts(124, 6), draft_logits)


def test_batch_invariance_sends_every_row_down_one_path(tmp_path, model, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine = Engine(tmp_path)
    for layer in engine.layers:
        layer.impl._forward_prefill = None
    engine.assert_matches(model, prompts(100, 6), max_tokens=2)


@pytest.mark.slow
def test_self_check_then_a_cached_prefix_without_chunked_prefill(tmp_path, model, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_SELF_CHECK", "1")
    engine = Engine(tmp_path, enable_chunked_prefill=False, max_num_batched_tokens=512)
    [prefix] = prompts(128, seed=1)
    engine.assert_matches(model, [[*prefix, 5]], max_tokens=1)
    [answer] = engine.assert_matches(model, prompts(9, prefix=prefix), max_tokens=1)
    assert answer["cached_tokens"] == 128
