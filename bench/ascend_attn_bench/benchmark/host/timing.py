"""What is timed, and how."""

import gc
import time
from collections.abc import Callable, Iterator

from ascend_attn_bench.benchmark.host import Samples
from ascend_attn_bench.benchmark.host.models import OurModel, StockModel, eager_context
from ascend_attn_bench.benchmark.host.triton_launch import through_triton
from ascend_attn_bench.benchmark.results import OURS

REQUESTS = (1, 32, 256)
LAYERS = (28, 94)
STOCK = "vllm-ascend"
ROUNDS, CALLS = 21, 20

Case = tuple[str, str, Callable[[], object], int]  # the last divides the time


def sample_all() -> list[Samples]:
    with through_triton(), eager_context():
        cases = list(_cases())
        gc.freeze()  # as vLLM does before it serves
        # In turns, so that a change in the machine's load reaches every case alike.
        rounds = [
            [_microseconds(call) / count for _, _, call, count in cases] for _ in range(ROUNDS)
        ]
    return [
        (workload, implementation, list(times))
        for (workload, implementation, *_), *times in zip(cases, *rounds, strict=True)
    ]


def _cases() -> Iterator[Case]:
    for layers in LAYERS:
        ours, stock = OurModel(layers), StockModel(layers)
        for requests in REQUESTS:
            workload = f"host: graph step, {layers} layers, batch {requests}"
            yield workload, OURS, ours.graph_step(requests), 1
            yield workload, STOCK, stock.graph_step(requests), 1
        if layers == LAYERS[0]:
            yield "host: eager layer, batch 32", OURS, ours.eager_step(32), layers
            yield "host: eager layer, batch 32", STOCK, stock.eager_step(32), layers


def _microseconds(call: Callable[[], object]) -> float:
    call()
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    return (time.thread_time() - start) / CALLS * 1e6
