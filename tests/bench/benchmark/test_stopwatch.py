"""The measured path, on CPU tensors with scripted event times."""

import pytest
import torch

from ascend_attn import reference
from ascend_attn_bench.benchmark import runner
from ascend_attn_bench.benchmark.implementations import ASCEND_ATTN, Implementation
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.benchmark.results import Results
from ascend_attn_bench.benchmark.verify import WrongResult, verify
from ascend_attn_bench.workloads.batches import Batch, uniform
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.shapes import Shape
from ascend_attn_vllm.cpu.graph import Graph
from tests.bench.benchmark.fake_device import LAYERS, fake_stopwatch, interpreted, workload

SHAPE, BATCH = Shape(4, 2, 32), Batch((1, 3), (150, 40))


def answer(inputs, **changes):
    return reference.paged_attention(*inputs.tensors, **inputs.arguments | changes)


def copying(log, **changes):
    """An implementation that copies a prepared answer, and notes each run."""

    def calls(_, inputs):
        result = answer(inputs, **changes)
        return [Call(lambda: log.append(inputs.k.data_ptr()) or inputs.out.copy_(result))]

    return Implementation("copy", calls, package="torch")


@interpreted
@pytest.mark.parametrize("operation", ["attend", "write", "plan"])
def test_our_kernels_are_checked_and_timed_in_both_modes(monkeypatch, operation):
    timings = fake_stopwatch(monkeypatch).time(workload(SHAPE, BATCH, operation), ASCEND_ATTN)
    assert [(each.mode, each.time_us) for each in timings] == [
        ("eager", 1000 / LAYERS),
        ("graph", 1000 / LAYERS),
    ]


def test_the_median_and_spread_leave_out_the_warm_up(monkeypatch):
    clock = fake_stopwatch(monkeypatch, milliseconds=(900.0, 4.0, 2.0, 12.0))
    eager, _ = clock.time(workload(SHAPE, BATCH), copying([]))
    assert (eager.time_us, eager.spread_us) == (4000 / LAYERS, 5000 / LAYERS)


def test_each_sample_follows_a_flush_and_runs_layers_with_their_own_caches(monkeypatch):
    log = []
    fake_stopwatch(monkeypatch, log=log).time(workload(SHAPE, BATCH), copying(log))
    first = log.index("flush")
    caches = log[:LAYERS]
    assert len(set(caches)) == LAYERS
    assert log[first:][: 5 + LAYERS] == ["flush", "wait", "event", *caches, "event", "wait"]
    assert log.count("flush") == log.count("event") // 2


def test_a_wrong_result_is_never_timed(monkeypatch):
    log = []
    clock = fake_stopwatch(monkeypatch, log=log)
    with pytest.raises(WrongResult, match="away from the reference"):
        clock.time(workload(SHAPE, BATCH), copying(log, causal=False))
    assert "event" not in log


def test_a_graph_that_replays_nothing_is_caught(monkeypatch):
    def once(_, inputs):
        result = answer(inputs)
        return [Call(lambda: inputs.out if Graph.capturing else inputs.out.copy_(result))]

    with pytest.raises(WrongResult, match="NaN"):
        fake_stopwatch(monkeypatch).time(workload(SHAPE, BATCH), Implementation("once", once))


@interpreted
def test_a_peers_failure_is_reported_and_the_run_goes_on(monkeypatch):
    results = Results({})
    peers = [copying([], softmax_scale=1.0), copying([])]
    runner.run(fake_stopwatch(monkeypatch), [workload(SHAPE, BATCH)], peers, results)
    assert [failure.implementation for failure in results.failures] == ["copy"]
    assert [(row.implementation, row.basis) for row in results.rows] == [
        *[("ascend-attn", "measured")] * 2,
        *[("copy", "measured")] * 2,
    ]


def test_one_page_missing_from_a_long_context_is_wrong():
    torch.manual_seed(0)
    inputs = Inputs(workload(SHAPE, BATCH).layer, uniform(1, 16384), "cpu")
    verify("attend", inputs, answer(inputs))
    with pytest.raises(WrongResult):
        verify("attend", inputs, answer(inputs, seqused_k=inputs.arguments["seqused_k"] - 128))


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_a_write_that_skips_a_token_is_wrong(kv_dtype):
    inputs = Inputs(workload(SHAPE, BATCH, kv_dtype=kv_dtype).layer, BATCH, "cpu")
    *tensors, slots = inputs.written
    reference.reshape_and_cache(*tensors, slots[:-1], **inputs.descales)
    with pytest.raises(WrongResult, match="K cache"):
        verify("write", inputs, None)
    reference.reshape_and_cache(*tensors, slots, **inputs.descales)
    verify("write", inputs, None)
