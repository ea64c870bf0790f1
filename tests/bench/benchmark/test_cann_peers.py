"""The calls to CANN, against torch-npu's real schemas and its real graph update."""

import dataclasses

import pytest
import torch

from ascend_attn.layers.mask import Mask
from ascend_attn.runtime import device_type
from ascend_attn_bench.benchmark import stopwatch, tuning
from ascend_attn_bench.benchmark.implementations import PEERS
from ascend_attn_bench.check import graphs
from ascend_attn_bench.cli import tune
from ascend_attn_bench.workloads.batches import Batch, uniform
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.shapes import Shape
from tests.bench.benchmark import torch_npu_wheel
from tests.bench.benchmark.fake_device import fake_stopwatch, workload

pytestmark = pytest.mark.skipif(device_type() == "npu", reason="would replace the real torch-npu")

PEER = {peer.name: peer for peer in PEERS}
PLAIN = Shape(4, 2, 32)
DECODE, MIXED = Batch((1, 1), (150, 7)), Batch((1, 3, 20), (150, 7, 40))


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    package = torch_npu_wheel.unpack(tmp_path_factory.mktemp("wheel"))
    with torch_npu_wheel.installed(package) as runtime:
        yield runtime


@pytest.fixture
def clock(npu, monkeypatch):
    clock = fake_stopwatch(monkeypatch)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    monkeypatch.setattr(stopwatch, "captured", lambda _, **how: graphs.captured("npu", **how))
    return clock


@pytest.mark.parametrize(
    ("peer", "shape", "batch"),
    [
        ("cann-fia", PLAIN, DECODE),
        ("cann-fia", PLAIN, MIXED),
        ("cann-fia", Shape(4, 2, 32, sinks=True, mask=Mask.of(window=9)), MIXED),
        ("cann-fia", Shape(4, 2, 32, mask=Mask.of(window=9)), DECODE),
        ("cann-fia", Shape(4, 2, 48, 32, cached=False), MIXED),
        ("cann-fia", Shape(2, 2, 32, cached=False, mask=Mask.of(window=5, causal=False)), MIXED),
        ("cann-fia", Shape(2, 2, 32, mask=Mask.of(causal=False)), MIXED),
        ("cann-fia", Shape(4, 1, 64, rope_dim=16), MIXED),
        ("cann-paged", PLAIN, DECODE),
        ("cann-write", PLAIN, MIXED),
    ],
)
def test_a_call_fits_the_schema_and_is_right_eagerly_and_in_a_graph(clock, peer, shape, batch):
    timings = clock.time(workload(shape, batch, PEER[peer].operation), PEER[peer])
    assert [timing.mode for timing in timings] == ["eager", "graph"]


@pytest.mark.parametrize("peer", ["cann-fia", "cann-paged"])
def test_the_update_reaches_the_operators_lengths(clock, peer):
    def shortened(workload, inputs):
        (call,) = PEER[peer].calls(workload, inputs)
        name, lengths = list(call.host_lengths.items())[-1]
        shorter = lengths - 5 if torch.is_tensor(lengths) else [each - 5 for each in lengths]
        return [dataclasses.replace(call, host_lengths={name: shorter})]

    with pytest.raises(RuntimeError, match="away from the reference"):
        clock.time(workload(PLAIN, DECODE), dataclasses.replace(PEER[peer], calls=shortened))


@pytest.mark.parametrize(
    ("ours", "advice"),
    [(3.0, "1.50x as fast: set ASCEND_ATTN_PREFILL=stock"), (0.5, "4.00x as fast: leave")],
)
def test_tune_times_both_prefills_and_recommends_one(npu, monkeypatch, ours, advice):
    clock = fake_stopwatch(monkeypatch)
    case = dataclasses.replace(workload(PLAIN, Batch((20,), (150,))), name="chunked/0")
    monkeypatch.setattr(tuning, "for_tuning", lambda _: [case])
    times = iter([ours] * 4 + [0.1] * 4 + [2.0] * 4)  # ours eagerly and replayed, then CANN's
    clock._sample = lambda _: next(times)
    assert advice in tune.advice_on_prefill({case.layer: None}, clock)


def test_tune_times_mla_prompts_and_skips_layers_that_cann_cannot_compute(npu, monkeypatch):
    clock = fake_stopwatch(monkeypatch)
    batch = Batch((20,), (20,))
    monkeypatch.setattr(tuning, "for_tuning", lambda layer: [Workload("prefill/0", layer, batch)])
    uncached, capped = (
        workload(Shape(2, 2, 32, **options), batch).layer
        for options in ({"cached": False}, {"softcap": 30.0})
    )
    assert "prefill/0" in tune.advice_on_prefill({uncached: None}, clock)
    assert "none of these layers" in tune.advice_on_prefill({capped: None}, clock)


def test_canns_cache_write_is_left_out_for_a_quantised_cache(clock):
    case = workload(PLAIN, DECODE, "write", kv_dtype=torch.int8)
    assert clock.time(case, PEER["cann-write"]) == []


def test_the_schemas_refuse_an_unknown_argument(npu):
    import torch_npu

    q = torch.zeros(1, 1, 16)
    with pytest.raises(RuntimeError, match="num_heads"):
        torch_npu.npu_fused_infer_attention_score_v2(q, q, q, num_heads=1)


@pytest.mark.parametrize(
    ("peer", "shape", "batch"),
    [
        ("cann-fia", Shape(4, 2, 32, softcap=30.0), DECODE),
        ("cann-fia", Shape(4, 2, 32, alibi=True), DECODE),
        ("cann-paged", Shape(4, 2, 32, mask=Mask.of(window=9)), DECODE),
        ("cann-paged", PLAIN, uniform(2, 40, 2)),
    ],
)
def test_an_operator_is_left_out_of_what_it_cannot_compute(clock, peer, shape, batch):
    assert clock.time(workload(shape, batch), PEER[peer]) == []
