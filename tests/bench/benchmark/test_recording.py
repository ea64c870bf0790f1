"""An estimate counts all that a call does, and none of the making of its inputs."""

import pytest
import torch

from ascend_attn_bench.benchmark.implementations import ours
from ascend_attn_bench.benchmark.recording import record
from ascend_attn_bench.workloads.batches import uniform
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.shapes import Shape
from tests.bench.benchmark.fake_device import interpreted, workload


def test_a_copy_is_counted_and_a_view_is_not():
    block = torch.zeros(4, 8)
    assert record(lambda: block.T.contiguous()).copies == [2 * block.nbytes]


@interpreted
@pytest.mark.parametrize(("operation", "launches"), [("write", 1), ("attend", 2), ("plan", 3)])
def test_our_calls_are_launches_alone(operation, launches):
    case = workload(Shape(4, 2, 32), uniform(2, 200), operation)
    (call,) = ours.calls(case, Inputs(case.layer, case.batch))
    recording = record(call.run)
    assert (len(recording.launches), recording.copies) == (launches, [])
