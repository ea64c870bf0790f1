"""Times measured on an NPU or a GPU, eagerly and under graph replay."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ascend_attn.chips import current_chip
from ascend_attn_bench.benchmark.implementations import Implementation
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.benchmark.timing import Timing, fastest
from ascend_attn_bench.benchmark.verify import spoil, verify
from ascend_attn_bench.check.graphs import captured, replay
from ascend_attn_bench.estimate import ceilings
from ascend_attn_bench.output.machine import device_name
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs

FLUSH_BYTES = 512 << 20  # over twice the largest L2 cache, the 192 MiB of a 910B
MAX_LAYERS = 8
LAYER_BUDGET = 1 << 30  # bytes of inputs, beyond which no further layer is added
SAMPLES = 5, 30  # the least and the most
BUDGET_US = 100_000  # beyond this much device time, only the least samples are taken


class Stopwatch:
    """A sample is a step of several layers, each on its own tensors, after an L2 flush.

    So no layer finds its keys in the L2 cache, and a replay's fixed cost is shared as in a model.
    """

    basis = "measured"

    def __init__(self, device: str) -> None:
        self.device, self.runtime = device, torch.get_device_module(device)
        self.flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        self.name, self.chip = device_name(), current_chip()
        self.bandwidth, self.flops = self._ceilings()
        self._layers: dict[Workload, list[Inputs]] = {}

    def time(self, workload: Workload, implementation: Implementation) -> list[Timing]:
        layers = self._layers_of(workload)
        calls = [implementation.calls(workload, inputs) for inputs in layers]
        steps = list(zip(*calls, strict=True))
        return fastest(calls[0], lambda i: self._measure(workload.operation, layers, steps[i]))

    def _measure(self, operation: str, layers: list[Inputs], step: Sequence[Call]) -> list[Timing]:
        def eager() -> Any:
            return [call.run() for call in step][-1]

        spoil(operation, layers[-1], layers[-1].out)
        verify(operation, layers[-1], eager())  # also compiles, which must precede a capture
        runs: dict[str, Callable[[], Any]] = {"eager": eager}
        if not step[0].eager_only:
            lengths = step[0].host_lengths
            with captured(self.device, updatable=lengths is not None) as graph:
                result = eager()
            runs["graph"] = partial(replay, graph, lengths)
            spoil(operation, layers[-1], result)
            runs["graph"]()
            verify(operation, layers[-1], result)
        timings = []
        for mode, run in runs.items():
            low, median, high = (us / len(step) for us in self._quartiles(run))
            timings.append(Timing(median, mode, step[0].settings, high - low))
        return timings

    def _quartiles(self, run: Callable[[], Any]) -> list[float]:
        warm_up = self._sample(run)
        count = min(max(int(BUDGET_US / warm_up), SAMPLES[0]), SAMPLES[1])
        return statistics.quantiles([self._sample(run) for _ in range(count)], method="inclusive")

    def _sample(self, run: Callable[[], Any]) -> float:
        start, end = (self.runtime.Event(enable_timing=True) for _ in range(2))
        self.flush.zero_()
        self.runtime.synchronize()  # or the flush would hide the time that the host takes
        start.record()
        run()
        end.record()
        self.runtime.synchronize()
        return 1e3 * start.elapsed_time(end)

    def _layers_of(self, workload: Workload) -> list[Inputs]:
        if workload not in self._layers:
            self._layers.clear()
            self.runtime.empty_cache()
            first = Inputs(workload.layer, workload.batch, self.device)
            size = sum(tensor.nbytes for tensor in (first.q, first.k, first.v, first.out))
            more = range(1, min(MAX_LAYERS, LAYER_BUDGET // size))
            others = [Inputs(workload.layer, workload.batch, self.device) for _ in more]
            self._layers[workload] = [first, *others]
        return self._layers[workload]

    def _ceilings(self) -> tuple[float, float]:
        """An NPU's are its chip's peaks. A GPU's are what a large sum and product reach."""
        if self.device == "npu":
            peaks = ceilings(self.chip)
            return peaks.bandwidth, peaks.cube_flops
        values = torch.zeros_like(self.flush)
        side = int(values.numel() ** 0.5) // 64 * 64
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device=self.device)
        read_us, product_us = (
            self._quartiles(run)[1] for run in (values.sum, lambda: matrix @ matrix)
        )
        return 1e6 * values.nbytes / read_us, 1e6 * 2 * side**3 / product_us
