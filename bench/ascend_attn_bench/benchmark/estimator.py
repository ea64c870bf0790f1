"""Times estimated from the compiled program, for us and for peers alike."""

import sys
from unittest.mock import patch

import torch

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.benchmark.implementations import Implementation
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.benchmark.recording import record
from ascend_attn_bench.benchmark.timing import Timing, fastest
from ascend_attn_bench.compiler.variant import runtime_arguments
from ascend_attn_bench.estimate import Estimate, ceilings, copy_time_us, estimate, vendor
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs


class Estimator:
    basis = "estimated"
    device = "meta"

    def __init__(self, chip: Chip) -> None:
        self.chip, self.name = chip, chip.name
        peaks = ceilings(chip)
        self.bandwidth, self.flops = peaks.bandwidth, peaks.cube_flops

    def time(self, workload: Workload, implementation: Implementation) -> list[Timing]:
        with patch.dict("os.environ", ASCEND_ATTN_CHIP=self.chip.name):
            inputs = Inputs(workload.layer, workload.batch)
            calls = implementation.calls(workload, inputs)
            return fastest(calls, lambda index: [self._estimate(calls[index], inputs)])

    def _estimate(self, call: Call, inputs: Inputs) -> Timing:
        launches, copies = record(call.run)
        time_us, counted = self._launches(launches, inputs)
        time_us += sum(copy_time_us(size, self.chip) for size in copies)
        return Timing(time_us, "device", call.settings, counted=counted)

    def _launches(self, launches: list[Launch], inputs: Inputs) -> tuple[float, dict[str, float]]:
        """Their time together, and what was counted."""
        estimates = [estimate(launch, self.chip) for launch in launches]
        time_us = sum(each.time_us for each in estimates)
        return time_us, _counted(launches, estimates, inputs, self.chip)


class VendorEstimator(Estimator):
    """A second opinion on the same programs."""

    def __init__(self, chip: Chip) -> None:
        vendor.require(chip)
        super().__init__(chip)
        self.name = f"{chip.name} by {vendor.PACKAGE}"

    def time(self, workload: Workload, implementation: Implementation) -> list[Timing]:
        try:
            return super().time(workload, implementation)
        except vendor.NoOpinion as cause:
            print(f"{workload}, {implementation.name}: left out: {cause}", file=sys.stderr)
            return []

    def _launches(self, launches: list[Launch], inputs: Inputs) -> tuple[float, dict[str, float]]:
        return sum(vendor.time_us(launch, self.chip) for launch in launches), {}


def _counted(
    launches: list[Launch], estimates: list[Estimate], inputs: Inputs, chip: Chip
) -> dict[str, float]:
    caches = [inputs.k.untyped_storage(), inputs.v.untyped_storage()]
    kv_reads = [
        each.bytes_read.get(name, 0)
        for launch, each in zip(launches, estimates, strict=True)
        for name, value in runtime_arguments(launch)
        if torch.is_tensor(value) and any(value.untyped_storage() is cache for cache in caches)
    ]
    reads = max((each.core_bytes for each in estimates), key=sum)
    return {
        "launches": len(launches),
        "dmas": sum(each.dmas for each in estimates),
        "kv_bytes_read": sum(kv_reads),
        "busiest_core": max(reads) * max(len(reads), chip.cores) / max(sum(reads), 1),
    }
