"""The host benchmark runs both backends' real code. Its figures are not judged here."""

from ascend_attn_bench.benchmark import host


def test_every_step_is_timed_beside_stock():
    implementations = {}
    for workload, implementation, times in host.measure():
        implementations.setdefault(workload, []).append(implementation)
        assert len(times) > 1 and min(times) > 0

    assert set(map(tuple, implementations.values())) == {("ascend-attn", "vllm-ascend")}
    del implementations["host: eager layer, batch 32"]
    assert list(implementations) == [
        f"host: graph step, {layers} layers, batch {requests}"
        for layers in (28, 94)
        for requests in (1, 32, 256)
    ]
