"""vllm-ascend's graph managers capture our backend, and replay it with no update on the host."""

from unittest import mock

import pytest
import torch

from tests.backend.ascend.engine import POSITIONS, Engine, graphs
from tests.backend.cpu.models import largest_error, prompts, save_lora, save_model

SIZES = [1, 2, 4, 6, 12, 18]
NEED_CANN = ["enable_npugraph_ex", "fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add"]


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)


def captured_sizes(engine):
    return sorted({bucket.num_tokens for bucket in engine.runner.cudagraph_manager.graphs})


def test_mixed_batches_replay_with_no_task_event_or_python(tmp_path, model):
    from vllm_ascend.worker.v2.aclgraph_utils import ModelAclGraphManager

    engine = Engine(tmp_path, **graphs("FULL", SIZES), max_num_batched_tokens=18)
    manager = engine.runner.cudagraph_manager
    assert type(manager) is ModelAclGraphManager
    assert captured_sizes(engine) == SIZES
    assert not any(graph.tasks for graph in manager.graphs.values())

    forbidden = mock.Mock(side_effect=AssertionError("used around a replay"))
    manager.update_stream = mock.NonCallableMock(spec=[])
    for layer in engine.layers:
        layer.impl.forward = forbidden
    engine.assert_matches(model, prompts(5, 27, 1, 9, 2))


def test_a_full_batch_whose_padding_gets_a_fifth_row(tmp_path, model):
    from vllm.v1.worker.gpu import block_table

    engine = Engine(tmp_path, **graphs("FULL", [8]))
    gather = mock.MagicMock()
    gather.__getitem__.side_effect = block_table._gather_block_tables_kernel.__getitem__
    block_table._gather_block_tables_kernel = gather
    engine.assert_matches(model, prompts(3, 1, 1, 1), max_tokens=1)

    step, _ = engine.runner.model_state.attn_metadata.values()
    assert step.cu_seqlens_q.tolist() == [0, 1, 2, 3, 6, 8]
    assert len(step.seqused_k) == len(step.block_table) == 4
    gather.__getitem__.assert_called_once_with((1, 4))  # tables, rows


def test_attention_makes_no_stream_or_event(tmp_path, model):
    import inspect

    callers = []
    for kind in torch.npu.Stream, torch.npu.Event:
        kind.__init__ = lambda *_, **__: callers.append([f.filename for f in inspect.stack(0)])
    Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [1])).assert_matches(model, prompts(3), 2)
    assert callers  # the runner's own
    assert not [file for stack in callers for file in stack if "ascend_attn_vllm" in file]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [1, 2, 4]),
        ({"cudagraph_capture_sizes": [1]}, [1]),
        ({"decode_cudagraph_capture_request_sizes": [3]}, [3]),
    ],
    ids=str,
)
def test_decode_graphs_of_any_sizes(tmp_path, model, settings, sizes):
    engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", **settings))
    assert captured_sizes(engine) == sizes
    engine.assert_matches(model, prompts(126, 4, 9, 2, 30))  # the fifth ends alone
    assert engine.replays >= 3


def test_a_stale_plan_would_show(tmp_path, model):
    engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [1]))
    with (
        mock.patch("ascend_attn.planning.plan.launch"),
        pytest.raises(AssertionError, match="off by"),
    ):
        engine.assert_matches(model, prompts(9))


@pytest.mark.parametrize("mode", ["NONE", "FULL_DECODE_ONLY"])
def test_an_idle_data_parallel_rank_leaves_the_cache_alone(tmp_path, model, mode):
    engine = Engine(tmp_path, **graphs(mode, [1, 2]))
    engine.assert_matches(model, prompts(9, 4), max_tokens=2)
    caches = [cache for layer in engine.layers for cache in layer.kv_cache]
    before, replays = [cache.clone() for cache in caches], engine.replays
    engine.llm.collective_rpc("execute_dummy_batch")
    assert engine.replays - replays == (mode != "NONE")
    assert all(map(torch.equal, caches, before))


def test_the_default_mode_with_compiled_pieces_around_eager_attention(tmp_path, model):
    from vllm_ascend.compilation.acl_graph import ACLGraphWrapper

    options = graphs("FULL_AND_PIECEWISE", [2, 16])
    options["compilation_config"]["mode"] = 3
    compiler = {"ascend_compilation_config": dict.fromkeys(NEED_CANN, False)}
    with mock.patch.object(
        ACLGraphWrapper, "__call__", autospec=True, side_effect=ACLGraphWrapper.__call__
    ) as piece:
        engine = Engine(tmp_path, ascend=compiler, **options)
        piece.reset_mock()
        engine.assert_matches(model, prompts(9, 4))
    assert piece.call_count == 3  # one prefill step, cut at two attention layers
    assert engine.replays == 3 + 3


def test_lora_in_graphs(tmp_path):
    from vllm.lora.request import LoRARequest

    model = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)
    adapted, batch = save_lora(tmp_path / "adapter", model), prompts(20, 4)
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    engine = Engine(tmp_path, **options, **graphs("FULL_DECODE_ONLY", [2]))
    adapters = [LoRARequest("adapted", 1, str(tmp_path / "adapter")), None]
    for choice, its in zip(engine.complete(batch, 4, adapters), (adapted, model), strict=True):
        assert largest_error(its, [choice]) < engine.tolerance(its, batch)
    assert engine.replays >= 3
