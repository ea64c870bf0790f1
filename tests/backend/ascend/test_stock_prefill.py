"""`ASCEND_ATTN_PREFILL=stock`: prompts go to CANN's operator, and all else stays ours."""

from unittest import mock

import pytest
import torch

from tests.backend.ascend.engine import POSITIONS, Engine, graphs, speculation
from tests.backend.cpu.deepseek import save_deepseek
from tests.backend.cpu.models import prompts, save_model


@pytest.fixture(autouse=True)
def model_dtype():
    return "bfloat16"


def operator():
    import os

    import torch_npu

    from tests.backend.ascend.operators import fused_attention

    os.environ["ASCEND_ATTN_PREFILL"] = " Stock"
    torch_npu.npu_fused_infer_attention_score = mock.Mock(side_effect=fused_attention)
    return torch_npu.npu_fused_infer_attention_score


def lengths(cann):
    names = "actual_seq_lengths", "actual_seq_lengths_kv"
    return [tuple(call.kwargs[name] for name in names) for call in cann.call_args_list]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_chunks_beside_decodes_while_decode_stays_in_graphs(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [2]))
    assert "with prefill by CANN in 2 of them" in engine.log
    cann.reset_mock()
    engine.assert_matches(model, prompts(6, 150))
    assert lengths(cann) == [([6, 96], [6, 90])] * 2 + [([60], [150])] * 2
    assert engine.replays == 3


def test_windows_go_and_what_cann_would_get_wrong_stays(tmp_path):
    from tests.backend.ascend.probe_model import save_probe

    layers = {"window": 8}, {"sinks": True}, {}, {"chunk": 128}
    model, cann = save_probe(tmp_path, *layers), operator()
    engine = Engine(tmp_path)
    assert "by CANN in 1 of them" in engine.log  # the plain layer shares a plan with the sinks
    engine.assert_matches(model, prompts(30, 5), max_tokens=2)
    assert {call.kwargs["pre_tokens"] for call in cann.call_args_list} == {7}


def test_a_captured_prompt_stays_ours_and_a_longer_one_goes(tmp_path):
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, **graphs("FULL", [1, 16]))
    cann.reset_mock()
    for tokens in 20, 9:
        engine.assert_matches(model, prompts(tokens, seed=tokens), max_tokens=2)
    assert lengths(cann) == [([20], [20])] * 2


def test_rows_with_drafts_stay_ours_with_no_wait(tmp_path):
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, **speculation("ngram", prompt_lookup_min=1, prompt_lookup_max=2))
    engine.forbid_the_host_wait()
    cann.reset_mock()
    engine.assert_matches(model, prompts(60, 220))
    assert engine.counter("num_draft_tokens") > engine.counter("num_accepted_tokens")
    assert [len(ends) for ends, _ in lengths(cann)] == [2, 2, 1, 1, 1, 1]


def test_draft_layers_stay_ours(tmp_path):
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, **speculation("draft_model", model=str(tmp_path)))
    assert "takes 4 of 4 layers" in engine.log and "by CANN in 2 of them" in engine.log
    cann.reset_mock()
    engine.assert_matches(model, prompts(20), max_tokens=2)
    assert lengths(cann) == [([20], [20])] * 2


def count_prefill_fallback_layers(worker):
    from ascend_attn_vllm.ascend.handover import layers_of

    return len(layers_of(worker.vllm_config))


def test_prompts_that_are_split_between_ranks_stay_ours(tmp_path):
    save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, prefill_context_parallel_size=2)
    assert engine.on_each_rank(count_prefill_fallback_layers) == [0, 0]


def test_padding_after_the_prompts_is_zeroed(tmp_path):
    """In a piecewise graph, attention runs eagerly on a padded batch."""
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine, paddings = Engine(tmp_path), []
    impl = engine.layers[0].impl
    attend = impl.attend

    def attend_padded(layer, query, kv_cache, metadata, out):
        padded_out = out.new_full((len(out) + 3, *out.shape[1:]), torch.nan)
        attend(layer, torch.cat((query, query[:3])), kv_cache, metadata, padded_out)
        out.copy_(padded_out[:-3])
        paddings.append(padded_out[-3:])

    impl.attend = attend_padded
    cann.reset_mock()
    engine.assert_matches(model, prompts(9), max_tokens=1)
    assert cann.call_count == 2 and not paddings[0].any()


def test_mla_prompts_take_stocks_own_path(tmp_path):
    model, cann = save_deepseek(tmp_path), operator()
    engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [2]))
    assert "by CANN in 2 of them" in engine.log
    engine.assert_matches(model, prompts(4, 130), max_tokens=3)
    assert {call.kwargs["sparse_mode"] for call in cann.call_args_list} == {0, 3}


def test_float32_stays_ours(tmp_path):
    model, cann = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS), operator()
    engine = Engine(tmp_path, dtype=torch.float32)
    assert "by CANN in 0 of them" in engine.log
    engine.assert_matches(model, prompts(9), max_tokens=1)
    cann.assert_not_called()
