"""What the hooks may and may not do around a graph."""

import pytest
import torch

from ascend_attn.launch import intercept
from ascend_attn_vllm.builder import SharedBuilder
from ascend_attn_vllm.cpu.graph import Graph, capture
from tests.backend.cpu.runner import MAX_PAGES, PAGE, Request, Runner, tokens


def launches_of(function):
    launches = []
    with intercept(launches.append):
        function()
    return launches


@pytest.mark.parametrize("name", ["block_table", "slot_mapping", "seqused_k", "cu_seqlens_q"])
def test_a_stale_buffer_is_caught(monkeypatch, name):
    """A copy made by `build` serves an eager step, but a graph keeps the copy made at capture."""
    make = SharedBuilder.make_metadata
    monkeypatch.setattr(
        SharedBuilder,
        "make_metadata",
        lambda *args, **fields: make(*args, **fields | {name: fields[name].clone()}),
    )
    runner = Runner(buckets=[2])
    runner.check({Request(): tokens(3, seed=1)})
    with pytest.raises(AssertionError, match="not close"):
        runner.check({Request(): tokens(2, seed=2)})


def test_a_graph_replans_by_itself():
    runner, request = Runner(buckets=[1]), Request()
    runner.builder.build = lambda *args: None
    for step in range(2):
        runner.check({request: tokens(1, seed=step)})


def test_a_graph_replans_after_a_warm_up_with_the_same_metadata():
    runner, request = Runner(windows=(None, None)), Request()
    runner.check({request: tokens(PAGE, seed=1)})
    metadata, graph = runner.builder.build(0, runner.common(1, 1)), Graph()
    runner.forward(metadata, 1)
    with capture(graph):
        runner.graphs[1] = graph, runner.forward(metadata, 1)
    for step in range(2):
        runner.check({request: tokens(1, seed=step)})


def test_after_the_draft_hook_any_layer_replans():
    runner = Runner(windows=(None, None))
    metadata = runner.builder.build(0, runner.common(runner.stage_dummy(4), 4))
    assert launches_of(lambda: metadata.plan_for("layers.0"))
    assert not launches_of(lambda: metadata.plan_for("layers.1"))
    runner.builder.update_draft_decode_metadata(metadata)
    assert launches_of(lambda: metadata.plan_for("layers.1"))


def test_a_step_is_launches_alone_with_one_plan_for_each_geometry():
    """No copy, event or host read, and nothing at all before a replay."""
    runner, graph = Runner(windows=(None, 8, None, 8)), Graph()
    common = runner.common(runner.stage_dummy(4), 4)
    with capture(graph):
        metadata = runner.builder.build(0, common)
        assert graph.steps == []
        runner.forward(metadata, 4)
    planning = launches_of(lambda: [*map(metadata.refresh, set(metadata.plans.values()))])
    assert len(graph.steps) == len(planning) + 3 * len(runner.layers)


def test_a_layer_follows_a_new_cache_and_refuses_too_few_queries():
    runner = Runner()
    runner.check({Request(): tokens(5, seed=1)})
    runner.layers[0].kv_cache = torch.empty_like(runner.layers[0].kv_cache)
    runner.reset()
    runner.check({Request(): tokens(5, seed=2)})
    assert not runner.layers[0].kv_cache.isnan().all()
    with pytest.raises(ValueError, match="only 2 tokens"):
        runner.forward(runner.builder.build(0, runner.common(1, 5)), 2)


def test_a_dummy_batch_leaves_the_cache_unchanged():
    """As on an idle data-parallel rank, whose table still names the pages of its last request."""
    runner = Runner(buckets=[4])
    runner.check({Request(): tokens(5, seed=1)})
    before = runner.layers[0].kv_cache.clone()
    runner.builder.build(0, runner.common(runner.stage_dummy(4), 4))
    runner.kv.fill_(torch.nan)
    runner.graphs[4][0].replay()
    assert torch.equal(runner.layers[0].kv_cache.view(torch.int32), before.view(torch.int32))


def test_dummy_lengths_beyond_the_table_read_only_the_table():
    runner = Runner()
    runner.layers[0].kv_cache[0] = 1.0
    runner.table[1:] = 1  # a page of NaN
    runner.stage_dummy(1)
    runner.lengths[0] = 2 * MAX_PAGES * PAGE
    [output] = runner.forward(runner.builder.build(0, runner.common(1, 1)), 1)
    torch.testing.assert_close(output, torch.ones_like(output))


def test_vllms_batch_invariance_setting_gives_the_same_bits_in_any_batch(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(buckets=[4, 18])
    q, kv = tokens(290, seed=1)

    def outputs(cuts, company):
        runner.reset()
        request, rows = Request(), []
        for piece in zip(q.tensor_split(cuts), kv.tensor_split(cuts), strict=True):
            others = {Request(): tokens(n, seed=n) for n in company}
            rows.append(runner.step({**others, request: piece})[0][sum(company) :])
        return torch.cat(rows)

    alone = outputs([*range(48, 290, 48), 289], company=())
    assert torch.equal(alone, outputs([*range(45, 280, 45), 283, 284], company=(2, 1)))
